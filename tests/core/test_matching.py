"""Skipped rows, corrections and conflicts."""

import re

import numpy as np
import pytest

from lifelong import DataError, Learner
from lifelong.encoders.encoder import Encoder
from tests.core.support import FEATURE_COUNT, assert_has_rows, label_rows, make_table, skip_solving, train_learner
from tests.support import write_images


def make_coarse_table(row_count, seed, value_count=3):
    """Return a table of two categorical columns, whose rows often coincide."""
    a, b, noise = np.random.default_rng(seed).integers(0, value_count, (3, row_count))
    return {"a": [f"a{value}" for value in a], "b": [f"b{value}" for value in b], "label": ((a + noise) % 2).tolist()}


def concatenate_tables(*tables):
    return {name: [cell for table in tables for cell in table[name]] for name in tables[0]}


@pytest.fixture
def text_learner(text_backbone):
    learner = Learner(backbone=text_backbone, features=FEATURE_COUNT)
    learner.learn(["rain", "sun", "soup", "soup", "rice"], ["weather", "weather", "food", "food", "food"])
    return learner


def test_learn_cumulative_export_encodes_only_new_rows(monkeypatch):
    learner, row_counts, encode = train_learner(label_rows(range(400))), [], Encoder.encode

    def count_and_encode(self, rows, *arguments, **keywords):
        row_counts.append(len(rows))
        return encode(self, rows, *arguments, **keywords)

    monkeypatch.setattr(Encoder, "encode", count_and_encode)
    result = learner.learn(make_table(label_rows(reversed(range(450)))))
    assert (result.rows, result.skipped, result.corrected, sum(row_counts)) == (50, 400, 0, 50)
    assert_has_rows(learner, label_rows(range(450)))


@skip_solving()
def test_learn_many_new_rows_between_known_ones_spans_chunks():
    learner = train_learner(label_rows(range(0, 9000, 2)), label_rows(range(9000)))
    assert_has_rows(learner, label_rows(range(9000)))


@pytest.mark.parametrize("method", ["analytic", "finetune"])
def test_learn_known_rows_skips_them_unless_again(method):
    learner = Learner(method, **({"features": FEATURE_COUNT} if method == "analytic" else {"epochs": 1}))
    learner.learn(make_table(label_rows(range(6))))
    assert learner.learn(make_table(label_rows([4, 2]))).skipped == 2
    assert learner.info()["version"] == 1
    assert learner.learn(make_table(label_rows(range(7)))).rows == 1
    assert learner.learn(make_table(label_rows(range(7))), again=True).rows == 7
    assert learner.info()["rows"] == 14


def test_learn_image_directory_with_added_and_moved_file_learns_only_those(image_backbone, tmp_path):
    learner, directory = Learner(backbone=image_backbone, features=FEATURE_COUNT), write_images(tmp_path, "red", "blue")
    (directory / "red" / "0.png").rename(directory / "new.bin")
    learner.learn(directory)
    (directory / "new.bin").rename(directory / "red" / "0.png")
    (directory / "red" / "1.png").rename(directory / "blue" / "moved.png")
    result = learner.learn(directory)
    assert (result.rows, result.corrected, result.skipped) == (1, 1, 10)
    assert learner.info()["counts"] == {"blue": 7, "red": 5}


def test_learn_repeated_text_with_new_label_moves_every_copy(text_learner):
    result = text_learner.learn(["soup"], ["weather"])
    assert (result.rows, result.corrected) == (0, 2)
    assert text_learner.info()["counts"] == {"weather": 3, "food": 1}


def test_learn_conflict_is_reported_and_later_resolved(text_learner, log_messages):
    data = ["wind", "goal", "", "goal"], ["weather", "sport", "food", "food"]
    assert text_learner.learn(*data).conflicts == 1
    assert 'rows 2 and 4 ("sport" and "food")' in log_messages.text
    assert text_learner.learn(*data).skipped == 3
    assert text_learner.learn(["goal"], ["sport"]).corrected == 1
    assert text_learner.info()["counts"] == {"weather": 3, "food": 3, "sport": 1}


def test_learn_correction_with_trained_method_raises_unless_again():
    learner = Learner("finetune", epochs=1)
    learner.learn(make_table(label_rows(range(6))))
    with pytest.raises(DataError, match=r"another label to 1 learned row, such as row 2\. The finetune method cannot"):
        learner.learn(make_table({9: "x", 0: "y"}))
    assert learner.learn(make_table({9: "x", 0: "y"}), again=True).rows == 2


@pytest.mark.parametrize("value_count", [2, 3, 20, 100])
@skip_solving()
def test_learn_independent_coarse_tables_skips_and_corrects_nothing(value_count):
    learner = Learner(features=FEATURE_COUNT)
    for seed, row_count in enumerate([300, 300, 600, 1, 20, 1, 900]):
        result = learner.learn(make_coarse_table(row_count, seed, value_count))
        assert (result.rows, result.corrected) == (row_count, 0)


@pytest.mark.parametrize("value_count", [3, 20, 100])
@skip_solving()
def test_learn_growing_export_of_coarse_table_adds_only_new_rows(value_count):
    learner, tables = Learner(features=FEATURE_COUNT), [make_coarse_table(300, seed, value_count) for seed in range(3)]
    assert learner.learn(tables[0]).rows == 300
    assert learner.learn({name: column[::-1] for name, column in tables[0].items()}).rows == 0
    assert learner.learn(concatenate_tables(*tables[:2])).rows == 300
    assert learner.learn(concatenate_tables(tables[2], *tables[:2])).rows == 300


def test_learn_regression_skips_known_rows_and_adds_other_targets():
    learner, table = Learner(features=FEATURE_COUNT), make_table({row_id: row_id / 3 for row_id in range(30)})
    learner.learn(table, target="label")
    result = learner.learn(table | {"label": [99.0, *table["label"][1:]]})
    assert (result.rows, result.skipped, result.corrected) == (1, 29, 0)
    assert learner.forget_data(table) == 30
    assert learner.info()["rows"] == 1


def test_learn_after_rename_maps_former_label(log_messages):
    learner = train_learner(label_rows(range(9)))
    learner.rename("x", "v")
    learner.rename("v", "w")
    result = learner.learn(make_table(label_rows(range(12))))
    assert (result.rows, result.corrected, result.renamed_labels) == (3, 0, {"x": "w"})
    assert '"x" has been renamed, so its rows are learned as "w"' in log_messages.text
    assert set(learner.evaluate(make_table(label_rows(range(12))))["labels"]) == set("wyz")
    learner.rename("y", "x")
    assert learner.learn(make_table({20: "x"})).extended_labels == ["x"]


def test_learn_table_with_ids_distinguishes_equal_rows():
    learner, table = Learner(features=FEATURE_COUNT), {"id": [1, 2, 3], "a": ["p"] * 3, "label": ["x", "x", "y"]}
    assert learner.learn(table, id_column="id").conflicts == 0
    result = learner.learn(table | {"id": ["4", "1.0", "2"]})
    assert (result.rows, result.skipped, result.corrected) == (1, 1, 1)
    assert learner.forget_data({"id": [2, 9], "a": ["p", "p"]}) == 1
    assert learner.info()["counts"] == {"x": 2, "y": 1}


def test_learn_regression_with_known_id_and_other_target_raises():
    learner, table = Learner(features=FEATURE_COUNT), {"id": [1, 2], "a": [0.5, 1.5], "y": [1.0, 2.0]}
    learner.learn(table, id_column="id", target="y")
    with pytest.raises(DataError, match="another target to 1 learned row, such as row 2"):
        learner.learn(table | {"y": [1.0, 3.0]})


def test_learn_after_rename_of_letter_case_maps_former_label():
    learner = train_learner({0: "refund", 1: "1"})
    learner.rename("refund", "Refund")
    learner.rename("1", "one")
    assert learner.learn(make_table({2: "refund", 3: 1.0})).extended_labels == ["Refund", "one"]


def test_learn_with_new_column_reports_it_once(log_messages):
    learner = Learner(features=FEATURE_COUNT)
    learner.learn(make_table({0: "x"}) | {"note": [1]}, inputs=["a", "b"])
    for row_id in (1, 2):
        learner.learn(make_table({row_id: "x"}) | {"note": [1], "region": ["north"]})
    assert re.findall(r"has the new (.*), which", log_messages.text) == ['column "region"']


def test_learn_known_inputs_with_other_labels_as_unnamed_task_learns_all_rows_once():
    learner = Learner("lrfr", epochs=1, width=8, features=FEATURE_COUNT)
    tables = [make_table(label_rows(range(12), labels)) for labels in ("xyz", "xzy")]
    assert [learner.learn(table).rows for table in tables * 2] == [12, 12, 0, 0]
    assert learner.info()["tasks"] == ["1", "2"]


def test_learn_short_arrays_that_coincide_by_chance_skips_only_repeated_dataset():
    learner, rng = Learner("finetune", backbone="mlp", epochs=1, width=8), np.random.default_rng(0)
    datasets = [(rng.integers(0, 5, (200, 2, 2)).astype(np.float32), rng.integers(0, 2, 200)) for _ in range(2)]
    assert [learner.learn(*dataset).rows for dataset in datasets * 2] == [200, 200, 0, 0]
