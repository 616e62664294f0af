"""Measurements that need a CUDA device."""

import resource
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from harness import record_measurements
from torch import Tensor

from lifelong import Learner
from lifelong.encoders.layout import FeatureLayout
from lifelong.linear.head import RidgeHead
from lifelong.nullspace.bases import compute_energy_basis
from lifelong.training.context import TrainingContext

_WARMUP_STEP_COUNT = 20


def _read_clock() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def _time_call(function: Callable[[], object]) -> float:
    """Return the shortest of three timings, in seconds."""
    timings = []
    for _ in range(3):
        start_time = _read_clock()
        function()
        timings.append(_read_clock() - start_time)
    return min(timings)


class StepTimer:
    """A training callback that measures the mean time of a step, after the warm-up and before the last step."""

    def __init__(self, warmup_count: int = _WARMUP_STEP_COUNT) -> None:
        self.warmup_count, self.start_time, self.seconds_per_step = warmup_count, 0.0, 0.0

    def __call__(self, context: TrainingContext, loss: Tensor) -> None:
        if context.step == self.warmup_count:
            self.start_time = _read_clock()
        elif context.step == context.schedule.step_count - 2:
            self.seconds_per_step = (_read_clock() - self.start_time) / (context.step - self.warmup_count)


def _time_step(method: str, use_cuda_graph: bool) -> float:
    """Return the milliseconds per step in the second task, where updates are projected, penalized or replayed."""
    options = {"rotations": False} if method in ("lrfr", "driftnet") else {}
    learner = Learner(
        method, backbone="resnet18", batch_size=32, augment="mirror", cuda_graph=use_cuda_graph, **options
    )
    rng, timer = np.random.default_rng(0), StepTimer()
    for task, epoch_count in enumerate((1, 8)):
        learner.configure(epochs=epoch_count)
        images = rng.integers(0, 256, (640, 8, 8, 3), dtype=np.uint8).repeat(4, 1).repeat(4, 2)
        labels = rng.integers(0, 10, len(images)) + 10 * task
        learner.learn(images, labels, task=None if method == "driftnet" else task, callbacks=[timer] if task else [])
    return 1000 * timer.seconds_per_step


def measure_step(data_directory: Path) -> dict[str, Any]:
    """Time a ResNet-18 step at batch 32, eagerly and from a CUDA graph, in alternation."""
    results = {}
    for method, repeat_count in (("lrfr", 2), ("driftnet", 1), ("er", 1)):
        timings = [[_time_step(method, flag) for flag in (False, True)] for _ in range(repeat_count)]
        results[method] = dict(zip(("eager_ms", "graph_ms"), np.min(timings, 0).tolist(), strict=True))
    return results


def measure_linear_algebra(data_directory: Path) -> dict[str, Any]:
    """Time the basis of ResNet-18's largest layer, and the default head on 10,000 embeddings, on each device."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(8192, 4608, generator=generator) / torch.arange(1, 4609).sqrt()
    covariance = inputs.T @ inputs
    embeddings = torch.nn.functional.normalize(torch.randn(10_000, 384, generator=generator))

    def fit_head(device: torch.device) -> None:
        head = RidgeHead(layout=FeatureLayout((384,), embedding_size=384), feature_count=None, seed=0, device=device)
        head.add_rows(embeddings, embeddings[:, :77].argmax(1))
        head.solve()

    return {
        device.type: {
            "basis_seconds": _time_call(partial(compute_energy_basis, covariance.to(device), 0.005)),
            "ridge_seconds": _time_call(partial(fit_head, device)),
        }
        for device in (torch.device("cpu"), torch.device("cuda", 0))
    }


def _save_random_language_model(directory: str, words: list[str]) -> int:
    """Save a randomly initialized model with the architecture of Llama 3.2 3B, and return its parameter count."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(["<end>", "?", *words])}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "removed")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(directory)
    config = transformers.LlamaConfig(
        vocab_size=128_256,
        hidden_size=3072,
        intermediate_size=8192,
        num_hidden_layers=28,
        num_attention_heads=24,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(directory)
    return model.num_parameters()


def measure_large_lora(data_directory: Path) -> dict[str, Any]:
    """Learn two synthetic skills with DriftNet on a 3-billion-parameter model, save, load, and answer new prompts."""
    rng, timer = np.random.default_rng(0), StepTimer(warmup_count=4)
    vocabularies = [[f"{skill}{index}" for index in range(50)] for skill in "ab"]

    def make_rows(words: list[str], row_count: int) -> dict[str, list[str]]:
        prompts = [" ".join(rng.choice(words, 96)) for _ in range(row_count)]
        return {"text": prompts, "answer": [" ".join(words[:8])] * row_count}

    with TemporaryDirectory() as backbone_directory, TemporaryDirectory() as model_directory:
        parameter_count = _save_random_language_model(backbone_directory, vocabularies[0] + vocabularies[1])
        torch.cuda.reset_peak_memory_stats()
        learner = Learner(backbone=backbone_directory, tune="lora", max_tokens=128, epochs=2, rate=3e-4)
        for words in vocabularies:
            learner.learn(make_rows(words, 256), answer="answer", task=words[0], callbacks=[timer])
        learner.save(model_directory)
        learner = Learner.load(model_directory)
        metrics = [learner.evaluate(make_rows(words, 32), unknown_rate=0) for words in vocabularies]
    return {
        "parameter_count": parameter_count,
        "seconds_per_step": timer.seconds_per_step,
        "peak_gpu_gigabytes": torch.cuda.max_memory_allocated() / 2**30,
        "peak_host_gigabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
        "group_count": len(learner.info()["groups"]),
        "exact_match": [skill_metrics["exact_match"] for skill_metrics in metrics],
    }


if __name__ == "__main__":
    record_measurements(
        {"gpu_step": measure_step, "gpu_linear_algebra": measure_linear_algebra, "gpu_lora": measure_large_lora}
    )
