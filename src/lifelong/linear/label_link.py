"""The probability of each label of a multi-label head, as a function of its least-squares score.

Everything derives from the sums, so the predicted labels do not depend on the order of the rows. With many rows that
explain little, a score is already a probability. It is sharpened as far as the head explains the labels, and where a
label has few rows, whose scores are shrunk toward its prior.
"""

from typing import NamedTuple, TypedDict

import torch
from torch import Tensor
from torch.nn.functional import softplus

# The coefficients of the terms of `compute_link_terms`, which `benchmarks/multi_label.py DATA PUBLIC refit` fits.
# A table's features follow its probabilities more closely than an embedding's, so its scores are sharpened less.
_EMBEDDING_COEFFICIENTS = (1.34, 28.52, 5.13, -11.59)
_TABLE_COEFFICIENTS = (0.95, 7.22, 3.15, -4.01)

_PSEUDOCOUNT = 3.0  # rows; it shrinks a label's explained variance to that of all labels
_MIN_EXPLAINED_VARIANCE = 0.02
_SOFTPLUS_BETA = 30
# The threshold that maximizes F1 is half of that F1 (Lipton et al., 2014), which the mean held-out score predicts.
_THRESHOLD_INTERCEPT, _THRESHOLD_SLOPE, _MAX_THRESHOLD = 0.15, 0.4, 0.5


class LabelStatistics(NamedTuple):
    counts: Tensor  # (labels,)
    priors: Tensor  # (labels,)
    explained_variances: Tensor  # (labels,): the estimated fractions on new rows
    explained_variance: float  # of all labels
    held_out_score: float  # the estimated mean score of a new row for its own labels


class LabelLink(TypedDict):
    class_indices: Tensor  # (labels,): the classes that have rows
    coefficients: Tensor  # (3, labels): of the score's log odds, the score, and 1
    threshold: float  # the probability from which a label is predicted


def estimate_label_statistics(
    counts: Tensor, training_scores: Tensor, row_count: float, degrees_of_freedom: float
) -> LabelStatistics:
    """Estimate leave-one-out statistics from `training_scores` (labels,), each label's mean score on its own rows."""
    priors, counts = (counts / row_count).clamp(0, 1), counts.clamp(min=1)
    # The training score is also the leverage of the label's mean. Its rows share the other degrees of freedom.
    residual_leverages = (degrees_of_freedom - training_scores).clamp(min=0) / max(row_count - 1, 1)
    leverages = (training_scores + residual_leverages * (counts - 1)) / counts
    held_out_scores = 1 - (1 - training_scores) / (1 - leverages).clamp(min=1e-3)
    fractions = ((held_out_scores - priors) / (1 - priors).clamp(min=1e-6)).clamp(-0.2, 1)
    variances = counts * (1 - priors)
    overall = max(float(variances @ fractions / variances.sum().clamp(min=1e-9)), _MIN_EXPLAINED_VARIANCE)
    shrunk = ((counts * fractions + _PSEUDOCOUNT * overall) / (counts + _PSEUDOCOUNT)).clamp(_MIN_EXPLAINED_VARIANCE, 1)
    mean_score = float(counts @ held_out_scores.clamp(max=1).maximum(priors) / counts.sum())
    return LabelStatistics(counts, priors, shrunk, overall, mean_score)


def compute_link_terms(statistics: LabelStatistics) -> Tensor:
    """Return the terms (4, 3, labels) of which `LabelLink.coefficients` is a linear combination."""
    priors, sharpness = statistics.priors, statistics.explained_variance**2
    zeros, ones = torch.zeros_like(priors), torch.ones_like(priors)
    standardized_score = torch.stack([zeros, ones, -priors]) / statistics.explained_variances.sqrt()
    return torch.stack(
        [
            torch.stack([ones, zeros, zeros]),
            standardized_score * sharpness,
            standardized_score / statistics.counts.sqrt(),
            torch.stack([zeros, zeros, 1 - 2 * priors]) * sharpness,
        ]
    )


def create_link(class_indices: Tensor, statistics: LabelStatistics, has_embedding: bool) -> LabelLink:
    terms = compute_link_terms(statistics)
    factors = terms.new_tensor(_EMBEDDING_COEFFICIENTS if has_embedding else _TABLE_COEFFICIENTS)
    coefficients = torch.einsum("t,tbl->bl", factors, terms).float().contiguous()
    threshold = min(_THRESHOLD_INTERCEPT + _THRESHOLD_SLOPE * statistics.held_out_score, _MAX_THRESHOLD)
    return LabelLink(class_indices=class_indices, coefficients=coefficients, threshold=round(threshold, 2))


def compute_logits(coefficients: Tensor, scores: Tensor) -> Tensor:
    """Apply `coefficients` (3, labels) to `scores` (rows, labels). Each label's logit increases with its score."""
    positive, negative = (softplus(part, beta=_SOFTPLUS_BETA).clamp(min=1e-6) for part in (scores, 1 - scores))
    return coefficients[0] * (positive / negative).log() + coefficients[1] * scores + coefficients[2]
