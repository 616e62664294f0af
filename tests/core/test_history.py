"""Versions: retention, undo, rollback, comparison and the gate."""

import pickle

import pytest

from lifelong import CheckFailedError, ConfigError, DataError, Learner
from lifelong.storage.archive import serialize_tree
from tests.core.support import FEATURE_COUNT, label_rows, make_table, train_learner
from tests.support import make_blobs, read_directory


def list_numbers(learner):
    return [info["version"] for info in learner.get_history()]


def make_blob_table(*labels, seed=0, row_count=25, label=None):
    a, b, true_labels = zip(*make_blobs(*labels, seed=seed, row_count=row_count), strict=True)
    return {"a": a, "b": b, "label": [label] * len(a) if label else true_labels}


@pytest.fixture
def learner():
    learner = Learner(features=128)
    learner.learn(make_blob_table("cat", "dog"))
    return learner


def test_undo_repeats_until_oldest_kept_version():
    learner = train_learner(*({row_id: str(row_id)} for row_id in range(5)))
    assert list_numbers(learner) == [3, 4, 5]
    for expected_count in (4, 3):
        learner.undo()
        assert learner.info()["rows"] == expected_count
    with pytest.raises(ConfigError, match="version 2 is no longer kept"):
        learner.undo()
    learner.rollback(5)
    assert learner.info()["rows"] == 5


def test_keep_versions_is_saved_and_bounds_directory(tmp_path):
    train_learner(*({row_id: "x"} for row_id in range(7)), keep_versions=5).save(tmp_path)
    assert len(list(tmp_path.glob("state-*"))) == 5
    with Learner.editing(tmp_path) as learner:
        assert list_numbers(pickle.loads(pickle.dumps(learner))) == [3, 4, 5, 6, 7]
        learner.configure(keep_versions=1)
    assert len(list(tmp_path.glob("state-*"))) == 1
    with pytest.raises(ConfigError, match="`keep_versions` must be an integer between 1 and 1000"):
        learner.configure(keep_versions=0)


def test_rename_and_rollback_rewrite_no_weights_or_fingerprints(model_path):
    def read_modification_times():
        return {path.name: path.stat().st_mtime_ns for path in model_path.glob("[sr]*.safetensors")}

    expected_times = read_modification_times()
    for edit in (lambda learner: learner.rename("cat", "lion"), lambda learner: learner.rollback(2)):
        with Learner.editing(model_path) as learner:
            edit(learner)
        assert read_modification_times() == expected_times


def test_rollback_of_mistaken_merge_restores_model_and_undo_reverses_it(learner):
    expected = serialize_tree(learner.get_model().state_dict())
    learner.rename("cat", "dog")
    learner.rollback(1)
    assert serialize_tree(learner.get_model().state_dict()) == expected
    learner.undo()
    assert learner.classes_ == ["dog"]


def test_diff_reports_accuracy_by_label_and_changed_rows_under_new_names(learner):
    learner.learn(make_blob_table("cat", "dog", label="cat"))
    learner.rename("cat", "pet")
    test_table = make_blob_table("cat", "dog", seed=1, row_count=2)
    comparison = learner.diff(test_table)
    assert [comparison[key] for key in ("old_version", "new_version", "old", "new")] == [1, 3, 1, 0.5]
    assert list(comparison["labels"].items()) == [
        ("dog", {"rows": 2, "old": 1, "new": 0}),
        ("pet", {"rows": 2, "old": 1, "new": 1}),
    ]
    assert comparison["changed"] == [
        {"row": n, "input": "", "label": "dog", "old": "dog", "new": "pet"} for n in (3, 4)
    ]
    unlabeled = learner.diff({"a": test_table["a"], "b": test_table["b"]}, old_version=2)
    assert (unlabeled["old"], unlabeled["changed"]) == (None, [])


def test_learn_failing_check_names_labels_and_leaves_files_unchanged(learner, tmp_path):
    learner.save(tmp_path)
    expected_files, check = read_directory(tmp_path), make_blob_table("cat", "dog", seed=1)
    message = r'fell from 100\.0% to 50\.0%.*These labels fell: "dog" \(100\.0% to 0\.0%\)\.$'
    with pytest.raises(CheckFailedError, match=message), Learner.editing(tmp_path) as learner:
        learner.learn(make_blob_table("cat", "dog", label="cat"), check=check)
    assert (read_directory(tmp_path), list_numbers(learner)) == (expected_files, [0, 1])
    assert learner.learn(make_blob_table("cat", "dog", label="cat"), check=check, max_drop=0.5).check["new"] == 0.5


def test_learn_amending_checks_total_drop_of_version(learner):
    options = {"check": make_blob_table("cat", "dog", "emu", seed=1), "max_drop": 0.4}
    learner.learn(make_blob_table("emu"))
    learner.learn(make_blob_table("cat", "dog", label="cat"), **options)
    with pytest.raises(CheckFailedError, match=r"from 100\.0% to 33\.3%"):
        learner.learn(make_blob_table("emu", label="cat"), amend=True, **options)


def test_learn_check_without_labels_raises_before_training(learner):
    with pytest.raises(DataError, match='no column "label"'):
        learner.learn(make_blob_table("emu"), check={"a": [1], "b": [2]})


def test_learn_regression_check_compares_r2():
    learner, table = Learner(features=FEATURE_COUNT), make_table(label_rows(range(60)))
    inputs, target = {"a": table["a"], "b": table["b"]}, table["a"]
    assert learner.learn(inputs, target=target, check=inputs, check_labels=target).check["new"] > 0.5
    with pytest.raises(CheckFailedError, match="R² on the data fell"):
        learner.learn(inputs, target=[-value for value in target], check=inputs, check_labels=target)


def test_learn_dry_run_reports_and_changes_nothing(learner):
    expected = serialize_tree(learner.get_model().state_dict())
    result = learner.learn(make_blob_table("cat", "emu"), dry_run=True)
    assert (result.rows, result.skipped, result.new_labels) == (25, 25, ["emu"])
    assert (serialize_tree(learner.get_model().state_dict()), list_numbers(learner)) == (expected, [0, 1])
