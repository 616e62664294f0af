"""Replacing a label by finer ones."""

import numpy as np
import pytest

from lifelong import ConfigError, DataError, Learner
from lifelong.export import export_model
from tests.core.support import label_rows, make_table, train_learner

CHILDREN = (1, 3, 5, 8, 9)


def test_split_with_few_rows_is_as_accurate_as_model_without_parent(digits):
    child_indices = np.concatenate([np.flatnonzero(digits.y == label)[:15] for label in CHILDREN])
    is_child, learner, reference = np.isin(digits.y, CHILDREN), Learner(features=512), Learner(features=512)
    learner.learn(digits.x, np.where(is_child, -1, digits.y))
    learner.split(-1, digits.x[child_indices], digits.y[child_indices])
    row_indices = np.concatenate([np.flatnonzero(~is_child), child_indices])
    reference.learn(digits.x[row_indices], digits.y[row_indices])
    assert sorted(learner.classes_) == list(range(10))
    assert digits.compute_accuracy(learner, *range(10)) > digits.compute_accuracy(reference, *range(10)) - 0.03
    assert learner.evaluate(digits.test_x, digits.test_y)["calibration_error"] < 0.05


@pytest.fixture
def learner():
    """A learner whose label "x", with the even rows below 40, has been split into "x" and "w"."""
    learner = train_learner(label_rows(range(40), "xy"))
    learner.split("x", make_table({0: "x", 2: "w", 50: "w"}))
    return learner


def test_split_moves_known_rows_and_can_be_undone(learner, tmp_path):
    assert (learner.info()["counts"], learner.info()["rows"]) == ({"y": 20, "x": 1, "w": 2}, 41)
    export_model(learner, tmp_path, inference_only=True)
    table = make_table(label_rows(range(9)))
    assert np.array_equal(Learner.load(tmp_path).predict_proba(table), learner.predict_proba(table))
    learner.undo()
    assert learner.info()["counts"] == {"x": 20, "y": 20}


def test_learn_export_with_split_label_keeps_finer_labels(log_messages):
    learner = train_learner(label_rows(range(40), "xy"))
    learner.split("x", make_table({0: "v", 2: "w"}))
    result = learner.learn(make_table(label_rows(range(42), "xy")))
    assert (result.rows, result.corrected, result.new_labels, learner.classes_) == (2, 0, [], ["y", "v", "w"])
    assert '"x" has been split' in log_messages.text
    assert learner.forget_data(make_table({4: "x", 40: "x"})) == 2


def test_split_of_child_passes_parent_probability_to_grandchildren(learner):
    learner.split("w", make_table({2: "p", 50: "q"}))
    registry = learner.get_model().registry
    assert [registry.classes[index]["label"] for index in registry.get_child_indices(0)] == ["x", "p", "q"]


def test_forget_all_children_restores_parent():
    learner = train_learner(label_rows(range(40), "xy"))
    learner.split("x", make_table({50: "v", 51: "w"}))
    learner.forget("v", "w")
    assert learner.info()["counts"] == {"x": 20, "y": 20}


def test_split_with_invalid_arguments_raises_and_keeps_model(learner):
    with pytest.raises(DataError, match='at least two labels to split into, got "p"'):
        learner.split("y", make_table({60: "p"}))
    with pytest.raises(ConfigError, match='no label "z"'):
        learner.split("z", make_table({60: "p", 61: "q"}))
    assert learner.classes_ == ["y", "x", "w"]
