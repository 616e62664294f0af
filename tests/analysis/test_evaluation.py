"""Metrics accumulated over chunks, against scikit-learn."""

import numpy as np
import pytest
from sklearn.metrics import f1_score, r2_score

from lifelong.analysis.evaluation import ClassificationEvaluator, RegressionEvaluator

CHUNKS = (slice(0), slice(7), slice(7, None))


def test_classification_evaluator_over_chunks_matches_scikit_learn():
    targets, predictions = np.random.default_rng(0).integers(0, 3, (2, 60)).tolist()
    evaluator, confidence = ClassificationEvaluator(), np.tile([0.9, 0.1], 30)
    for chunk in CHUNKS:
        evaluator.add_predictions(targets[chunk], predictions[chunk], confidence[chunk])
    metrics, is_correct = evaluator.compute_metrics(), np.equal(targets, predictions)
    f1_scores = [label_metrics["f1"] for label_metrics in metrics["labels"].values()]
    assert f1_scores == pytest.approx(f1_score(targets, predictions, average=None))
    expected_error = (abs(0.9 - is_correct[::2].mean()) + abs(0.1 - is_correct[1::2].mean())) / 2
    assert metrics["calibration_error"] == pytest.approx(expected_error)


def test_regression_evaluator_with_large_mean_matches_scikit_learn():
    targets, predictions = (1e9 + np.random.default_rng(0).normal(size=(2, 60))).tolist()
    evaluator = RegressionEvaluator()
    for chunk in CHUNKS:
        evaluator.add_predictions(targets[chunk], predictions[chunk])
    assert evaluator.compute_metrics()["r2"] == pytest.approx(r2_score(targets, predictions))
