"""Checks that every method must pass, whether it is built in or a plug-in.

`python -m lifelong.contract NAME` runs all checks on one method, or without a name on every method. With pytest:

    @pytest.mark.parametrize("check", contract.CHECKS)
    def test_contract(check):
        check("my-method")

Each check takes the name of a method, and raises `AssertionError` if the method violates the contract.
"""

import sys
import traceback
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import Tensor

from lifelong.data.dataset import Dataset
from lifelong.data.objects import open_source
from lifelong.data.schema import ColumnSelection
from lifelong.learner import Learner
from lifelong.methods import list_methods, load_method
from lifelong.methods.base import TaskUsage
from lifelong.storage.archive import deserialize_tree, serialize_tree
from lifelong.storage.state import map_tree

type Check = Callable[[str], None]

TASK_LABELS = [(2, 0, 1), (3,), (4, 5)]  # the handwritten digits of each task
SMALL_SETTINGS = {"features": 128, "width": 32, "batch_size": 8, "memory_rows": 20, "dropout": 0.1}
_TASK_ROW_COUNT = 65  # one more than a multiple of the batch size, to exercise a remainder of one row


@cache
def load_digit_rows(*labels: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the features (rows, 64) and labels (rows,) of these digits, in a fixed random order."""
    x, y = load_digits(return_X_y=True)
    row_indices = np.random.default_rng(0).permutation(np.flatnonzero(np.isin(y, labels)))
    return x[row_indices], y[row_indices]


def create_small_learner(method: str, epochs: int = 4, **options: Any) -> Learner:
    """Create a learner that trains quickly, with those of `SMALL_SETTINGS` that the method has."""
    specs, candidates = load_method(method).get_setting_specs(), SMALL_SETTINGS | {"epochs": epochs}
    settings: dict[str, Any] = {name: value for name, value in candidates.items() if name in specs}
    return Learner(method, **settings | options)


def get_task_options(method: str, task_index: int) -> dict[str, Any]:
    """Return the `task` keyword if the method requires task names, and no keywords otherwise."""
    return {"task": task_index} if load_method(method).tags.task_usage is TaskUsage.REQUIRED else {}


def learn_tasks(learner: Learner, task_indices: Iterable[int] = range(len(TASK_LABELS))) -> Learner:
    """Learn these tasks of `TASK_LABELS` in order, and return `learner`."""
    for task_index in task_indices:
        x, y = load_digit_rows(*TASK_LABELS[task_index])
        task_options = get_task_options(learner.info()["method"], task_index)
        learner.learn(x[:_TASK_ROW_COUNT], y[:_TASK_ROW_COUNT], **task_options)
    return learner


def serialize_state(learner: Learner) -> bytes:
    """Serialize the current version."""
    return serialize_tree(learner.get_model().state_dict())


def count_stored_rows(learner: Learner, files: Iterable[bytes], x: np.ndarray) -> int:
    """Count the rows of `x` whose encoded form occurs in any tensor of the state files."""
    model = learner.get_model()
    encoder = model.require_encoder()
    dataset = Dataset(open_source(x), encoder.schema, ColumnSelection(), is_labeled=False)
    with model.runtime.activate():
        encoded = torch.cat([encoder.encode(rows) for rows in dataset]).cpu().double()
    leaves: list[object] = []
    map_tree([deserialize_tree(file) for file in files], leaves.append)
    candidates = [
        leaf.reshape(-1, encoded.shape[1]).double()
        for leaf in leaves
        if isinstance(leaf, Tensor) and leaf.shape[-1:] == encoded.shape[1:]
    ]
    return int((torch.cdist(encoded, torch.cat(candidates)) < 1e-4).any(1).sum()) if candidates else 0


def read_saved_files(learner: Learner) -> list[bytes]:
    """Save the learner to a temporary directory, and return the state files of all its versions."""
    with TemporaryDirectory() as directory:
        learner.save(directory)
        return [path.read_bytes() for path in Path(directory).glob("*.safetensors")]


def _finalize_method(learner: Learner) -> None:
    """Complete the method's deferred computation, as `Learner.save` does."""
    model = learner.get_model()
    with model.runtime.activate():
        model.method.finalize()


def check_batch_invariance(method: str) -> None:
    """Check that a prediction is independent of the other rows in its batch, and does not modify the model."""
    learner, task_options = learn_tasks(create_small_learner(method, epochs=2)), get_task_options(method, 0)
    x = load_digit_rows(*range(10))[0][:300]
    _finalize_method(learner)
    initial_state = serialize_state(learner)
    unbatched = np.vstack([learner.predict_proba(row[None], **task_options) for row in x[:12]])
    np.testing.assert_allclose(unbatched, learner.predict_proba(x, **task_options)[:12], atol=1e-3)
    assert serialize_state(learner) == initial_state, "Prediction modified the model's state."


def check_score_columns(method: str) -> None:
    """Check that probabilities sum to 1, and that their columns are in the order of `classes_`."""
    learner, (x, y) = learn_tasks(create_small_learner(method, epochs=16), [0]), load_digit_rows(*TASK_LABELS[0])
    probabilities = learner.predict_proba(x[_TASK_ROW_COUNT:], **get_task_options(method, 0))
    np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-5)
    accuracy = np.mean(np.array(learner.classes_)[probabilities.argmax(1)] == y[_TASK_ROW_COUNT:])
    assert accuracy > 0.85, f"Accuracy on the first task must exceed 0.85, got {accuracy:.3f}."


def check_save_load_equivalence(method: str) -> None:
    """Check that saving and loading between tasks gives the same state as learning them in memory."""
    expected = learn_tasks(create_small_learner(method, epochs=2))
    _finalize_method(expected)
    with TemporaryDirectory() as directory:
        for task_index in range(len(TASK_LABELS)):
            with Learner.editing(Path(directory), new=lambda: create_small_learner(method, epochs=2)) as learner:
                learn_tasks(learner, [task_index])
        assert serialize_state(Learner.load(Path(directory))) == serialize_state(expected), (
            "Saving and loading between tasks changed the result. Declare all persistent state with saved()."
        )


def check_seed_determinism(method: str) -> None:
    """Check that the result depends on the learner's seed, and not on PyTorch's global generator."""

    def compute_probabilities(seed: int, global_seed: int) -> np.ndarray:
        with torch.random.fork_rng():
            torch.manual_seed(global_seed)
            learner = learn_tasks(create_small_learner(method, epochs=2, seed=seed), [0, 2])
            return learner.predict_proba(load_digit_rows(0, 1)[0], **get_task_options(method, 0))

    expected = compute_probabilities(0, global_seed=0)
    assert np.array_equal(expected, compute_probabilities(0, global_seed=1)), "Equal seeds gave different results."
    assert not np.array_equal(expected, compute_probabilities(1, global_seed=0)), "Different seeds gave equal results."


def check_uneven_tasks(method: str) -> None:
    """Check that tasks may differ in their number of labels, and that a task may have a single row."""
    learner, (x, y) = learn_tasks(create_small_learner(method, epochs=1)), load_digit_rows(6)
    learner.learn(x[:1], y[:1], **get_task_options(method, len(TASK_LABELS)))
    assert sorted(learner.classes_) == list(range(7)), f"Expected the labels 0 to 6, got {learner.classes_}."
    for task_index in range(len(TASK_LABELS) + 1):
        probabilities = learner.predict_proba(x, **get_task_options(method, task_index))
        assert probabilities.shape == (len(x), 7), f"Expected the shape {(len(x), 7)}, got {probabilities.shape}."
        assert np.isfinite(probabilities).all(), f"Task {task_index} has non-finite probabilities."


def check_row_storage(method: str) -> None:
    """Check that training rows are saved if and only if the tags declare it, and at most `memory_rows` of them."""
    learner = learn_tasks(create_small_learner(method, epochs=1))
    row_count = count_stored_rows(learner, [serialize_state(learner)], load_digit_rows(*range(6))[0])
    stores_rows, capacity = load_method(method).tags.stores_rows, learner.info()["settings"].get("memory_rows")
    assert bool(row_count) == stores_rows, f"{row_count} rows are stored, but tags.stores_rows is {stores_rows}."
    if isinstance(capacity, int):
        assert row_count <= capacity, f"{row_count} rows are stored, but memory_rows is {capacity}."


def check_forget(method: str) -> None:
    """Check that a forgotten label is never predicted, has no stored rows, and can be learned again."""
    learner, task_options = learn_tasks(create_small_learner(method)), get_task_options(method, 0)
    x, y = load_digit_rows(*TASK_LABELS[0])
    learner.forget(1)
    row_count = count_stored_rows(learner, read_saved_files(learner), x[y == 1])
    assert not row_count, f"{row_count} rows of the forgotten label are still stored."
    for version in ("model", "previous version"):
        assert 1 not in learner.predict(x, **task_options), f"The {version} predicts the forgotten label."
        assert np.isfinite(learner.predict_proba(x, **task_options)).all(), f"The {version} has non-finite outputs."
        if learner.info()["can_undo"]:
            learner.undo()
    learner.learn(x[:400], y[:400], **task_options)
    accuracy = np.mean(np.array(learner.predict(x[y == 1], **task_options)) == 1)
    assert accuracy > 0.7, f"Accuracy on the relearned label must exceed 0.7, got {accuracy:.3f}."


CHECKS: list[Check] = [
    check_batch_invariance,
    check_score_columns,
    check_save_load_equivalence,
    check_seed_determinism,
    check_uneven_tasks,
    check_row_storage,
    check_forget,
]


def main(names: list[str]) -> int:
    """Run all checks, and print the outcome of each.

    Args:
        names: The methods to check. If it is empty, every installed method is checked.

    Returns:
        The number of failed checks.
    """
    failure_count = 0
    for method in names or list_methods():
        for check in CHECKS:
            try:
                check(method)
                print(f"ok      {method}: {check.__name__}")
            except Exception:
                failure_count += 1
                print(f"FAILED  {method}: {check.__name__}\n{traceback.format_exc()}")
    return failure_count


if __name__ == "__main__":
    sys.exit(bool(main(sys.argv[1:])))
