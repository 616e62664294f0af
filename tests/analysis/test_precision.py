import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from lifelong import ConfigError, Learner
from lifelong.analysis.precision import compute_precision_curve, sample_curve, select_threshold
from tests.support import write_csv

ANSWERS = st.lists(st.tuples(st.integers(1, 20), st.booleans()), min_size=1, max_size=150).map(
    lambda pairs: (np.array([level / 20 for level, _ in pairs], np.float32), np.array([flag for _, flag in pairs]))
)


@given(ANSWERS)
def test_compute_precision_curve_matches_filtering_at_each_threshold(answers):
    confidence, is_correct = answers
    curve = compute_precision_curve(confidence, is_correct)
    assert curve.thresholds.tolist() == sorted(set(confidence.tolist()), reverse=True)
    for threshold, coverage, precision, answer_count in zip(*curve, strict=True):
        accepted = is_correct[confidence >= threshold]
        expected = len(accepted) / len(confidence), accepted.mean(), len(accepted)
        assert (coverage, precision, answer_count) == pytest.approx(expected)
    assert sample_curve(curve)[-1]["coverage"] == 1


@given(ANSWERS, st.sampled_from([0.3, 0.5, 0.8]))
def test_select_threshold_accepts_largest_set_that_tolerates_one_more_error(answers, precision):
    confidence, is_correct = answers
    candidates = (is_correct[confidence >= threshold] for threshold in np.unique(confidence))
    expected = next((accepted for accepted in candidates if accepted.sum() / (len(accepted) + 1) >= precision), None)
    threshold = select_threshold(compute_precision_curve(confidence, is_correct), precision)
    if expected is None:
        assert threshold is None
    else:
        assert (confidence.astype(float) >= threshold["min_confidence"]).sum() == len(expected)
        interval = binomtest(int(expected.sum()), len(expected)).proportion_ci(method="wilson")
        assert threshold["precision_interval"] == pytest.approx(list(interval), abs=1e-4)


def test_evaluate_precision_prints_threshold_that_predict_applies(cli, tmp_path):
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=600)
    rows = [(*(label + rng.normal(size=2) * 0.7), "ab"[label]) for label in labels]
    cli("learn", "model", write_csv(tmp_path / "train.csv", rows[:300]), "--set", "features=64")
    summary = cli("evaluate", "model", write_csv(tmp_path / "test.csv", rows[300:]), "--precision", 0.93).stdout
    threshold = summary.split("--min-confidence ")[1].split(",")[0]
    predictions = cli("predict", "model", "test.csv", "--min-confidence", threshold, "--keep", "label").rows
    is_correct = [row["label"] == row["input_label"] for row in predictions if row["label"]]
    assert 0.93 <= np.mean(is_correct) < 0.95
    assert f"answers {len(is_correct) / 300:.1%} of these rows" in summary
    assert "No confidence threshold" in cli("evaluate", "model", "test.csv", "--precision", 0.999).stdout
    assert "such as 0.98, got 98" in cli("evaluate", "model", "test.csv", "--precision", 98, exit_code=2).stderr


def test_precision_and_min_confidence_for_regression_raise():
    learner = Learner(features=32)
    learner.learn([[0.0], [1.0]], target=[0.0, 1.0])
    with pytest.raises(ConfigError, match="`precision` applies only to labels"):
        learner.evaluate([[0.0]], [0.0], precision=0.9)
    with pytest.raises(ConfigError, match="`min_confidence` applies only to labels"):
        learner.predict([[0.0]], min_confidence=0.9)
