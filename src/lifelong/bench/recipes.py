"""The training settings of each budget. A recipe never selects the router or the protocol.

A method receives those of a recipe's settings that it declares. The tables keyed by method name hold tuned or published
values; any other method gets the default.
"""

from typing import cast

from lifelong.bench.benchmarks import Benchmark
from lifelong.data.source import count_rows
from lifelong.methods import load_method
from lifelong.settings import Settings, SettingValue

type Recipe = Settings
"""Method settings, and optionally "backbone" and "tune"."""

# "released" differs from "paper" only for the null-space methods.
BUDGETS = ("smoke", "cpu", "gpu", "paper", "released")
_CPU_IMAGE_BUDGET = 2_500_000  # images processed in a whole run
_RELATIVE_STEP_COSTS = {"er": 2, "derpp": 3, "gem": 6, "agem": 2, "mega": 2, "gen": 1.5, "adns": 1.5, "lrfr": 2}
_DEFAULT_CNN_WIDTH = 64  # the width that the costs refer to
_MIN_STEPS_PER_EPOCH = 16
_MUON_SETTINGS: Recipe = {"optimiser": "muon", "weight_decay": 0.2, "head_rate": 0.02, "norm_rate": 0.02}
# Methods that keep all tasks in one network without replay get a wider one.
_CPU_IMAGE_OVERRIDES: dict[str, Recipe] = {
    "driftnet": {"label_smoothing": 0.1, "contrastive": 0.5},
    "lrfr": {"selection": 0.04},
    "ownnorms": {"width": 96},
    "frozen": {"width": 96},
    "nscl": {"width": 96, "strength": 200},
    "adns": {"width": 96, "strength": 200},
    "gpm": {"width": 96},
    "owm": {"width": 96},
    "ewc": {"width": 96},
    "mas": {"width": 96},
}
_GPU_IMAGE_OVERRIDES: dict[str, Recipe] = {
    "lrfr": {"width": 256, "keep": 0.25, "selection": 0.02, "epochs": 150, "rate": 0.006},
}
_PAPER_IMAGE_OVERRIDES: dict[str, Recipe] = {  # methods that store networks for each task use narrower ones
    "driftnet": {"width": 20},
    "stable": {"width": 20, "cap": 10},
    "limits": {"width": 20},
    "gen": {"width": 20},
}
_RELEASED_OVERRIDES: dict[str, Recipe] = {  # from each method's own program
    "nscl": {"strength": 200},
    "adns": {"strength": 200},
    "gpm": {"leak": 0.03, "rate": 0.01, "momentum": 0},
}


def _get_default_optimizer(method: str) -> SettingValue:
    spec = load_method(method).get_setting_specs().get("optimiser")
    return spec.default if spec else None


def _build_regression_recipe(method: str, budget: str) -> Recipe:
    epoch_count = {"smoke": 4, "cpu": 20, "gpu": 20}.get(budget, 100)
    return {
        "backbone": "linear",
        "epochs": epoch_count,
        "batch_size": 16,
        "optimiser": "sgd",
        "rate": 0.001,
        "momentum": 0,
        "weight_decay": 0,
        "schedule": "constant",
        "gradient_noise": 3,
        "minima": epoch_count,
        "burn_in": 0,
        "cap": {"stable": 2 * epoch_count}.get(method, 20),  # Stable averages all its snapshots in this study
    }


def _build_null_space_recipe(benchmark: Benchmark, method: str, is_released: bool) -> Recipe:
    """Return the settings of the LRFR paper, or of its released code. SGD methods keep their optimizer settings."""
    is_tiny_imagenet, has_many_tasks = benchmark.name == "tinyimagenet", len(benchmark.tasks) >= 20
    recipe: Recipe = {
        "backbone": "resnet18",
        "epochs": 80,
        "batch_size": 16 if is_tiny_imagenet else 32,
        "schedule": "halving",
        "augment": "mirror",
        "selection": 1,
        "rotations": False,
        "free_unused": False,
    }
    if is_released:
        recipe |= {"backbone": "released18", "augment": "crop", "batch_size": 16 if has_many_tasks else 32}
        recipe |= {"released": True, **_RELEASED_OVERRIDES.get(method, {})}
    if _get_default_optimizer(method) == "sgd":
        return recipe
    if not is_released:
        return recipe | {"rate": 5e-5, "weight_decay": 0, "sparsity": 0.1}
    return recipe | {
        "rate": 5e-5 if is_tiny_imagenet else 1e-4,
        "projected_rate": 5e-5,
        "head_rate": 1e-3,
        "norm_rate": 5e-4,
        "weight_decay": 5e-5,
        "sparsity": 1e-4,
        "smallest": 30 if has_many_tasks and not is_tiny_imagenet else 10,
        "batch_means": True,
        "unit_projector": True,
    }


def _build_cpu_image_recipe(benchmark: Benchmark, method: str) -> Recipe:
    """Return a recipe with as many epochs as `_CPU_IMAGE_BUDGET` allows."""
    row_count = sum(count_rows(task.train) for task in benchmark.tasks)
    image_budget = _CPU_IMAGE_BUDGET // (4 if benchmark.name == "tinyimagenet" else 1)
    costs = _RELATIVE_STEP_COSTS | {"joint": (len(benchmark.tasks) + 1) / 2}  # it retrains on all earlier tasks
    overrides = _CPU_IMAGE_OVERRIDES.get(method, {})
    cost = costs.get(method, 1) * (cast(int, overrides.get("width", _DEFAULT_CNN_WIDTH)) / _DEFAULT_CNN_WIDTH) ** 2
    recipe: Recipe = {
        "backbone": "cnn",
        "epochs": max(1, min(100, round(image_budget / row_count / cost))),
        "augment": "mirror",
        "minima": 3,
        "burn_in": 0.85,
        "recorded_rows": 1500,
        "head_rate": 0.2,
    }
    if _get_default_optimizer(method) != "sgd":
        recipe |= _MUON_SETTINGS | {"rate": 0.012}
    recipe |= load_method(method).create({}).get_network_defaults("cnn")
    max_batch_size = 256 if recipe.get("optimiser") == "muon" else 128  # Muon has a fixed cost per step
    recipe["batch_size"] = max(32, min(max_batch_size, row_count // len(benchmark.tasks) // _MIN_STEPS_PER_EPOCH))
    return recipe | overrides


def _build_gpu_image_recipe(benchmark: Benchmark, method: str) -> Recipe:
    recipe: Recipe = {"backbone": "cnn", "width": 160, "epochs": 250, "batch_size": 512, "augment": "strong"}
    recipe |= {"minima": 3, "burn_in": 0.85, "recorded_rows": 1500, "label_smoothing": 0.1, "contrastive": 0.5}
    if _get_default_optimizer(method) != "sgd":
        recipe |= _MUON_SETTINGS | {"rate": 0.008}
    return recipe | _GPU_IMAGE_OVERRIDES.get(method, {})


def _build_image_recipe(benchmark: Benchmark, method: str, budget: str) -> Recipe:
    """Return the recipe for training an image network from scratch."""
    if budget == "smoke":
        return {"backbone": "cnn", "width": 8, "epochs": 2, "minima": 2, "augment": "mirror"}
    if budget == "cpu":
        return _build_cpu_image_recipe(benchmark, method)
    if budget == "gpu":
        return _build_gpu_image_recipe(benchmark, method)
    if load_method(method).tags.uses_null_space:
        return _build_null_space_recipe(benchmark, method, is_released=budget == "released")
    return {
        "backbone": "resnet18",
        "width": 64,
        "epochs": 100,
        "batch_size": 16,
        "rate": 0.001,
        "schedule": "constant",
        "augment": "mirror",
        "relative_noise": 0.1,
        "minima": 20,
        "burn_in": 0,
        "cap": 20,
        "memory_rows": 5000 if benchmark.name == "cifar100" else 2000,
        **_PAPER_IMAGE_OVERRIDES.get(method, {}),
    }


def _build_lora_recipe(budget: str) -> Recipe:
    if budget == "smoke":
        return {"tune": "lora", "epochs": 1, "max_tokens": 32}
    if budget in ("cpu", "gpu"):
        return {"tune": "lora", "max_tokens": 128}
    return {
        "backbone": "openai-community/gpt2",
        "tune": "lora",
        "rank": 128,
        "lora_alpha": 64,
        "lora_dropout": 0.5,
        "optimiser": "sgd",
        "momentum": 0,
        "weight_decay": 0,
        "batch_size": 8,
        "epochs": 5,
        "rate": 0.01,
        "schedule": "cyclic",
        "burn_in": 0,
        "cap": 20,
        "reservoir_rows": 500,
    }


def build_recipe(benchmark: Benchmark, method: str, budget: str, tune: str | None, is_pretrained: bool) -> Recipe:
    """Return the default settings of `method` on `benchmark`. `is_pretrained` describes the requested backbone."""
    is_paper_text_run = benchmark.name == "text4" and budget == "paper" and tune is None
    if tune == "lora" or benchmark.is_generation or (is_paper_text_run and load_method(method).tags.supports_lora):
        return _build_lora_recipe(budget if benchmark.name == "text4" or budget == "smoke" else "cpu")
    if benchmark.name == "regression":
        return _build_regression_recipe(method, budget)
    if benchmark.has_images and not is_pretrained:
        return _build_image_recipe(benchmark, method, budget)
    return {"epochs": 10, "minima": 3} if budget == "smoke" else {}
