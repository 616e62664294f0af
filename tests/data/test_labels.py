"""Spellings of numeric labels, and labels that cannot be stored."""

import os

import pandas as pd
import pytest
from PIL import Image

from lifelong import DataError, Learner
from lifelong.data.labels import LabelParser
from tests.data.support import parse_rows, write_text


@pytest.mark.parametrize(
    ("known", "cells", "expected"),
    [
        (["0", "1"], ["0.0", "1.0", "", "2.0"], ["0", "1", None, "2.0"]),
        (["0.0", "10.0"], ["0", "1.000000000000000000e+01"], ["0.0", "10.0"]),
        ([0, 1], [1.0, "0,0"], [1, 0]),
        ([], ["1", "1.0", "+1"], ["1", "1", "1"]),
        (["0.5", "1.5"], ["0.50", "1.50"], ["0.5", "1.5"]),
        (["1.1", "1.2"], ["1.10", "1.11"], ["1.10", "1.11"]),
        ([], ["1.1", "1.10", "007", "7"], ["1.1", "1.10", "007", "7"]),
        (["a ", "b"], ["a", " b\0", "e\u0301 ", "\xe9"], ["a ", "b", "\xe9", "\xe9"]),
        (["1", "other"], ["1.0"], ["1.0"]),
        (["1", "1.0"], ["1.0", "1"], ["1.0", "1"]),
    ],
)
def test_label_parser_equivalent_labels_take_one_spelling(known, cells, expected):
    assert LabelParser(known, lambda: cells).parse_cells(cells) == expected


def test_learn_labels_converted_to_floats_extends_known_labels(tmp_path):
    learner = Learner(features=32)
    learner.learn(pd.DataFrame({"a": [1, 2], "label": [0, 1]}))
    text = pd.DataFrame({"a": [1.1, 2.1, 3], "label": [0, 1, None]}).to_csv(index=False)
    assert learner.learn(write_text(tmp_path, text)).extended_labels == learner.classes_ == [0, 1]
    assert learner.evaluate(tmp_path / "a.csv")["accuracy"] == 1


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ({"a": [1], "label": ["\ud800"]}, {}),
        ({"\ud800": [1], "label": ["a"]}, {}),
        ({"a": [1], "label": ["a"]}, {"task": "\ud800"}),
        ({"a": [1], "t": ["\ud800"], "label": ["a"]}, {"task_column": "t"}),
    ],
    ids=["label", "column", "task", "task_column"],
)
def test_dataset_surrogate_in_stored_name_raises_data_error(data, options):
    with pytest.raises(DataError, match=r'"\\ud800" is not valid Unicode'):
        parse_rows(data, **options)


def test_learn_undecodable_file_name_stores_escaped_name(tmp_path):
    learner = Learner(features=32)
    learner.learn(write_text(tmp_path, "a,label\n1,x\n", os.fsdecode(b"caf\xe9.csv")))
    assert learner.info()["history"][0]["name"] == "caf\\udce9.csv"


def test_image_directory_undecodable_label_raises_data_error(tmp_path):
    (directory := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    Image.new("RGB", (2, 2)).save(directory / "a.png")
    with pytest.raises(DataError, match="is not valid Unicode"):
        parse_rows(tmp_path)


def test_learn_label_that_differs_by_final_punctuation_raises_unless_trusted():
    learner = Learner(features=32)
    learner.learn([[0.0], [5.0]], ["refund", "C"])
    with pytest.raises(DataError, match=r'"refund\." differs from the known label "refund"'):
        learner.learn([[0.1]], ["refund."])
    assert learner.evaluate([[0.0]], ["refund."])["accuracy"] == 1
    assert learner.learn([[9.0], [7.0]], ["C#", "C++"]).new_labels == ["C#", "C++"]
    assert learner.learn([[0.1]], ["refund?"], trust_labels=True).new_labels == ["refund?"]
