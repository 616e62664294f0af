"""The life of a multi-label model."""

import json
from collections import Counter
from copy import deepcopy

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sklearn.metrics import f1_score

from lifelong import CheckFailedError, ConfigError, Learner
from lifelong.data.rows import Rows
from lifelong.export import export_model
from tests.core.support import make_input
from tests.support import COLORS, TOPICS, write_csv

LABELS_BY_ROW = st.dictionaries(st.integers(0, 11), st.frozensets(st.sampled_from("wxyz")), min_size=1, max_size=6)
FIRST_ROWS = {100: {"x", "base"}, 101: {"base"}, 102: set()}


def make_table(labels_by_row):
    a, b = zip(*map(make_input, labels_by_row), strict=True)
    return {"a": a, "b": b, "id": list(labels_by_row), "labels": list(labels_by_row.values())}


def train_learner(*datasets, **options):
    learner = Learner(**options or {"features": 32})
    for labels_by_row in datasets:
        learner.learn(make_table(labels_by_row), multi_label=True, id_column="id")
    return learner


def make_threshold_rows(row_count, seed=0):
    """Return inputs (rows, 3), and for each the names of its columns that exceed 0.5."""
    x = np.random.default_rng(seed).normal(size=(row_count, 3))
    return x, [[name for name, value in zip("abc", row, strict=True) if value > 0.5] for row in x]


def assert_has_rows(learner, labels_by_row):
    """Assert that the counts and sums are exactly those of these rows."""
    model, info = learner.get_model(), learner.info()
    numbers, head = np.array(list(map(make_input, labels_by_row))), model.method.head
    x = model.encoder.encode(Rows(numbers=numbers, is_blank=np.zeros(len(numbers), bool)))
    features = head.random_features.transform(x).double()
    assert info["rows"] == head.moments.counts.sum() == len(labels_by_row)
    assert info["counts"] == Counter(label for labels in labels_by_row.values() for label in labels)
    assert torch.equal(head.moments.sums[0].double(), features.sum(0))
    for entry, sums in zip(model.registry.classes, head.label_sums, strict=True):
        assert torch.equal(sums, features[[entry["label"] in labels for labels in labels_by_row.values()]].sum(0))


@pytest.mark.usefixtures("untuned_penalties")
@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.sampled_from(["learn", "learn", "erase", "forget", "rename"]), LABELS_BY_ROW), max_size=6))
def test_any_edit_sequence_keeps_exact_sums(edits):
    learner, expected = train_learner(FIRST_ROWS), dict(FIRST_ROWS)
    names = {name: name for name in "wxyz"}
    for step, (action, rows) in enumerate(edits):
        rows = {row_id: {names[name] for name in labels} for row_id, labels in rows.items()}
        label = min(set().union(*rows.values()) & set(learner.classes_), default=None)
        if action == "learn":
            learner.learn(make_table(rows))
            expected |= rows
        elif action == "erase" and rows.keys() & expected.keys():
            learner.forget_data(make_table(rows))
            expected = {row_id: labels for row_id, labels in expected.items() if row_id not in rows}
        elif action == "forget" and label:
            learner.forget(label)
            expected = {row_id: labels - {label} for row_id, labels in expected.items()}
        elif action == "rename" and label:
            learner.rename(label, new_label := f"{label[0]}{step}")
            names[label[0]] = new_label
            expected = {row: {new_label if old == label else old for old in olds} for row, olds in expected.items()}
        assert_has_rows(deepcopy(learner), expected)


def test_probabilities_do_not_depend_on_file_order_or_merging():
    x, labels = make_threshold_rows(200)
    reference = Learner(features=64)
    reference.learn(x, labels, multi_label=True)
    parts = [[index for index, row in enumerate(labels) if ("c" in row) == has_c] for has_c in (True, False)]
    sequential, *shards = (Learner(features_from=reference) for _ in range(3))
    for shard, indices in zip(shards, parts, strict=True):
        for learner in (sequential, shard):
            learner.learn(x[indices], [labels[index] for index in indices])
    shards[1].merge(shards[0])
    for learner in (sequential, shards[1]):
        columns = list(map(learner.classes_.index, reference.classes_))
        np.testing.assert_allclose(learner.predict_proba(x)[:, columns], reference.predict_proba(x), atol=1e-4)
        assert list(map(set, learner.predict(x))) == list(map(set, reference.predict(x)))
    assert not shards[1].learn(x, labels).is_changed


def test_learn_new_label_reports_earlier_rows_as_negative(log_messages):
    train_learner({0: {"x"}, 1: {"x"}, 2: set()}, {0: {"x", "y"}, 3: {"y"}})
    assert '"y" counts as absent from the 2 earlier rows' in log_messages.text


def test_rename_into_existing_label_requires_disjoint_rows():
    learner = train_learner({0: {"x", "y"}, 1: {"x"}, 2: {"y", "z"}})
    with pytest.raises(ConfigError, match=r'"x" and "y" cannot.* 1 row with both labels'):
        learner.rename("x", "y")
    assert learner.learn(make_table({0: {"x"}})).corrected == 1
    learner.rename("x", "y")
    assert_has_rows(learner, {0: {"y"}, 1: {"y"}, 2: {"y", "z"}})
    assert not learner.learn(make_table({1: {"x", "y"}})).is_changed
    with pytest.raises(ConfigError, match="cannot split"):
        learner.split("y", make_table({0: {"y1"}, 1: {"y2"}}))


def test_rollback_after_erasure_restores_neither_rows_nor_labels():
    learner = train_learner({0: {"x", "y"}, 1: {"x"}, 2: {"y", "z"}}, {3: {"z"}}, features=32, keep_versions=9)
    learner.forget_data({name: cells for name, cells in make_table({0: set()}).items() if name != "labels"})
    learner.forget("z")
    learner.rollback(1)
    assert_has_rows(learner, {1: {"x"}, 2: {"y"}})


def test_evaluate_matches_sklearn_and_check_rejects_wrong_labels():
    (x, labels), (test_x, test_labels) = make_threshold_rows(200), make_threshold_rows(300, seed=1)
    learner = Learner(features=64)
    learner.learn(x, labels, multi_label=True)
    metrics = learner.evaluate(test_x, test_labels, precision=0.98)
    predicted = [[name in row for name in "abc"] for row in learner.predict(test_x)]
    assert metrics["micro_f1"] == pytest.approx(f1_score(test_x > 0.5, predicted, average="micro"))
    assert metrics["macro_f1"] == pytest.approx(f1_score(test_x > 0.5, predicted, average="macro"))
    assert metrics["micro_f1"] > 0.9 and metrics["unknown"] < 0.12
    strict = learner.predict(test_x, min_confidence=metrics["threshold"]["min_confidence"])
    is_correct = [label in true for row, true in zip(strict, test_labels, strict=True) for label in row]
    assert np.mean(is_correct) == pytest.approx(metrics["threshold"]["precision"])
    assert np.mean(list(map(bool, strict))) == pytest.approx(metrics["threshold"]["coverage"])
    with pytest.raises(CheckFailedError, match="Micro-F1 on the data fell"):
        learner.learn(x, labels[::-1], check=test_x, check_labels=test_labels)


def test_weighted_rows_and_added_column_keep_labels_accurate():
    x, labels = make_threshold_rows(300)
    table = {"a": x[:, 0], "b": x[:, 1], "weight": 1 + np.arange(300) % 3, "labels": labels}
    learner = Learner(features=64, half_life=1000)
    learner.learn(table, multi_label=True, weight="weight")
    assert learner.learn(table | {"c": x[:, 2]}, add_inputs="c").updated == 300
    assert learner.evaluate(table | {"c": x[:, 2]})["micro_f1"] > 0.9


def test_feed_images_predicts_each_color(image_backbone):
    def draw_image(colors):
        return np.concatenate([np.full((8, 16, 3), COLORS[color], np.uint8) for color in colors])

    pairs = [[first, second] for first in COLORS for second in COLORS]
    learner = Learner(backbone=image_backbone, features=128)
    for _ in range(10):
        learner.feed(list(map(draw_image, pairs)), pairs, multi_label=True)
    assert list(map(set, learner.predict(list(map(draw_image, pairs))))) == list(map(set, pairs))


def test_learn_few_texts_predicts_each_topic(text_backbone):
    learner = Learner(backbone=text_backbone, features=256)
    for topic, words in TOPICS.items():
        learner.learn([words], [[topic, "known"]], multi_label=True)
    assert list(map(set, learner.predict(list(TOPICS.values())))) == [{topic, "known"} for topic in TOPICS]


def test_cli_predictions_are_joined_and_can_be_learned(cli, tmp_path, text_backbone):
    rng = np.random.default_rng(0)
    topics = [rng.choice(list(TOPICS), rng.integers(1, 3), replace=False) for _ in range(150)]
    rows = [(" ".join(w for t in row for w in rng.choice(TOPICS[t].split(), 4)), "|".join(row)) for row in topics]
    write_csv(tmp_path / "rows.csv", rows, ("text", "label"))
    arguments = "learn", "model", "rows.csv", "--backbone", text_backbone, "--set", "features=256"
    assert "pass --multi-label and --label-separator '|'" in cli(*arguments, exit_code=2).stderr
    cli(*arguments, "--multi-label", "--label-separator", "|")
    assert cli("predict", "model", "--text", "rain sun bread soup").rows[0]["labels"] in (
        "weather|food",
        "food|weather",
    )
    cli("predict", "model", "rows.csv", "--keep", "text", "--output", "predicted.csv")
    assert "Nothing to learn" in cli("learn", "model", "predicted.csv").stdout
    assert "Micro-F1 100.0% on 150 rows" in cli("evaluate", "model", "rows.csv").stdout


def test_exports_reproduce_predictions(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    x, labels = make_threshold_rows(100)
    learner = Learner(features=64)
    learner.learn(x, labels, multi_label=True)
    learner.forget("b")
    export_model(learner, tmp_path / "frozen", inference_only=True)
    assert Learner.load(tmp_path / "frozen").predict_table(x) == learner.predict_table(x)
    export_model(learner, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    is_predicted = session.run(None, {"numbers": x})[0] >= metadata["threshold"]
    assert [set(np.array(metadata["labels"])[row]) for row in is_predicted] == list(map(set, learner.predict(x)))
