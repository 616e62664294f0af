"""The metrics of a model whose rows have any number of labels."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NotRequired, TypedDict

import numpy as np

from lifelong.analysis.evaluation import CalibrationBin, LabelMetrics, compute_calibration, compute_label_metrics
from lifelong.analysis.precision import (
    ConfidenceThreshold,
    PrecisionCurve,
    PrecisionPoint,
    compute_precision_curve,
    sample_curve,
)

MIN_CANDIDATE_PROBABILITY = 0.05
"""Less probable labels are most of the (row, label) pairs, and would hide any error in calibration."""


class MultiLabelMetrics(TypedDict):
    """The evaluation of a multi-label model."""

    rows: int
    micro_f1: float  # over all pairs of a row and a label
    macro_f1: float  # the mean over the labels that the rows have
    precision: float  # the fraction of predicted labels that are correct
    recall: float  # the fraction of true labels that are predicted
    exact_match: float  # the fraction of rows whose labels are all correct, with none missing
    calibration_error: float  # of the probabilities of at least 0.05
    labels: dict[str, LabelMetrics]
    calibration: list[CalibrationBin]  # without empty bins
    precision_curve: list[PrecisionPoint]  # by decreasing threshold
    threshold: NotRequired[ConfidenceThreshold | None]  # if `precision` was passed; None if no threshold reaches it
    unknown: NotRequired[float]  # the fraction of rows flagged as unknown


class MultiLabelEvaluator:
    """Accumulates multi-label metrics. Labels are compared by their text."""

    def __init__(self) -> None:
        self.row_count, self.exact_count = 0, 0
        self.target_counts: Counter[str] = Counter()
        self.prediction_counts: Counter[str] = Counter()
        self.correct_counts: Counter[str] = Counter()
        self.confidence_chunks, self.is_correct_chunks = [np.zeros(0)], [np.zeros(0, bool)]
        self.row_confidence_chunks = [np.zeros(0)]

    def add_predictions(self, targets: Sequence[Collection[object]], predictions: Sequence[Collection[object]]) -> None:
        """Add the true and the predicted labels of each row."""
        for true_labels, predicted_labels in zip(targets, predictions, strict=True):
            true_texts, predicted_texts = set(map(str, true_labels)), set(map(str, predicted_labels))
            self.row_count += 1
            self.exact_count += true_texts == predicted_texts
            self.target_counts.update(true_texts)
            self.prediction_counts.update(predicted_texts)
            self.correct_counts.update(true_texts & predicted_texts)

    def add_probabilities(
        self, targets: Sequence[Collection[object]], probabilities: np.ndarray, labels: Sequence[object]
    ) -> None:
        """Add the true labels of each row, and its `probabilities` (rows, labels) for `labels`."""
        row_indices, label_indices = np.nonzero(probabilities >= MIN_CANDIDATE_PROBABILITY)
        true_texts = [set(map(str, true_labels)) for true_labels in targets]
        pairs = zip(row_indices.tolist(), label_indices.tolist(), strict=True)
        self.is_correct_chunks.append(np.array([str(labels[label]) in true_texts[row] for row, label in pairs], bool))
        self.confidence_chunks.append(probabilities[row_indices, label_indices])
        self.row_confidence_chunks.append(probabilities.max(1))

    def compute_precision_curve(self) -> PrecisionCurve:
        chunks: tuple[list[np.ndarray], ...] = (
            self.confidence_chunks,
            self.is_correct_chunks,
            self.row_confidence_chunks,
        )
        return compute_precision_curve(*(np.concatenate(parts) for parts in chunks))

    def compute_metrics(self) -> MultiLabelMetrics:
        """Compute the metrics of all added rows. `row_count` must be positive."""
        counters = self.target_counts, self.prediction_counts, self.correct_counts
        labels = {
            label: compute_label_metrics(*(counts[label] for counts in counters))
            for label in sorted(self.target_counts | self.prediction_counts)
        }
        overall = compute_label_metrics(*(counts.total() for counts in counters))
        calibration, calibration_error = compute_calibration(
            np.concatenate(self.confidence_chunks), np.concatenate(self.is_correct_chunks)
        )
        return {
            "rows": self.row_count,
            "micro_f1": overall["f1"],
            "macro_f1": sum(metrics["f1"] for metrics in labels.values()) / max(1, len(self.target_counts)),
            "precision": overall["precision"],
            "recall": overall["recall"],
            "exact_match": self.exact_count / self.row_count,
            "calibration_error": calibration_error,
            "labels": labels,
            "calibration": calibration,
            "precision_curve": sample_curve(self.compute_precision_curve()),
        }
