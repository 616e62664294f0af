"""Record every method's predictions at a fixed seed, and compare them after a refactoring.

    python benchmarks/seeded_outputs.py record FILE     # before the change
    python benchmarks/seeded_outputs.py compare FILE    # after it, on the same machine

It uses only the documented API, so it also runs against an earlier release. A pattern after FILE selects cases.
"""

import fnmatch
import logging
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from sklearn.datasets import load_digits

from lifelong import Learner

NULL_SPACE_METHODS = ("lrfr", "ownnorms", "frozen", "nscl", "adns", "gpm", "owm")
REPLAY_METHODS = ("er", "derpp", "gem", "agem", "mega")
OTHER_METHODS = ("driftnet", "finetune", "joint", "stable", "limits", "gen", "ewc", "mas", "si")
TASK_METHODS = (*NULL_SPACE_METHODS, "limits")
TASK_LABELS = [(0, 1, 2), (3, 4), (5, 6)]
TOPICS = {"weather": "rain sun cloud storm", "food": "bread soup apple rice", "sport": "goal team match race"}


@dataclass
class Case:
    method: str
    inputs: str  # "table", "pixels", "regression", "text" or "generation"
    options: dict[str, Any] = field(default_factory=dict)
    use_tasks: bool = False
    is_stream: bool = False


def iterate_cases() -> Iterator[tuple[str, Case]]:
    for inputs in ("table", "regression", "text"):
        yield f"{inputs}-analytic", Case("analytic", inputs, {"features": 512})
    for method in NULL_SPACE_METHODS + REPLAY_METHODS + OTHER_METHODS:
        options: dict[str, Any] = {"epochs": 3, "batch_size": 16, "dropout": 0.1}
        if method in REPLAY_METHODS:
            options["memory_rows"] = 24
        if method in ("driftnet", "lrfr", "ownnorms", "frozen"):
            options["features"] = 128
        use_tasks = method in TASK_METHODS
        yield f"table-{method}", Case(method, "table", options | {"width": 32}, use_tasks)
        pixel_options = options | {"backbone": "cnn", "width": 4, "augment": "mirror"}
        yield f"pixels-{method}", Case(method, "pixels", pixel_options, use_tasks)
        if method in ("finetune", "ewc", "er", "derpp", "gem"):
            yield f"tasks-{method}", Case(method, "table", options | {"width": 32}, use_tasks=True)
        if method in ("driftnet", "finetune", "stable", "gen", "er", "ewc"):
            yield f"regression-{method}", Case(method, "regression", options | {"width": 32})
        if method in ("driftnet", "er", "derpp", "agem"):
            yield f"stream-{method}", Case(method, "table", options | {"width": 32, "window": 30}, is_stream=True)
    small = {"epochs": 2, "batch_size": 16, "features": 128}
    noise = {"input_noise": 0.01, "gradient_noise": 0.001, "relative_noise": 0.1, "schedule": "cyclic", "cap": 3}
    yield "noise-driftnet", Case("driftnet", "table", small | noise | {"router": "variance"})
    yield "variant1-mega", Case("mega", "table", {"epochs": 2, "variant": 1})
    yield "resnet-lrfr", Case("lrfr", "pixels", small | {"backbone": "preact18", "width": 32, "keep": 0.8}, True)
    yield "masked-lrfr", Case("lrfr", "table", small | {"compact": False, "smallest": 10, "unit_projector": True}, True)
    lora = {"tune": "lora", "epochs": 1, "rank": 2, "max_tokens": 12, "batch_size": 4}
    for method in ("driftnet", "er", "ewc"):
        yield f"lora-{method}", Case(method, "text", lora)
    for method in ("driftnet", "limits"):
        options = lora | {"backbone": "distilbert/distilgpt2"}
        yield f"generation-{method}", Case(method, "generation", options, method == "limits")


def make_increment(inputs: str, task_index: int) -> dict[str, Any]:
    """Return the keyword arguments of `learn`."""
    if inputs in ("text", "generation"):
        topic, rng = list(TOPICS)[task_index], np.random.RandomState(task_index)
        texts = [" ".join(rng.choice(TOPICS[topic].split(), 4)) for _ in range(8)]
        return {"data": texts, "labels" if inputs == "text" else "answer": [topic, f"other {topic}"] * 4}
    x, y = load_digits(return_X_y=True)
    rows = np.flatnonzero(np.isin(y, TASK_LABELS[task_index]))[:70]
    if inputs == "regression":
        return {"data": x[rows], "target": y[rows] + x[rows, 20] / 10}
    images = (x[rows].reshape(-1, 8, 8) * 15).astype(np.uint8)
    return {"data": images if inputs == "pixels" else x[rows], "labels": y[rows]}


def compute_outputs(case: Case) -> np.ndarray:
    """Learn three increments, and return all numeric outputs on the first."""
    learner = Learner(case.method, seed=1, **case.options)
    increments = [make_increment(case.inputs, index) for index in range(len(TASK_LABELS))]
    if case.is_stream:
        increments = [{key: np.concatenate([increment[key] for increment in increments]) for key in increments[0]}]
    for index, increment in enumerate(increments):
        learner.learn(**increment, task=index if case.use_tasks else None, stream=case.is_stream)
    tasks = [0] if case.use_tasks else [None]
    if case.method == "lrfr":
        tasks.append(None)
    if case.inputs == "generation":
        return np.array([learner.evaluate(**increments[0], task=tasks[0], write=False)["perplexity"]])
    chunks = [chunk for task in tasks for chunk in learner.predictions(increments[0]["data"], task=task)]
    return np.concatenate([np.column_stack([chunk.values, chunk.unknown, chunk.groups]) for chunk in chunks])


def main(command: str, path: str, pattern: str = "*") -> int:
    logging.getLogger("lifelong").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    outputs = ((name, compute_outputs(case)) for name, case in iterate_cases() if fnmatch.fnmatch(name, pattern))
    if command == "record":
        np.savez(path, **dict(outputs))
        return 0
    expected, is_identical = np.load(path), []
    for name, actual in outputs:
        is_identical.append(np.array_equal(actual, expected[name]))
        if not is_identical[-1]:
            print(f"{name}: differs by up to {np.abs(actual - expected[name]).max():.3g}", flush=True)
    print(f"{sum(is_identical)} of {len(is_identical)} cases are bit-identical.")
    return int(not all(is_identical))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
