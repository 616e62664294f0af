"""Training speed and accuracy against Avalanche 0.6.0, in one process.

Run `make peers`, and then run this script with .peers/avalanche/bin/python.
"""

import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from avalanche import training
from avalanche.benchmarks import nc_benchmark
from avalanche.core import SupervisedPlugin
from avalanche.training.plugins import EvaluationPlugin
from harness import Metrics, record_measurements
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import TensorDataset

from lifelong import Learner
from lifelong.analysis import compute_standard_error
from lifelong.methods import load_method
from lifelong.networks.architectures import ARCHITECTURES, build_mlp
from lifelong.networks.inference import scale_pixels

type StepCallback = Callable[..., None]
type TrainTask = Callable[[], object]


class NetworkConfig(NamedTuple):
    architecture: str
    width: int
    step_count: int  # that are timed
    repeat_count: int


METHODS = ("finetune", "ewc", "agem", "gem", "er")
BATCH_SIZE, LEARNING_RATE, PENALTY_STRENGTH = 32, 0.03, 100.0
NETWORKS = {
    "mlp": NetworkConfig("mlp", 256, 60, 5),
    "resnet18-20": NetworkConfig("resnet18", 20, 6, 3),
    "resnet18-64": NetworkConfig("resnet18", 64, 4, 3),
}


class StepCallbackPlugin(SupervisedPlugin):
    def __init__(self, on_step: StepCallback) -> None:
        super().__init__()
        self.after_training_iteration = on_step


def ignore_step(*arguments: object, **keywords: object) -> None:
    pass


def build_avalanche_tasks(
    method: str,
    network: nn.Module,
    x: torch.Tensor,
    y: np.ndarray,
    epoch_count: int,
    buffer_size: int,
    on_step: StepCallback,
) -> list[TrainTask]:
    """Return a training call for each pair of labels. Avalanche's metrics and loggers are disabled for speed."""
    dataset, task_count = TensorDataset(scale_pixels(x), torch.from_numpy(y)), len(set(y)) // 2
    dataset.targets = y.tolist()
    task_buffer_size = buffer_size // (task_count - 1)
    create_strategy = {
        "finetune": training.Naive,
        "ewc": partial(training.EWC, ewc_lambda=PENALTY_STRENGTH / 2, mode="online", decay_factor=1.0),
        "agem": partial(training.AGEM, patterns_per_exp=task_buffer_size, sample_size=BATCH_SIZE),
        "gem": partial(training.GEM, patterns_per_exp=task_buffer_size, memory_strength=0.5),
        "er": partial(training.Replay, mem_size=buffer_size),
    }[method]
    strategy = create_strategy(
        model=network,
        optimizer=torch.optim.SGD(network.parameters(), LEARNING_RATE),
        criterion=nn.CrossEntropyLoss(),
        train_mb_size=BATCH_SIZE,
        train_epochs=epoch_count,
        evaluator=EvaluationPlugin(loggers=[]),
        plugins=[StepCallbackPlugin(on_step)],
    )
    stream = nc_benchmark(dataset, dataset, task_count, task_labels=False, shuffle=False).train_stream
    return [partial(strategy.train, experience) for experience in stream]


def create_learner(method: str, epoch_count: int, buffer_size: int, **options: Any) -> Learner:
    """Create a learner with the same hyperparameters as the Avalanche strategy."""
    settings = {
        "optimiser": "sgd",
        "rate": LEARNING_RATE,
        "momentum": 0,
        "weight_decay": 0,
        "schedule": "constant",
        "batch_size": BATCH_SIZE,
        "epochs": epoch_count,
        "augment": "none",
        "memory_rows": buffer_size,
        "strength": PENALTY_STRENGTH,
    }
    specs = load_method(method).get_setting_specs()
    return Learner(method, tune="all", **{name: value for name, value in settings.items() if name in specs}, **options)


def build_lifelong_tasks(learner: Learner, x: np.ndarray, y: np.ndarray, on_step: StepCallback) -> list[TrainTask]:
    """Return a training call for each pair of labels."""
    task_masks = (y // 2 == task_index for task_index in np.unique(y // 2))
    return [partial(learner.learn, x[mask], y[mask], callbacks=[on_step]) for mask in task_masks]


def prepare_second_task(method: str, network: str, variant: str, on_step: StepCallback) -> TrainTask:
    """Learn a first task of 64 random images, which fill the buffer, and return the call that learns the second.

    `variant` is "avalanche", or a value of lifelong's `precision` setting.
    """
    architecture, width, step_count, _ = NETWORKS[network]
    y = np.concatenate([np.arange(64) % 2, 2 + np.arange(BATCH_SIZE * (step_count + 1)) % 2])
    x = np.random.default_rng(0).integers(256, size=(len(y), 32, 32, 3), dtype=np.uint8)
    if variant == "avalanche":
        body = ARCHITECTURES[architecture]((3, 32, 32), width)
        model = nn.Sequential(body, nn.Flatten(), nn.Linear(width if architecture == "mlp" else 8 * width, 4))
        pixels = torch.from_numpy(x).permute(0, 3, 1, 2).contiguous()
        train_first, train_second = build_avalanche_tasks(method, model, pixels, y, 1, 64, on_step)
    else:
        options = {"importance_rows": 2} if method == "ewc" else {}  # importance estimation is not timed
        learner = create_learner(method, 1, 64, backbone=architecture, width=width, precision=variant, **options)
        train_first, train_second = build_lifelong_tasks(learner, x, y, on_step)
    train_first()
    return train_second


def measure_rows_per_second(method: str, network: str, variant: str) -> float:
    """Return the throughput of the median step of the second task, including batch loading."""
    step_times: list[float] = []
    train = prepare_second_task(method, network, variant, lambda *_, **__: step_times.append(time.perf_counter()))
    step_times.clear()
    train()
    return BATCH_SIZE / float(np.median(np.diff(step_times)))


def profile_top_operators(network: str, variant: str) -> dict[str, float]:
    """Return the three most expensive operators of fine-tuning, with their fractions of the total operator time."""
    train = prepare_second_task("finetune", network, variant, ignore_step)
    with torch.profiler.profile() as profile:
        train()
    durations = {event.key: event.self_cpu_time_total for event in profile.key_averages()}
    top_operators = sorted(durations, key=durations.get, reverse=True)[:3]
    return {operator: durations[operator] / sum(durations.values()) for operator in top_operators}


def measure_speed(data_directory: Path) -> Metrics:
    """Measure throughput. The variants are interleaved and each keeps its maximum, because machine speed varies."""

    def measure_variants(method: str, network: str) -> dict[str, float]:
        variants = ["avalanche", "auto", "float32"] if method == "finetune" else ["avalanche", "auto"]
        throughputs = [
            [measure_rows_per_second(method, network, variant) for variant in variants]
            for _ in range(NETWORKS[network].repeat_count)
        ]
        return dict(zip(variants, np.max(throughputs, 0).tolist(), strict=True))

    metrics = {network: {method: measure_variants(method, network) for method in METHODS} for network in NETWORKS}
    kernels = {variant: profile_top_operators("resnet18-20", variant) for variant in ("avalanche", "auto")}
    return metrics | {"kernels": kernels}


def measure_accuracy(data_directory: Path) -> Metrics:
    """Measure per-example accuracy on digits in 5 tasks, with 10 epochs, 200 stored rows and 3 seeds."""
    x, y = load_digits(return_X_y=True)
    x, test_x, y, test_y = train_test_split((x / 16).astype(np.float32), y, random_state=0)

    def train_and_evaluate(method: str, library: str, seed: int) -> float:
        torch.manual_seed(seed)
        body = build_mlp((64,), 256)
        if library == "lifelong":
            learner = create_learner(method, 10, 200, backbone=body, seed=seed)
            for train in build_lifelong_tasks(learner, x, y, ignore_step):
                train()
            return learner.evaluate(test_x, test_y)["accuracy"]
        network = nn.Sequential(body, nn.Linear(256, 10))
        for train in build_avalanche_tasks(method, network, torch.from_numpy(x), y, 10, 200, ignore_step):
            train()
        return float(np.mean(network(torch.from_numpy(test_x)).argmax(1).numpy() == test_y))

    def average_seeds(method: str, library: str) -> dict[str, float | None]:
        accuracies = [train_and_evaluate(method, library, seed) for seed in range(3)]
        return {"accuracy": float(np.mean(accuracies)), "standard_error": compute_standard_error(accuracies)}

    libraries = ("avalanche", "lifelong")
    return {method: {library: average_seeds(method, library) for library in libraries} for method in METHODS}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    record_measurements({"avalanche_speed": measure_speed, "avalanche_accuracy": measure_accuracy})
