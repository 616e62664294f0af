"""Erasure of rows and labels, from every version and every file."""

import shutil

import numpy as np
import pytest
import torch

from lifelong import ConfigError, DataError, Learner
from lifelong.core.forgotten import decrypt_classes
from lifelong.encoders.text import TextEmbedder
from lifelong.storage.archive import serialize_tree
from tests.core.support import FEATURE_COUNT, assert_has_rows, get_sums, label_rows, make_table, train_learner
from tests.storage.saved_models import SAVED_DIRECTORY, make_increment
from tests.support import make_sentences, read_directory, write_csv


def read_all_bytes(learner, model_path):
    learner.save(model_path)
    return b"".join(read_directory(model_path).values())


def test_forget_data_removes_fingerprints_and_names_from_every_file(tmp_path):
    learner, rows = train_learner(label_rows(range(30))), {40: "rare-label", 41: "x", 42: "rare-label"}
    learner.learn(write_csv(tmp_path / "alice.csv", zip(*make_table(rows).values(), strict=True)))
    entries = learner.get_model().row_index.read_entries()
    traces = [
        b"alice",
        b"rare-label",
        b"new-name",
        *(key.tobytes() for key in entries["key"][entries["dataset_id"] == 1]),
    ]
    learner.rename("rare-label", "new-name")
    learner.learn(make_table(label_rows(range(50, 60))))
    assert all(trace in read_all_bytes(learner, tmp_path / "model") for trace in traces)
    assert learner.forget_data(tmp_path / "alice.csv") == 3
    content = read_all_bytes(learner, tmp_path / "model")
    assert not [trace for trace in traces if trace in content]


def test_forget_renamed_label_removes_both_names_and_its_sum_from_every_file(tmp_path):
    learner = train_learner(label_rows(range(30), ["old-name", "y"]), label_rows(range(30, 40), ["old-name", "z"]))
    learner.rename("old-name", "new-name")
    traces = [b"old-name", b"new-name", learner.get_model().method.head.moments.sums[0].numpy().tobytes()]
    assert all(trace in read_all_bytes(learner, tmp_path) for trace in traces)
    with pytest.raises(ConfigError, match='no label "old-name"'):
        learner.forget("old-name")
    learner.forget("new-name")
    content = read_all_bytes(learner, tmp_path)
    assert not [trace for trace in traces if trace in content]
    assert not decrypt_classes(learner.get_model().row_index.forgotten_classes, np.arange(100))
    learner.rollback(1)
    assert learner.classes_ == ["y"]


def test_forget_data_after_forgotten_label_subtracts_any_subset_exactly():
    learner = train_learner(label_rows(range(30)), label_rows(range(30, 45)))
    learner.forget("x")
    learner.forget_data(make_table(label_rows([0, 1, 33, 35])))
    remaining = label_rows(set(range(45)) - {0, 1, 33, 35})
    forgotten = [row_id for row_id, label in remaining.items() if label == "x"]
    assert_has_rows(learner, {row_id: label for row_id, label in remaining.items() if label != "x"}, [forgotten])


def test_learn_after_forget_restores_label_exactly():
    learner = train_learner(label_rows(range(30)))
    expected = get_sums(learner)
    learner.forget("y")
    result = learner.learn(make_table(label_rows(range(30))))
    assert (result.new_labels, result.rows, get_sums(learner)) == (["y"], 10, expected)


def test_forget_single_row_label_erases_all_its_state():
    learner = train_learner({0: "x"}, label_rows(range(1, 20), "yz"))
    learner.forget("x")
    assert_has_rows(learner, label_rows(range(1, 20), "yz"))
    learner.undo()
    assert not any(get_sums(learner)[1]) and not learner.get_model().row_index.forgotten_classes


def test_forget_data_of_last_file_restores_scales_and_undo_target():
    learner = train_learner(label_rows(range(5)))
    expected = serialize_tree(learner.get_model().encoder.state_dict())
    learner.learn(make_table(label_rows(range(5, 60))))
    learner.forget_data(make_table(label_rows(range(5, 60))))
    assert serialize_tree(learner.get_model().encoder.state_dict()) == expected
    assert learner.get_history()[-1]["undo_version"] == 0
    learner.forget_data(make_table(label_rows(range(5))))
    assert learner.learn({"other": [1, 2], "label": ["p", "q"]}).rows == 2


def test_forget_data_of_undone_rows_erases_them_from_kept_version(log_messages):
    learner = train_learner(label_rows(range(9)), label_rows(range(9, 15)))
    learner.undo()
    assert learner.forget_data(make_table(label_rows([9, 99]))) == 0
    assert "does not have 1 row of the data, such as row 2" in log_messages.text
    learner.rollback(2)
    assert_has_rows(learner, label_rows(set(range(15)) - {9}))


def test_forget_data_of_coincident_table_row_keeps_other_observations():
    learner, table = Learner(features=FEATURE_COUNT), {"a": ["p", "p", "p", "q"], "label": ["x", "x", "y", "y"]}
    learner.learn(table)
    learner.learn({"a": ["p", "q"], "label": ["x", "x"]})
    assert learner.forget_data({"a": ["p"], "label": ["x"]}) == 1
    assert learner.info()["counts"] == {"x": 3, "y": 2}
    learner.undo()
    assert learner.info()["counts"] == {"x": 2, "y": 2}


def test_forget_data_with_features_of_other_hardware_leaves_only_rounding_errors(text_backbone, monkeypatch):
    learner, reference = (Learner(backbone=text_backbone, features=256) for _ in range(2))
    texts, labels = make_sentences("weather", "food", "sport", row_count=60)
    erased_texts = set(texts[::2])
    learner.learn(texts, labels)
    reference.learn(
        [{"text": t, "label": label} for t, label in zip(texts, labels, strict=True) if t not in erased_texts]
    )
    embed, generator = TextEmbedder.embed_token_ids, torch.Generator().manual_seed(0)

    def embed_with_error(self, *arguments, **keywords):
        x = embed(self, *arguments, **keywords)
        return x * (1 + 1e-5 * torch.randn(x.shape, generator=generator))

    monkeypatch.setattr(TextEmbedder, "embed_token_ids", embed_with_error)
    learner.forget_data(sorted(erased_texts))
    moments, expected = (each.get_model().method.head.moments for each in (learner, reference))
    assert learner.info()["counts"] == reference.info()["counts"]
    assert 0 < (moments.sums - expected.sums).abs().max() <= 2
    assert learner.predict(texts) == reference.predict(texts)


def test_forget_data_with_trained_method_raises():
    learner = Learner("finetune", epochs=1)
    learner.learn(make_table(label_rows(range(4))))
    with pytest.raises(ConfigError, match="finetune method cannot remove learned rows"):
        learner.forget_data(make_table(label_rows(range(4))))


@pytest.fixture
def format1_learner(tmp_path):
    return Learner.load(shutil.copytree(SAVED_DIRECTORY / "format1" / "table-analytic" / "model", tmp_path / "model"))


def make_format1_table(*indices):
    increments = [make_increment("table", index) for index in indices]
    tables = [increment["data"] | {"label": increment["labels"]} for increment in increments]
    return {name: [cell for table in tables for cell in table[name]] for name in tables[0]}


def test_forget_data_of_whole_format1_file_erases_it_from_both_versions(format1_learner):
    format1_learner.rename("a", "renamed")
    assert format1_learner.forget_data(make_format1_table(0)) == 24
    assert format1_learner.classes_ == ["c", "d"]
    format1_learner.undo()
    assert format1_learner.classes_ == []


def test_learn_cumulative_export_on_format1_model_indexes_its_rows(format1_learner):
    first_rows = {name: column[:3] for name, column in make_format1_table(0).items()}
    with pytest.raises(DataError, match="once their whole file"):
        format1_learner.forget_data(first_rows)
    result = format1_learner.learn(make_format1_table(0, 1, 2))
    assert (result.skipped, result.rows) == (48, 24)
    assert format1_learner.forget_data(first_rows) == 3
    assert [info["rows"] for info in format1_learner.get_history()] == [
        69,
        69,
    ]  # those without fingerprints are deleted
