"""Classification and regression metrics, accumulated over chunks of rows."""

from collections import Counter
from collections.abc import Sequence
from typing import NotRequired, TypedDict

import numpy as np

from lifelong.analysis.precision import (
    ConfidenceThreshold,
    PrecisionCurve,
    PrecisionPoint,
    compute_precision_curve,
    sample_curve,
)

_CALIBRATION_BIN_COUNT = 15


class LabelMetrics(TypedDict):
    """The metrics of one label, which is the true label of `rows` rows."""

    rows: int
    recall: float
    precision: float
    f1: float


class Confusion(TypedDict):
    """The number of rows with the true label `label` that were misclassified as `guess`."""

    label: str
    guess: str
    rows: int


class CalibrationBin(TypedDict):
    """The mean confidence and the accuracy of the rows in one confidence interval."""

    rows: int
    confidence: float
    accuracy: float


class ClassificationMetrics(TypedDict):
    """The evaluation of a classifier."""

    rows: int
    accuracy: float
    balanced_accuracy: float  # the mean recall over labels
    calibration_error: float  # the expected calibration error (ECE)
    labels: dict[str, LabelMetrics]
    confusions: list[Confusion]  # most frequent first
    calibration: list[CalibrationBin]  # without empty bins
    precision_curve: list[PrecisionPoint]  # by increasing coverage
    threshold: NotRequired[ConfidenceThreshold | None]  # if `precision` was passed; None if no threshold reaches it
    unknown: NotRequired[float]  # the fraction of rows flagged as unknown


class RegressionMetrics(TypedDict):
    """The evaluation of a regression model."""

    rows: int
    loss: float  # the mean squared error
    mean_absolute_error: float
    r2: float | None  # None if the targets are constant
    unknown: NotRequired[float]  # the fraction of rows flagged as unknown


def compute_label_metrics(row_count: int, prediction_count: int, correct_count: int) -> LabelMetrics:
    """Compute the metrics of a label from the numbers of rows that have it, are given it, and both."""
    return {
        "rows": row_count,
        "recall": correct_count / max(1, row_count),
        "precision": correct_count / max(1, prediction_count),
        "f1": 2 * correct_count / max(1, row_count + prediction_count),
    }


def compute_calibration(confidence: np.ndarray, is_correct: np.ndarray) -> tuple[list[CalibrationBin], float]:
    """Return the non-empty confidence bins of the answers, and their expected calibration error."""
    bin_indices = np.minimum((confidence * _CALIBRATION_BIN_COUNT).astype(int), _CALIBRATION_BIN_COUNT - 1)
    sums = np.array([np.bincount(bin_indices, weights) for weights in (None, confidence, is_correct)])
    bins: list[CalibrationBin] = [
        {"rows": int(count), "confidence": confidence_sum / count, "accuracy": correct_count / count}
        for count, confidence_sum, correct_count in sums.T.tolist()
        if count
    ]
    return bins, float(np.abs(sums[1] - sums[2]).sum() / max(1, len(confidence)))


class ClassificationEvaluator:
    """Accumulates classification metrics. Labels are compared by their text."""

    def __init__(self) -> None:
        self.row_count = 0
        self.target_counts: Counter[str] = Counter()
        self.prediction_counts: Counter[str] = Counter()
        self.correct_counts: Counter[str] = Counter()
        self.confusion_counts: Counter[tuple[str, str]] = Counter()
        self.confidence_chunks: list[np.ndarray] = []
        self.is_correct_chunks: list[np.ndarray] = []

    def add_predictions(self, targets: Sequence[object], predictions: Sequence[object], confidence: np.ndarray) -> None:
        """Add true labels, predicted labels, and the `confidence` (rows,) of the predictions."""
        pairs = list(zip(map(str, targets), map(str, predictions), strict=True))
        self.row_count += len(pairs)
        self.target_counts.update(map(str, targets))
        self.prediction_counts.update(map(str, predictions))
        self.correct_counts.update(target for target, prediction in pairs if target == prediction)
        self.confusion_counts.update((target, prediction) for target, prediction in pairs if target != prediction)
        self.confidence_chunks.append(confidence)
        self.is_correct_chunks.append(np.array([target == prediction for target, prediction in pairs], bool))

    def compute_precision_curve(self) -> PrecisionCurve:
        return compute_precision_curve(np.concatenate(self.confidence_chunks), np.concatenate(self.is_correct_chunks))

    def compute_metrics(self) -> ClassificationMetrics:
        """Compute the metrics of all added rows. `row_count` must be positive."""
        labels = {
            label: compute_label_metrics(count, self.prediction_counts[label], self.correct_counts[label])
            for label, count in sorted(self.target_counts.items())
        }
        calibration, calibration_error = compute_calibration(
            np.concatenate(self.confidence_chunks), np.concatenate(self.is_correct_chunks)
        )
        return {
            "rows": self.row_count,
            "accuracy": self.correct_counts.total() / self.row_count,
            "balanced_accuracy": float(np.mean([metrics["recall"] for metrics in labels.values()])),
            "calibration_error": calibration_error,
            "labels": labels,
            "confusions": [
                {"label": target, "guess": prediction, "rows": count}
                for (target, prediction), count in self.confusion_counts.most_common()
            ],
            "calibration": calibration,
            "precision_curve": sample_curve(self.compute_precision_curve()),
        }


class RegressionEvaluator:
    """Accumulates regression metrics."""

    def __init__(self) -> None:
        self.row_count = 0
        self.shift: float | None = None  # the first target; subtracting it avoids cancellation in the variance
        self.sums = np.zeros(4)  # of squared errors, absolute errors, shifted targets and their squares

    def add_predictions(self, targets: Sequence[float], predictions: Sequence[float]) -> None:
        """Add true and predicted values."""
        if self.shift is None and targets:
            self.shift = targets[0]
        errors, shifted = np.subtract(targets, predictions), np.subtract(targets, self.shift or 0)
        self.row_count += len(targets)
        self.sums += errors @ errors, np.abs(errors).sum(), shifted.sum(), shifted @ shifted

    def compute_metrics(self) -> RegressionMetrics:
        """Compute the metrics of all added rows. `row_count` must be positive."""
        loss, absolute_error, mean, mean_square = (self.sums / self.row_count).tolist()
        r2 = 1 - loss / (mean_square - mean**2) if mean_square > mean**2 else None
        return {"rows": self.row_count, "loss": loss, "mean_absolute_error": absolute_error, "r2": r2}
