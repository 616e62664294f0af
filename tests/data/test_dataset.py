"""Selection of columns, and validation of rows and labels."""

import numpy as np
import pytest

from lifelong import DataError, Learner
from tests.data.support import (
    REFERENCE_COLUMNS,
    compute_digest,
    create_schema,
    create_table,
    open_dataset,
    parse_rows,
    write_text,
)


def test_learn_with_identifiers_and_incomplete_rows_skips_and_reports_them(log_messages):
    row_count = 30
    data = {
        "row": list(range(row_count)),
        "ticketId": [5 * index for index in range(row_count)],
        "code": [f"k{index * 7919:x}" for index in range(row_count)],
        "order_no": [3 * index for index in range(row_count)],
        "size": [None, *np.linspace(0, 1, row_count - 1)],
        "label": ["a"] * (row_count - 2) + [" ", None],
    }
    learner = Learner(features=32)
    result = learner.learn(data)
    assert (result.rows, result.without_label, result.without_input) == (row_count - 3, 2, 1)
    assert list(learner.info()["inputs"]) == ["size"]
    warnings = "\n".join(record.message for record in log_messages.records if record.levelname == "WARNING")
    assert '"row", "ticketId", "code" and "order_no"' in warnings
    assert "2 rows with no label" in warnings
    with pytest.raises(DataError, match='expected numbers, got "big"'):
        learner.predict({"size": ["big"]})


def test_learn_with_reversed_columns_gives_equal_probabilities():
    learner, reversed_learner = Learner(features=64), Learner(features=64)
    learner.learn(REFERENCE_COLUMNS)
    reversed_learner.learn(dict(reversed(REFERENCE_COLUMNS.items())))
    expected = learner.predict_proba(REFERENCE_COLUMNS)
    np.testing.assert_array_equal(reversed_learner.predict_proba(REFERENCE_COLUMNS), expected)


def test_evaluate_ignores_case_whitespace_and_unicode_form_of_labels():
    learner = Learner(features=64)
    learner.learn(REFERENCE_COLUMNS)
    assert learner.evaluate(REFERENCE_COLUMNS | {"label": ["CAFE\u0301 ", "007", "na"]})["accuracy"] == 1


def test_categories_keyword_keeps_numeric_looking_cells_distinct():
    learner = Learner(features=64)
    learner.learn({"version": ["1.2.10", "Infinity", "007", "7"], "label": list("abcd")}, categories="version")
    assert learner.predict({"version": ["7", "007", "infinity", "1.2.10"]}) == list("dcba")


def test_digest_with_value_in_another_column_differs():
    data, swapped = {"a": ["x"], "b": [""], "label": ["y"]}, {"a": [""], "b": ["x"], "label": ["y"]}
    assert compute_digest(data) != compute_digest(swapped, schema_data=data)


@pytest.mark.parametrize(
    ("name", "cells", "is_dropped", "is_key"),
    [
        ("id", [index * 92 // 100 for index in range(200)], True, False),
        ("ID", [index // 5 for index in range(200)], True, False),
        ("customerId", [f"c{index % 120}" for index in range(200)], True, False),
        ("ticket_id", [f"{7 * index}.0" for index in range(200)], True, True),
        ("Unnamed: 0", list(range(200)), True, False),
        ("store_id", [index % 30 for index in range(200)], False, False),
        ("uv_index", [index * 7 % 120 for index in range(200)], False, False),
        ("weight", [f"{3 * index}kg" for index in range(200)], False, False),
    ],
    ids=lambda value: str(value)[:12],
)
def test_infer_schema_identifier_is_not_an_input(name, cells, is_dropped, is_key):
    schema = create_schema({name: cells, "x": [0.5] * 200, "label": ["a"] * 200})
    assert (name not in schema.inputs, schema.id_column == name) == (is_dropped, is_key)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([""] * 5000 + [str(index) for index in range(50)], "number"),
        (["7"] * 5000 + ["A7"] * 3000, "category"),
        ([""] * 5000 + [f"please call me about order {index}" for index in range(300)], "text"),
    ],
    ids=["number", "category", "text"],
)
def test_infer_schema_late_values_decide_kind(cells, expected):
    assert create_schema(create_table(cells)).inputs["x"] == expected


def test_dataset_identifier_and_weight_columns_are_not_inputs(tmp_path):
    path = write_text(tmp_path, "key;w;x;label\n7.0;0,5;1;a\n;2;2;b\n")
    dataset = open_dataset(path, id_column="key", weight="w")
    (rows,) = dataset
    assert (list(dataset.schema.inputs), rows.ids, rows.weights.tolist()) == (["x"], ["7", ""], [0.5, 2])
    assert open_dataset(path, {"x": [1], "label": ["a"]}, weight="w").unused_columns == ["key"]


@pytest.mark.parametrize("weight", [-1, None, "inf"])
def test_dataset_invalid_weight_raises_data_error(weight):
    with pytest.raises(DataError, match="`weight` must be a finite number of at least 0"):
        parse_rows({"x": [1], "w": [weight], "label": ["a"]}, weight="w")


def test_predict_spreadsheet_errors_logs_count_once(log_messages):
    learner = Learner(features=32)
    result = learner.learn({"x": ["#DIV/0!", "#WERT!", *"12345"], "y": [1] * 7, "label": [*"aaabbb", "#N/A"]})
    assert (result.rows, result.new_labels) == (6, ["a", "b"])
    learner.predict({"x": ["#REF!"], "y": [1]})
    counts = [record.message.split()[3] for record in log_messages.records if "spreadsheet error" in record.message]
    assert counts == ["3", "1"]
