"""The default method: accuracy, calibration, and the exactness of its edits."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import make_circles
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from lifelong import ConfigError, Learner, ModelFormatError
from lifelong.data.files import open_path
from lifelong.data.rows import Rows
from lifelong.encoders.vectors import encode_vectors
from lifelong.linear import calibration


def get_head(learner):
    return learner.get_model().method.head


def test_learn_in_any_order_equals_joint_training(digits):
    joint = Learner(features=512)
    joint.learn(digits.x, digits.y)
    incremental = Learner(features_from=joint)
    for labels in ([9], [4, 2, 7], [0, 1, 3, 5, 6, 8]):
        incremental.learn(*digits.get_train(*labels))
    assert all(map(torch.equal, get_head(incremental).moments.gram_blocks, get_head(joint).moments.gram_blocks))
    assert incremental.predict(digits.test_x) == joint.predict(digits.test_x)
    assert digits.compute_accuracy(incremental, *range(10)) > 0.96


@pytest.mark.parametrize("first_increment", ["one row", "two rows", "one label"])
def test_learn_after_tiny_first_increment_matches_joint_accuracy(digits, first_increment):
    first_indices = {"one row": [0], "two rows": [0, 1], "one label": np.flatnonzero(digits.y == 1)}[first_increment]
    remaining_indices = np.setdiff1d(np.arange(len(digits.y)), first_indices)
    incremental, joint = Learner(features=1024), Learner(features=1024)
    incremental.learn(digits.x[first_indices], digits.y[first_indices])
    assert set(incremental.predict(digits.test_x)) <= set(digits.y[first_indices])
    incremental.learn(digits.x[remaining_indices], digits.y[remaining_indices])
    joint.learn(digits.x, digits.y)
    assert digits.compute_accuracy(incremental, *range(10)) > digits.compute_accuracy(joint, *range(10)) - 0.02


def test_learn_with_nonlinear_boundary_and_extreme_scales_is_accurate():
    x, y = make_circles(1200, noise=0.08, factor=0.5, random_state=0)
    x = np.column_stack([x * [1e-4, 1e5] + [0, 1e9], np.full(len(x), 3), np.random.default_rng(0).random((len(x), 4))])
    learner = Learner(features=1024)
    for label in (0, 1):
        learner.learn(x[:800][y[:800] == label], y[:800][y[:800] == label])
    assert learner.evaluate(x[800:], y[800:])["accuracy"] > 0.97


def test_learn_uses_categories_and_missing_values_as_features():
    rng = np.random.default_rng(0)
    colors, sizes = rng.choice(["red", "green", "blue", "grey"], 600), rng.random(600)
    sizes[rng.random(600) < 0.3] = np.nan
    labels = (np.isin(colors, ["red", "grey"]) ^ np.isnan(sizes)).tolist()
    learner = Learner(features=512)
    learner.learn({"color": colors[:400], "size": sizes[:400]}, labels[:400])
    assert learner.predict({"Size": sizes[400:], "color": np.char.upper(colors[400:])}) == labels[400:]


def test_class_gains_raise_accuracy_of_three_row_classes(digits, monkeypatch):
    rare_indices = [np.flatnonzero(digits.y == label)[:3] for label in (3, 8)]
    row_indices = np.concatenate([*rare_indices, np.flatnonzero(~np.isin(digits.y, (3, 8)))])
    learner = Learner(features=1024)
    learner.learn(digits.x[row_indices], digits.y[row_indices])
    accuracy_with_gains = digits.compute_accuracy(learner, 3, 8)
    assert digits.compute_accuracy(learner, 0, 1, 2, 4, 5, 6, 7, 9) > 0.95
    monkeypatch.setattr(calibration, "compute_class_gains", lambda counts, *_: torch.ones_like(counts))
    get_head(learner).solution = None
    assert accuracy_with_gains > digits.compute_accuracy(learner, 3, 8) + 0.3


@pytest.mark.parametrize("known_labels", [(0,), (0, 1), (0, 1, 2, 3, 4)])
def test_unknown_flag_separates_out_of_distribution_rows(digits, known_labels):
    learner = Learner(features=1024)
    learner.learn(*digits.get_train(*known_labels))
    assert learner.evaluate(*digits.get_test(*known_labels))["unknown"] < 0.15
    assert learner.evaluate(*digits.get_test(5, 6, 7, 8, 9))["unknown"] > 0.6


def make_embeddings(row_count, seed):
    """Return noisy vectors of six overlapping classes."""
    centers, rng = np.random.default_rng(0).standard_normal((6, 32)), np.random.default_rng(seed)
    labels = rng.integers(6, size=row_count)
    return centers[labels] + 2.2 * rng.standard_normal((row_count, 32)) * rng.uniform(0.7, 1.3, (row_count, 1)), labels


def to_frame(vectors, labels):
    return pd.DataFrame({"embedding": list(vectors), "label": labels})


@pytest.mark.parametrize(
    "history", ["one file", "near-duplicates", "by label", "small files", "merged", "erased", "weighted"]
)
def test_confidence_and_unknown_rate_after_any_history_are_calibrated(history):
    (x, y), learner = make_embeddings(1800, seed=1), Learner(features=512)
    if history == "near-duplicates":
        x, y = np.vstack([x[:900], x[:900] + 0.1 * make_embeddings(900, seed=2)[0]]), np.tile(y[:900], 2)
    rows = to_frame(x, y)
    groups = {"by label": y, "small files": np.arange(1800) // 150, "merged": y % 2}.get(history, 0 * y)
    for _, increment in rows.groupby(groups):
        if history == "merged" and learner.classes_:
            other = Learner(features_from=learner)
            other.learn(increment)
            learner.merge(other)
        elif history == "weighted":
            learner.learn(increment.assign(w=1 + np.arange(1800) % 3), weight="w")
        else:
            learner.learn(increment)
    if history == "erased":
        mislabeled = to_frame(make_embeddings(600, seed=3)[0], np.arange(600) % 6)
        learner.learn(mislabeled)
        learner.forget_data(mislabeled)
        assert len(get_head(learner).records.columns["keys"]) <= 1800
    metrics = learner.evaluate(to_frame(*make_embeddings(4000, seed=4)))
    assert 0.6 < metrics["accuracy"] < 0.9
    assert metrics["calibration_error"] < 0.04
    assert 0.03 < metrics["unknown"] < 0.08


def test_held_out_predictor_is_as_accurate_as_prediction_of_new_rows():
    (x, y), learner = make_embeddings(600, seed=1), Learner(features=512)
    learner.learn(to_frame(x, y))
    class_indices = torch.tensor([learner.classes_.index(label) for label in y])
    predict_held_out = learner.get_model().method.create_held_out_predictor()
    scores = predict_held_out(encode_vectors(torch.from_numpy(x)), class_indices, torch.ones(600).double())
    expected = learner.evaluate(to_frame(*make_embeddings(2000, seed=4)))["accuracy"]
    assert float((scores.argmax(1) == class_indices).float().mean()) == pytest.approx(expected, abs=0.04)
    assert learner.evaluate(to_frame(x, y))["accuracy"] > expected + 0.04


def test_learn_with_rare_label_ranks_rows_like_logistic_regression():
    rng = np.random.default_rng(4)
    x = rng.standard_normal((9000, 12))
    y = (1.3 * x[:, :3].sum(1) + rng.logistic(size=9000) > 5.8).astype(int)
    learner = Learner(features=1024)
    learner.learn(x[:3000], y[:3000])
    probabilities = learner.predict_proba(x[3000:])[:, learner.classes_.index(1)]
    expected = LogisticRegression().fit(x[:3000], y[:3000]).predict_proba(x[3000:])[:, 1]
    assert roc_auc_score(y[3000:], probabilities) > roc_auc_score(y[3000:], expected) - 0.02
    assert probabilities.mean() == pytest.approx(y[:3000].mean(), rel=0.25)


def test_learn_pairwise_target_with_useless_columns_is_about_as_accurate_as_without():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((3000, 30))
    y = np.sin(2 * x[:, 0]) + np.sign(x[:, 1]) + 2 * x[:, 2] * x[:, 3] + x[:, 4] > rng.logistic(size=3000) / 2
    accuracies = []
    for column_count in (5, 30):
        learner = Learner(features=1024)
        learner.learn(x[::2, :column_count], y[::2])
        accuracies.append(learner.evaluate(x[1::2, :column_count], y[1::2])["accuracy"])
    assert accuracies[1] > accuracies[0] - 0.02


def test_add_columns_keeps_old_features_and_learns_new_columns():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.standard_normal((1500, 3)), columns=["x", "y", "added"])
    rows["color"] = rng.choice(["red", "blue"], 1500)
    rows["label"] = rows.x + 2 * rows.added + 2 * (rows.color == "red") > 1
    learner, old_rows = Learner(features=300), rows[:500].drop(columns=["added", "color"])
    learner.learn(old_rows)
    model = learner.get_model()
    encoder, head = model.encoder, model.method.head
    numbers = old_rows[["x", "y"]].to_numpy()
    old_features = head.random_features.transform(encoder.encode(Rows(numbers=numbers, is_blank=np.zeros(500, bool))))
    inputs = encoder.schema.inputs | {"added": "number", "color": "word"}
    formats = encoder.schema.column_formats | {"added": encoder.schema.column_formats["x"]}
    encoder.add_columns(replace(encoder.schema, inputs=inputs, column_formats=formats))
    model.method.extend_layout(encoder.layout)
    learner.learn(rows[500:1000])
    assert learner.evaluate(rows[1000:])["accuracy"] > 0.92
    blank_rows = Rows(numbers=np.pad(numbers, [(0, 0), (0, 2)], constant_values=np.nan), is_blank=np.zeros(500, bool))
    features = head.random_features.transform(encoder.encode(blank_rows))
    assert torch.equal(features, torch.nn.functional.pad(old_features, (0, 256)))


def test_learn_with_unit_vectors_as_columns_equals_vector_column():
    x, y = make_embeddings(300, seed=1)
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    from_array, from_column = Learner(features=256), Learner(features=256)
    from_array.learn(x[:200], y[:200])
    vectors = x[:, from_array.get_model().encoder.table.column_order]
    from_column.learn(to_frame(vectors[:200], y[:200]))
    assert from_array.get_model().encoder.layout == from_column.get_model().encoder.layout
    expected = from_column.predict_proba({"embedding": list(vectors[200:])})
    np.testing.assert_allclose(from_array.predict_proba(x[200:]), expected, atol=0.01)


@pytest.mark.parametrize("first_row_count", [500, 2])
def test_regression_in_two_increments_fits_nonlinear_target(first_row_count):
    x = np.random.default_rng(0).uniform(-2, 2, (1500, 2))
    x[1] = x[0] + 1e-3
    y = 5000 + 300 * np.sin(2 * x[:, 0]) * x[:, 1]
    learner = Learner(features=512)
    learner.learn(x[:first_row_count], target=y[:first_row_count])
    learner.learn(x[first_row_count:1000], y[first_row_count:1000])
    assert learner.evaluate(x[1000:], y[1000:])["r2"] > 0.98


def test_load_with_frozen_module_verifies_its_weights(digits, tmp_path):
    torch.manual_seed(0)
    module = torch.nn.Linear(64, 40)
    learner = Learner(backbone=module, features=512)
    learner.learn(digits.x, digits.y)
    learner.save(tmp_path / "model")
    assert digits.compute_accuracy(Learner.load(tmp_path / "model", backbone=module), *range(10)) > 0.93
    with pytest.raises(ConfigError, match="backbone=module"):
        Learner.load(tmp_path / "model")
    with pytest.raises(ModelFormatError, match="differ"):
        Learner.load(tmp_path / "model", backbone=torch.nn.Linear(64, 40))


def test_default_backbone_on_clinc150_is_accurate_and_batch_invariant(shared_data_directory):
    def read_split(split):
        chunk = next(open_path(shared_data_directory / "clinc150" / f"{split}.parquet").iter_chunks())
        return list(zip(chunk["text"], chunk["label"], strict=True))

    train_rows, test_rows = read_split("train"), read_split("test")
    labels = sorted({label for _, label in train_rows} & {label for _, label in test_rows})[:10]
    learner = Learner()
    for increment_labels in (labels[:5], labels[5:]):
        learner.learn([{"text": text, "label": label} for text, label in train_rows if label in increment_labels])
    texts, expected_labels = zip(*((text, label) for text, label in test_rows if label in labels), strict=True)
    assert learner.evaluate(texts, expected_labels)["accuracy"] > 0.95
    unbatched = np.vstack([learner.predict_proba([text]) for text in texts[::5]])
    np.testing.assert_allclose(unbatched, learner.predict_proba(texts)[::5], atol=0.01)


TICKETS = {
    "card": ["I lost my card", "My card was stolen", "Please block my card", "I cannot find my card"],
    "refund": ["I want a refund", "Can I get my money back?", "Please refund this order", "Where is my refund?"],
    "address": ["Change my address", "I have moved house", "Update my postal address", "My address is wrong"],
}
GREETING = "Dear team, I hope that this message finds you well and that the week has been kind to you. "


def learn_texts(texts_by_label):
    learner = Learner(features=2048)
    learner.learn([{"text": text, "label": label} for label, texts in texts_by_label.items() for text in texts])
    return learner


def test_predict_with_boilerplate_around_request_reads_request():
    learner, requests = learn_texts(TICKETS), ["Someone took my card.", "Give me a refund.", "I have a new address."]
    assert learner.predict([GREETING * 14 + request for request in requests]) == list(TICKETS)
    signed = [f"Hello there!\n{request}\nKind regards,\nJo Smith, Head of Sales" for request in requests]
    assert learner.predict(signed) == list(TICKETS)


def test_learn_with_request_beyond_token_limit_reads_request():
    learner = learn_texts({label: [GREETING * 14 + text for text in TICKETS[label]] for label in ("card", "refund")})
    assert learner.predict([GREETING * 14 + text for text in ("My card is lost", "Refund me")]) == ["card", "refund"]


def test_learn_with_emoji_distinguishes_them_and_with_later_thai_warns(log_messages):
    learner = learn_texts({"good": ["👍", "😀", "🎉 👍🏽"], "bad": ["👎", "😡", "💔 👎"]})
    assert learner.predict(["😀 🎉", "😡 💔"]) == ["good", "bad"]
    assert not any("badly" in message for message in log_messages.messages)
    learner.learn(["ฉันทำบัตรหาย", "บัตรของฉันถูกขโมย"], ["card", "card"])
    assert any("100% of these texts badly" in message for message in log_messages.messages)
