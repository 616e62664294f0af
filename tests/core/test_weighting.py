"""Row weights, class weights and the half-life."""

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from lifelong import ConfigError, Learner
from tests.core.support import FEATURE_COUNT, get_sums, label_rows, make_table, train_learner


def assert_sums_close(learner, reference, scale=1.0):
    (sums, gram), (expected_sums, expected_gram) = get_sums(learner), get_sums(reference)
    assert sums.keys() == expected_sums.keys()
    for label, (count, total) in expected_sums.items():
        np.testing.assert_allclose([sums[label][0], *sums[label][1]], np.multiply([count, *total], scale), atol=1e-6)
    np.testing.assert_allclose(gram, np.multiply(expected_gram, scale), atol=1e-4)


def test_learn_with_weights_equals_repeated_rows_after_correction_and_erasure(tmp_path):
    learner, table = train_learner(label_rows(range(9))), make_table(label_rows(range(9, 14)))
    assert learner.learn(table | {"w": [2, 4, 1, 0, 2]}, weight="w").rows == 4
    learner.save(tmp_path)
    learner = Learner.load(tmp_path)
    learner.learn(make_table({10: "x"}) | {"w": [2]}, weight="w")
    learner.forget_data(make_table({13: "y", 0: "x"}))
    reference = Learner(features_from=learner)
    for labels_by_row in (label_rows([*range(1, 10), 11]) | {10: "x"}, {9: "x", 10: "x"}):
        reference.learn(make_table(labels_by_row), again=True)
    assert_sums_close(learner, reference)


def test_learn_with_scaled_weights_gives_same_model():
    table, weights = make_table(label_rows(range(30))), np.arange(1, 31)
    learners = [Learner(features=FEATURE_COUNT) for _ in range(2)]
    for learner, scale in zip(learners, (2.0**-20, 2.0**20), strict=True):
        learner.learn(table | {"w": weights * scale}, weight="w")
    assert_sums_close(*learners)


def test_learn_with_weights_and_trained_method_raises():
    with pytest.raises(ConfigError, match="finetune method does not support `weight`"):
        Learner("finetune").learn(make_table({0: "x"}) | {"w": [2]}, weight="w")


def test_half_life_halves_weights_and_allows_erasure_of_forgotten_rows():
    learner = train_learner(label_rows(range(20), "xy"))
    learner.configure(half_life=10)
    learner.learn(make_table(dict.fromkeys(range(20, 30), "z")))
    assert get_sums(learner)[0]["x"][0] == 5
    learner.forget("z")
    learner.learn(make_table(dict.fromkeys(range(30, 40), "x")))
    learner.forget_data(make_table(dict.fromkeys(range(20, 40), "x")))
    reference = Learner(features_from=learner)
    reference.learn(make_table(label_rows(range(20), "xy")))
    assert_sums_close(learner, reference, scale=0.25)


def test_half_life_after_concept_change_matches_model_of_new_rows():
    x = np.random.default_rng(0).normal(size=(5000, 4))
    y = np.where(np.arange(5000) < 3000, x[:, 0] + x[:, 1], x[:, 2] - x[:, 0]) + x[:, 3] ** 3 / 9 > 0
    scores = []
    for start, settings in ((0, {}), (0, {"half_life": 200}), (3000, {})):
        learner = Learner(features=128, **settings)
        learner.learn(x[start:4000], y[start:4000])
        scores.append(roc_auc_score(y[4000:], learner.predict_proba(x[4000:])[:, learner.classes_.index(True)]))
    assert scores[0] + 0.2 < scores[1] > scores[2] - 0.02


def test_class_weight_balanced_raises_balanced_accuracy():
    generator = torch.Generator().manual_seed(0)
    y = (torch.rand(4000, generator=generator) < 0.05).long()
    x = torch.randn(4000, 3, generator=generator) + y[:, None]
    learner = Learner(features=128)
    learner.learn(x[:2000], y[:2000])
    unweighted = learner.evaluate(x[2000:], y[2000:])["balanced_accuracy"]
    learner.configure(class_weight="balanced")
    assert learner.evaluate(x[2000:], y[2000:])["balanced_accuracy"] > max(0.76, unweighted + 0.1)
