"""Generates the saved models that every later release must be able to load.

Never modify a file under tests/saved. When a release introduces a format, add its directory with:

    python -m tests.storage.saved_models
"""

import json
from pathlib import Path

import numpy as np

from lifelong import Learner
from lifelong.methods import list_methods, load_method
from lifelong.methods.base import TaskUsage
from lifelong.storage.migrations import FORMAT_VERSION
from tests.support import COLORS, TOPICS, make_blobs, make_sentences

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"
NON_TABLE_MODELS = [  # (data kind, method); every method also has a model of the kind "table"
    ("pixels", "lrfr"),
    ("text", "analytic"),
    ("number", "analytic"),
    ("number", "driftnet"),
    ("pixels", "driftnet"),
    ("lora", "driftnet"),
    ("answer", "driftnet"),
]


def make_increment(kind, index):
    """Return the keyword arguments of `learn` for the deterministic increment `index`, from 0 to 2."""
    if kind in ("text", "lora", "answer"):
        texts, labels = make_sentences(list(TOPICS)[index], row_count=4)
        return {"data": texts, "answer" if kind == "answer" else "labels": labels}
    if kind == "pixels":
        color = list(COLORS)[index]
        noise = np.random.RandomState(index).randint(-25, 25, (8, 8, 8, 3))
        return {"data": (noise + COLORS[color]).astype(np.uint8), "labels": [color] * 8}
    a, b, labels = zip(*make_blobs(*["ab", "cd", "ef"][index], row_count=12), strict=True)
    columns = {"a": a, "b": b, "word": [["x", "y", None][row_index % 3] for row_index in range(len(a))]}
    return {"data": columns} | ({"target": np.add(a, b)} if kind == "number" else {"labels": labels})


def predict_values(learner, inputs):
    """Return the probabilities or regression values for `inputs`, in the first task if the model has tasks."""
    task = 0 if learner.info()["tasks"] else None
    return np.vstack([chunk.values for chunk in learner.predictions(inputs, task=task)])


def train_small_model(kind, method, epoch_count=30):
    """Return a small learner that has learned increments 0 and 1."""
    method_type = load_method(method)
    width = 2 if kind == "pixels" else 4
    sizes = {"features": 32, "width": width, "minima": 2, "cap": 2, "epochs": epoch_count, "memory_rows": 8}
    options = {name: value for name, value in sizes.items() if name in method_type.get_setting_specs()}
    if kind == "pixels":
        options["tune"] = "all"
    if kind in ("lora", "answer"):
        options |= {"tune": "lora", "rank": 1, "epochs": 2, "minima": 1, "rate": 0.005, "max_tokens": 12}
    if kind == "answer":
        options["backbone"] = "distilbert/distilgpt2"
    learner = Learner(method, **options)
    has_tasks = method_type.tags.task_usage in (TaskUsage.REQUIRED, TaskUsage.ROUTED)
    for index in (0, 1):
        learner.learn(**make_increment(kind, index), task=index if has_tasks else None)
    return learner


def write_saved_model(kind, method, output_directory):
    """Write a model, and its predictions before and after `undo`, to `output_directory`."""
    learner = train_small_model(kind, method)
    learner.save(output_directory / "model")
    (output_directory / "model" / ".lock").unlink(missing_ok=True)
    data = make_increment(kind, 0)["data"]
    inputs = {name: column[::6] for name, column in data.items()} if isinstance(data, dict) else data[:2]
    expected = {"probes": inputs, "classes": learner.classes_, "answers": predict_values(learner, inputs)}
    learner.undo()
    expected["answers_after_undo"] = predict_values(learner, inputs)
    (output_directory / "expected.json").write_text(json.dumps(expected, default=np.ndarray.tolist) + "\n")


if __name__ == "__main__":
    for kind, method in [*NON_TABLE_MODELS, *(("table", method) for method in list_methods())]:
        output_directory = SAVED_DIRECTORY / f"format{FORMAT_VERSION}" / f"{kind}-{method}"
        if not output_directory.exists():
            write_saved_model(kind, method, output_directory)
