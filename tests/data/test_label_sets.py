"""Cells with several labels."""

import numpy as np
import pandas as pd
import pytest

from lifelong import ConfigError, DataError, Learner
from lifelong.data.label_sets import LabelSetParser, find_joined_labels

INPUTS = [[0.0], [1.0], [2.0], [3.0]]
LABELS = [["a", "b"], ["b"], [], ["c", "a"]]


def parse_cells(*cells, known_labels=()):
    return LabelSetParser(known_labels, lambda: cells, ";").parse_cells(cells)


@pytest.mark.parametrize(
    "cell",
    ["a;b c", " b c ; a;", "a;;a;b c", "['a', 'b c']", '["b c","a"]', "['a' 'b c']", {"a", "b c"}, ("a", "b c", None)],
)
def test_parse_cells_any_spelling_gives_sorted_set(cell):
    assert parse_cells(cell) == [("a", "b c")]


def test_parse_cells_empty_and_numeric_cells():
    assert parse_cells("", None, float("nan"), "[]", [], "#REF!") == [(), (), (), (), (), None]
    assert parse_cells("1;2", 2.0, np.array([1]), known_labels=["1", "2"]) == [("1", "2"), ("2",), (1,)]


def test_parse_cells_indicator_list_raises():
    with pytest.raises(DataError, match="indicators"):
        parse_cells([0, 1, 1])


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
def test_learn_saved_list_column_matches_python_lists(tmp_path, suffix):
    frame, path = pd.DataFrame({"x0": np.ravel(INPUTS), "labels": LABELS}), tmp_path / f"rows.{suffix}"
    if suffix == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        getattr(frame, f"to_{suffix}")(path, index=False)
    learner = Learner(features=32)
    learner.learn(path, multi_label=True)
    assert learner.info()["counts"] == {"a": 2, "b": 2, "c": 1}
    assert not learner.learn(INPUTS, LABELS).is_changed


def test_learn_indicator_frame_uses_column_names():
    learner = Learner(features=32)
    learner.learn(INPUTS, pd.DataFrame({"a": [1, 0, 0, 1], "b": [True, True, False, False]}), multi_label=True)
    assert learner.info()["counts"] == {"a": 2, "b": 2}


@pytest.mark.parametrize(
    ("texts", "expected_separator"),
    [
        (["a;b", "b;c", "a;c", "c;a"], ";"),
        (["a", "b", "a, b"], ","),
        (["['a', 'b']"], ";"),
        (["billing;refund", "billing;invoice", "billing", "card;refund"], None),
        (["Smith, John", "Smith, Jane"], None),
        (["(0, 10]", "(10, 20]", "[0, 1]", "1,5", "5,1", "1", "5"], None),
    ],
)
def test_find_joined_labels_requires_recurring_parts(texts, expected_separator):
    joined = find_joined_labels(texts, [])
    assert (joined and joined[1]) == expected_separator


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (["a", "b", "a;b", "a"], {}, "looks like several labels.*`multi_label=True`"),
        (["a", "b", "a|b", "a"], {"multi_label": True}, r'pass `label_separator="\|"`'),
        (LABELS, {}, "`multi_label=True`"),
        ([["a;b"]] * 4, {"multi_label": True}, "contains the label separator"),
        ([[]] * 4, {"multi_label": True}, "at least one label"),
        ([""] * 4, {"multi_label": True}, "is empty"),
    ],
)
def test_learn_ambiguous_label_column_raises(labels, options, message):
    with pytest.raises(DataError, match=message):
        Learner(features=32).learn(INPUTS, labels, **options)


def test_learn_multi_label_with_other_method_or_existing_classifier_raises():
    with pytest.raises(ConfigError, match="finetune method does not support `multi_label`"):
        Learner("finetune").learn(INPUTS, LABELS, multi_label=True)
    learner = Learner(features=32)
    learner.learn(INPUTS, ["a", "b", "a;b", "a"], trust_labels=True)
    with pytest.raises(ConfigError, match="Create a new model"):
        learner.learn(INPUTS, LABELS, multi_label=True)
