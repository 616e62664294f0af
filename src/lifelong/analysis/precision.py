"""The trade-off between the precision of a classifier's answers and the fraction of rows that it answers."""

import itertools
import math
from typing import NamedTuple, TypedDict

import numpy as np

_MAX_POINT_COUNT = 100
_NORMAL_QUANTILE = 1.96  # of a two-sided 95% interval


class PrecisionCurve(NamedTuple):
    """The outcome of accepting only answers with at least each confidence. Thresholds decrease."""

    thresholds: np.ndarray
    coverages: np.ndarray  # the fraction of rows with an accepted answer
    precisions: np.ndarray  # the fraction of accepted answers that are correct
    answer_counts: np.ndarray


class PrecisionPoint(TypedDict):
    """The outcome of one confidence threshold.

    Attributes:
        min_confidence: The threshold.
        coverage: The fraction of rows that get a label with at least that confidence.
        precision: The fraction of those labels that are correct.
    """

    min_confidence: float
    coverage: float
    precision: float


class ConfidenceThreshold(PrecisionPoint):
    """The lowest threshold that reaches a requested precision, in addition to the keys of `PrecisionPoint`.

    Attributes:
        precision_interval: The bounds of the 95% confidence interval of `precision`.
    """

    precision_interval: list[float]


def compute_precision_curve(
    confidence: np.ndarray, is_correct: np.ndarray, row_confidence: np.ndarray | None = None
) -> PrecisionCurve:
    """Evaluate each distinct value of `confidence` (answers,) as a threshold.

    If a row can have several answers or none, pass the highest confidence of each row as `row_confidence` (rows,).

    >>> curve = compute_precision_curve(np.array([0.9, 0.6, 0.6, 0.8]), np.array([True, True, False, True]))
    >>> curve.thresholds.tolist(), curve.coverages.tolist(), curve.precisions.tolist()
    ([0.9, 0.8, 0.6], [0.25, 0.5, 1.0], [1.0, 1.0, 0.75])
    """
    negated, inverse_indices, counts = np.unique(-confidence, return_inverse=True, return_counts=True)
    answer_counts, correct_counts = counts.cumsum(), np.bincount(inverse_indices, is_correct).cumsum()
    ranked_rows = np.sort(-(confidence if row_confidence is None else row_confidence))
    coverages = ranked_rows.searchsorted(negated, "right") / len(ranked_rows)
    return PrecisionCurve(-negated.astype(float), coverages, correct_counts / answer_counts, answer_counts)


def _get_point(curve: PrecisionCurve, index: int) -> PrecisionPoint:
    return PrecisionPoint(
        min_confidence=float(curve.thresholds[index]),
        coverage=float(curve.coverages[index]),
        precision=float(curve.precisions[index]),
    )


def sample_curve(curve: PrecisionCurve) -> list[PrecisionPoint]:
    """Return at most 100 points of `curve`, evenly spaced in the number of accepted answers."""
    counts = np.linspace(0, curve.answer_counts.max(initial=0), _MAX_POINT_COUNT + 1)[1:]
    return [_get_point(curve, index) for index in np.unique(curve.answer_counts.searchsorted(counts[counts > 0]))]


def _find_short_decimal(lower: float, upper: float) -> float:
    """Return a number with few digits that is above `lower`, and at most `upper`."""
    candidates = (round((lower + upper) / 2, digit_count) for digit_count in range(2, 17))
    return next(value for value in itertools.chain(candidates, [upper]) if lower < value <= upper)


def _compute_wilson_interval(fraction: float, count: int) -> list[float]:
    pseudocount = _NORMAL_QUANTILE**2
    center = (fraction * count + pseudocount / 2) / (count + pseudocount)
    radius = _NORMAL_QUANTILE * math.sqrt(count * fraction * (1 - fraction) + pseudocount / 4) / (count + pseudocount)
    return [max(0.0, center - radius), min(1.0, center + radius)]


def select_threshold(curve: PrecisionCurve, precision: float) -> ConfidenceThreshold | None:
    """Return the lowest threshold that reaches `precision`, or None if none does.

    It must do so with one more wrong answer, as in conformal risk control, so a short run of correct answers is not
    sufficient.
    """
    counts = curve.answer_counts
    indices = np.flatnonzero((curve.precisions * counts / (counts + 1)).round(12) >= precision)
    if not len(indices):
        return None
    index = int(indices[-1])
    point, lower = _get_point(curve, index), float(np.append(curve.thresholds, 0)[index + 1])
    point["min_confidence"] = _find_short_decimal(lower, point["min_confidence"]) if point["min_confidence"] else 0.0
    interval = _compute_wilson_interval(point["precision"], int(counts[index]))
    return ConfidenceThreshold(**point, precision_interval=interval)
