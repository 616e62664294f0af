"""Table columns that are added to an existing model."""

import numpy as np
import onnxruntime
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lifelong import ConfigError, DataError, Learner
from lifelong.export import export_model
from tests.core.support import get_sums, label_rows, make_table, skip_solving, train_learner
from tests.storage.saved_models import SAVED_DIRECTORY, make_increment
from tests.support import write_csv


def make_wide_table(labels_by_row, names="c", empty_rows=()):
    """Add the numeric column "c", the categorical column "d", or both."""
    cells = {"c": lambda row_id: row_id * 1.25, "d": lambda row_id: "pqr"[row_id % 3]}
    added = {name: [None if i in empty_rows else cells[name](i) for i in labels_by_row] for name in names}
    return make_table(labels_by_row) | added


@skip_solving()
def assert_sums_equal(learner, *tables):
    reference = Learner(features_from=learner)
    for table in tables:
        reference.learn(table, again=True)
    assert (get_sums(learner), learner.info()["counts"]) == (get_sums(reference), reference.info()["counts"])


@pytest.mark.parametrize("feature_count", [32, 250])
def test_add_inputs_keeps_earlier_rows_as_rows_with_empty_cells(feature_count, tmp_path):
    learner = train_learner(label_rows(range(20)), features=feature_count)
    result = learner.learn(make_wide_table(label_rows(range(20, 40)), "dc"), add_inputs=["d", "c"])
    assert (result.rows, result.new_inputs, list(learner.info()["inputs"])) == (20, ["d", "c"], list("abdc"))
    learner.save(tmp_path)
    learner = Learner.load(tmp_path)
    assert_sums_equal(learner, make_wide_table(label_rows(range(40)), "cd", empty_rows=range(20)))
    learner.undo()
    assert list(learner.info()["inputs"]) == ["a", "b"]


def test_learn_export_with_filled_column_replaces_earlier_rows():
    learner = train_learner(label_rows(range(30)))
    learner.learn(make_wide_table(label_rows(range(30, 40))), add_inputs="c")
    table = make_wide_table(label_rows(range(45)) | {3: "y"}, "cd", empty_rows=[0, 1])
    result = learner.learn(table, add_inputs=["c", "d"])
    assert (result.rows, result.updated, result.corrected, result.skipped) == (5, 38, 1, 2)
    assert not learner.learn(table).is_changed
    assert_sums_equal(learner, table)


def test_forget_data_erases_rows_from_before_and_after_added_column():
    learner = train_learner(label_rows(range(21)))
    learner.forget("z")
    learner.learn(make_wide_table(label_rows(range(30, 40), "xy")), add_inputs="c")
    with pytest.raises(DataError, match='no column "c"'):
        learner.forget_data(make_table(label_rows([0])))
    assert learner.forget_data(make_wide_table(label_rows([0, 30, *range(2, 21, 3)]))) == 9
    kept_rows = label_rows(row_id for row_id in range(1, 21) if row_id % 3 != 2)
    assert_sums_equal(learner, make_wide_table(kept_rows | label_rows(range(31, 40), "xy"), empty_rows=range(21)))
    learner.rollback(1)
    assert_sums_equal(learner, make_table(kept_rows))


STEPS = st.tuples(st.booleans(), st.dictionaries(st.integers(1, 9), st.sampled_from("xy"), min_size=1), st.booleans())


@pytest.mark.usefixtures("untuned_penalties")
@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(STEPS, min_size=3, max_size=6))
def test_learn_and_erase_between_added_columns_equals_joint_training(steps):
    learner, names, expected = train_learner({0: "x"}), "", {0: ("x", "")}
    for is_erasure, labels_by_row, adds_column in steps:
        if is_erasure and labels_by_row.keys() & expected.keys():
            learner.forget_data(make_wide_table(labels_by_row, names))
            expected = {row_id: row for row_id, row in expected.items() if row_id not in labels_by_row}
        else:
            names = "cd"[: len(names) + adds_column]
            learner.learn(make_wide_table(labels_by_row, names), add_inputs=list(names))
            expected |= {row_id: (label, names) for row_id, label in labels_by_row.items()}
    empty_cells = {name: [None] for name in names}
    assert_sums_equal(learner, *(empty_cells | make_wide_table({i: label}, n) for i, (label, n) in expected.items()))


@pytest.mark.parametrize("is_regression", [False, True])
def test_add_inputs_with_informative_column_approaches_new_model(is_regression):
    a, b, c = np.random.default_rng(0).normal(size=(3, 2400))
    y = a + 2 * c + b * c
    targets = {"target": y} if is_regression else {"label": y > 0}
    table, options = {"a": a, "b": b, "c": c} | targets, {"target": "target"} if is_regression else {}
    old, new, test = ({name: column[start : start + 800] for name, column in table.items()} for start in (0, 800, 1600))
    learner, reference = Learner(features=512), Learner(features=512)
    learner.learn(old, inputs=["a", "b"], **options)
    metric, without_column = "r2" if is_regression else "accuracy", {name: test[name] for name in ("a", "b", *targets)}
    score_before = learner.evaluate(test)[metric]
    learner.learn(new, inputs=["a", "b"], add_inputs="c", check=without_column, max_drop=0.05)
    reference.learn(new, **options)
    assert score_before + 0.2 < learner.evaluate(test)[metric] > reference.evaluate(test)[metric] - 0.03


def test_add_inputs_to_format1_model_raises():
    learner, increment = (
        Learner.load(SAVED_DIRECTORY / "format1" / "table-analytic" / "model"),
        make_increment("table", 0),
    )
    with pytest.raises(ConfigError, match="Create a new model"):
        learner.learn(increment["data"] | {"c": np.arange(24) / 7}, increment["labels"], add_inputs="c")


def test_add_input_command_reports_column_and_exports_to_onnx(cli, model_path, tmp_path):
    table = make_wide_table(label_rows(range(30)), empty_rows=[1])
    write_csv(tmp_path / "wide.csv", zip(*table.values(), strict=True), list(table))
    assert "pass --add-input" in cli("learn", model_path, "wide.csv", "--dry-run").stderr
    assert 'Added 1 input: "c".' in cli("learn", model_path, "wide.csv", "--add-input", "c").stdout
    assert len(cli("predict", model_path, "rows.csv").rows) == 25
    learner = Learner.load(model_path)
    export_model(learner, tmp_path / "model.onnx")
    numbers = np.array([table[name] for name in "abc"], float).T
    probabilities, _ = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"numbers": numbers})
    np.testing.assert_allclose(probabilities, learner.predict_proba(table), atol=0.01)


@pytest.mark.parametrize(
    ("cells", "name", "error_type", "message"),
    [
        ([1, 2], "missing", DataError, 'no column "missing"'),
        ([1, 2], "label", ConfigError, "label, ID or weight column"),
        ([[1.0, 2.0], [3.0, 4.0]], "c", DataError, "accepts numbers and categories"),
        ([None, None], "c", DataError, 'no value in "c"'),
    ],
)
def test_add_inputs_with_invalid_column_raises_and_keeps_model(cells, name, error_type, message):
    learner = train_learner(label_rows(range(4)))
    with pytest.raises(error_type, match=message):
        learner.learn(make_table(label_rows(range(2))) | {"c": cells}, add_inputs=name)
    assert (list(learner.info()["inputs"]), len(learner.predict(make_table({0: "x"})))) == (["a", "b"], 1)
