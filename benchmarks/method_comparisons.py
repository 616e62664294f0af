"""The `lifelong bench` runs in docs/results.md. Their output is kept under runs/, so an interrupted run resumes."""

import json
from functools import partial
from pathlib import Path

from harness import Metrics, record_measurements, run_cli

from lifelong.methods.projection.projector import compute_free_fraction

_UNRECORDED_KEYS = ("matrix", "versions", "hardware", "rows", "by_seed", "settings")


def _format_methods(names: str) -> str:
    return "".join(f" --method {name}" for name in names.split())


def _format_settings(**settings: object) -> str:
    return "".join(f" --set {name}={value}" for name, value in settings.items())


_NULL_SPACE_METHODS = "lrfr ownnorms frozen nscl adns gpm owm"
_LRFR_PAPER_METHODS = [*_NULL_SPACE_METHODS.split(), "ewc", "mas", "gem", "agem", "mega"]
_DRIFTNET_PAPER_ARGUMENTS = {
    "driftnet": " --routers",
    "gen": " --pool 16",
    **dict.fromkeys(("joint", "er", "stable", "finetune"), ""),
}
_SHORT_LORA_TRAINING = _format_settings(max_tokens=48, epochs=1, batch_size=8, reservoir_rows=32)
_TEXT4_SAMPLE = "text4 --tune lora --rows 640,200" + _SHORT_LORA_TRAINING
_DIGITS_SWEEP = "digits --method driftnet --backbone mlp --seeds 3" + _format_settings(
    width=64, epochs=20, features=256, router="variance"
)

BENCH_ARGUMENTS = {
    "bench_banking77": "banking77 --routers --seeds 2" + _format_methods("analytic driftnet er finetune"),
    "bench_digits": "digits --seeds 3" + _format_methods("analytic driftnet finetune stable gen er joint limits"),
    "bench_regression": "regression --budget paper --method driftnet --seeds 3",
    "gpu_lrfr": "cifar100 --budget gpu --scenario task --method lrfr",
    "gpu_cifar10": "cifar10 --budget gpu --method driftnet",
    "gpu_cifar100": "cifar100 --budget gpu --method driftnet",
    "bench_lrfr_digits": "digits --scenario task --backbone mlp --method lrfr --seeds 3",
    **{f"task10_{method}": f"cifar100 --scenario task --method {method}" for method in _LRFR_PAPER_METHODS},
    **{f"task20_{method}": f"cifar100 --scenario task --tasks 20 --method {method}" for method in ("lrfr", "nscl")},
    **{f"task25_{method}": f"tinyimagenet --scenario task --method {method}" for method in ("lrfr", "nscl")},
    **{
        f"{dataset}_{method}": f"{dataset} --method {method}{arguments}"
        for dataset in ("cifar10", "cifar100")
        for method, arguments in _DRIFTNET_PAPER_ARGUMENTS.items()
    },
    "cifar100_er": "cifar100 --method er --set memory_rows=5000",
    "lora_text4": "text4 --tune lora" + _format_methods("driftnet limits"),
    "lora_gpt2": f"{_TEXT4_SAMPLE} --backbone openai-community/gpt2" + _format_methods("driftnet limits"),
    "lora_roberta": f"{_TEXT4_SAMPLE} --backbone FacebookAI/roberta-base" + _format_methods("driftnet limits"),
    "lora_baselines": _TEXT4_SAMPLE + _format_methods("driftnet finetune stable limits joint"),
    "skills": "skills --rows 480,150" + _SHORT_LORA_TRAINING + _format_methods("driftnet finetune"),
    **{
        f"sweep_regression_{noise}": "regression --method driftnet --budget paper --seeds 20 --pool 16"
        f" --set router=variance --sweep gradient_noise={noise}"
        for noise in (0.001, 0.3, 3, 6, 10)
    },
    "sweep_sources": f"{_DIGITS_SWEEP} --pool 16 --set batch_size=16"
    " --sweep noise=batches,dropout,input,gradient,relative",
    "sweep_batches": f"{_DIGITS_SWEEP} --pool 16 --sweep batch_size=16,64,256 --sweep dropout=0,0.5",
}


def _read_protected_fractions(model: Path) -> list[float]:
    """Return the fraction of all layers' input dimensions that is protected after each task."""
    task_layer_ranks = json.loads(run_cli("info", model, "--json")).get("layers", [])
    return [1 - compute_free_fraction(layer_ranks) for layer_ranks in task_layer_ranks if layer_ranks]


def run_comparison(name: str, data_directory: Path) -> Metrics:
    """Run `lifelong bench` with `BENCH_ARGUMENTS[name]`, and return its results without the large fields."""
    arguments, output_directory = BENCH_ARGUMENTS[name], Path("runs", name)
    output = run_cli("bench", *arguments.split(), "--data-dir", data_directory, "--output", output_directory, "--json")
    results = [
        {key: value for key, value in result.items() if key not in _UNRECORDED_KEYS} for result in json.loads(output)
    ]
    for result in results:
        if result["method"] in _NULL_SPACE_METHODS.split() and not result["sweep"]:
            result["ranks"] = _read_protected_fractions(output_directory / f"{result['method']}-seed0" / "model")
    return {"bench": arguments, "results": results}


if __name__ == "__main__":
    record_measurements({name: partial(run_comparison, name) for name in BENCH_ARGUMENTS})
