"""The solution of a ridge head, computed from its sums alone."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, TypedDict

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from lifelong.linear import calibration
from lifelong.linear.centered_sums import CenteredSums, center_added_rows
from lifelong.linear.feature_map import COLUMN_LINEAR, OUTPUT_LAYER, BandedFeatureMap
from lifelong.linear.moments import Moments
from lifelong.linear.naive_bayes import NaiveBayes, fit_naive_bayes
from lifelong.linear.nearest_mean import NearestMean, fit_nearest_mean
from lifelong.linear.random_features import FeatureMap
from lifelong.linear.records import Calibration
from lifelong.linear.relevance import solve_with_relevance
from lifelong.linear.ridge import (
    InverseRoot,
    RidgeFit,
    compute_low_rank_factor,
    factorize,
    has_low_rank,
    is_well_conditioned,
    solve_ridge,
    solve_with_tuned_penalties,
    update_fit,
)

_RARE_FRACTION = 0.15  # of the rows outside the largest class, below which the linear term is added
_MAX_LINEAR_WEIGHT = 0.7
# A few rows of a label also cover little of its embeddings, which lowers its scores beyond their shrinkage.
_EMBEDDING_GAIN_FACTOR = 2
_SHARP_EXPLAINED_VARIANCE, _MIN_ROWS_PER_CLASS = 0.6, 20


class Centroids(TypedDict):
    means: Tensor  # (classes, features), relative to the overall mean
    typical_distances: Tensor  # (classes,): the expected squared distance from a new row to its class's mean


class Tuning(TypedDict):
    penalty: Tensor  # (features,)
    row_count: float  # when the penalty and the calibration were fitted; small updates keep both


class Solution(TypedDict):
    class_indices: Tensor  # the classes that have rows
    mean: Tensor  # (features,)
    weights: Tensor  # (classes + probes, features): the ridge weights, then the leverage sketch if it is used
    term_weights: Tensor | None  # (classes, terms), of naive Bayes for a text classifier
    bias: Tensor  # (classes,)
    leverage: float  # the mean over the training rows
    exponent: float
    score_cdf: Tensor
    centroids: Centroids | None  # for a classifier on embeddings of version 2
    calibration: Calibration | None  # replaces `exponent` and `score_cdf` if there are enough held-out records
    tuning: Tuning | None  # None if the solution was saved in format 1


class Term(NamedTuple):
    """A ridge regression on some of the features. The scores are a weighted sum of such terms."""

    feature_indices: Tensor
    root: InverseRoot
    weights: Tensor  # (features, outputs)
    factor: float


@dataclass(frozen=True)
class SolverResult:
    """A solution, with the intermediate results that held-out scores are computed from."""

    solution: Solution
    terms: list[Term]
    counts: Tensor  # (classes,)
    gains: Tensor  # (classes,)
    pseudocount: float
    expected_scores: Tensor  # (classes,): the estimated mean score of a class on new rows of its own
    fit: RidgeFit
    naive_bayes: NaiveBayes | None
    nearest_mean: NearestMean | None

    @property
    def degrees_of_freedom(self) -> float:
        return self.fit.degrees_of_freedom


def _fit_linear_term(moments: Moments, sums: CenteredSums, fit: RidgeFit, feature_map: FeatureMap) -> Term | None:
    """Return an additional linear term for a table in which one class dominates, and otherwise None.

    Least squares fits the few rows with a high probability of a rare class. Its errors exceed the small probabilities
    of all other rows, which a linear score ranks more reliably.
    """
    factor = _MAX_LINEAR_WEIGHT * float(1 - (1 - sums.counts.max() / sums.row_count) / _RARE_FRACTION)
    if not isinstance(feature_map, BandedFeatureMap) or len(sums.counts) < 2 or factor <= 0:
        return None
    indices = feature_map.get_feature_indices(COLUMN_LINEAR)
    if not len(indices):
        return None
    root = factorize(moments.compute_scatter_submatrix(sums.mean, indices), fit.root.penalty[indices])
    return Term(indices, root, root.solve(sums.cross[indices]), factor)


def _fit_nearest_mean_term(sums: CenteredSums, feature_map: FeatureMap) -> NearestMean | None:
    """Return the term of a classifier of embeddings alone, and otherwise None."""
    if not isinstance(feature_map, BandedFeatureMap) or any(band.columns for band in feature_map.bands):
        return None
    return fit_nearest_mean(sums, feature_map.get_feature_indices(OUTPUT_LAYER)) if sums.is_classifier else None


def _compute_centroids(sums: CenteredSums) -> Centroids:
    counts, total_squares = sums.counts, float(sums.scatter_diagonal.sum())
    within_class_squares = total_squares - float(sums.compute_between_class_squares().sum())
    residual_count = max(0.0, sums.row_count - len(counts))
    variance = within_class_squares / residual_count if residual_count else total_squares / len(counts)
    return Centroids(
        means=(sums.cross / counts).T.float().contiguous(),
        typical_distances=(max(variance, 1.0) * (1 + 1 / counts.clamp(min=1))).float(),
    )


def fit_ridge(moments: Moments, sums: CenteredSums, feature_map: FeatureMap, penalty: Tensor | None) -> RidgeFit:
    """Solve with `penalty` (features,) or, if it is None, with the one that maximizes the marginal likelihood."""
    cross, total_squares, row_count = sums.cross, sums.total_squares, math.ceil(sums.row_count)
    if penalty is not None:
        is_float32 = is_well_conditioned(sums.scatter_diagonal, penalty) and not has_low_rank(row_count, len(penalty))
        scatter = moments.compute_scatter(torch.float32 if is_float32 else torch.float64)
        return solve_ridge(scatter, cross, total_squares, penalty, compute_low_rank_factor(scatter, row_count))
    scatter = moments.compute_scatter()
    if isinstance(feature_map, BandedFeatureMap):
        return solve_with_relevance(scatter, cross, total_squares, row_count, feature_map)
    return solve_with_tuned_penalties(scatter, cross, total_squares, row_count, feature_map.band_indices)


def update_ridge(previous: SolverResult, sums: CenteredSums, features: Tensor, y: Tensor) -> RidgeFit:
    """Return the fit for `sums`, which are those of `previous` plus rows with `features` and the targets `y`."""
    fit, targets = previous.fit, y[:, None]
    if sums.is_classifier:
        targets = one_hot(torch.searchsorted(sums.class_indices, y), len(sums.counts))
    if targets.shape[1] > fit.weights.shape[1]:  # a class without rows had zero weights
        positions = torch.searchsorted(sums.class_indices, previous.solution["class_indices"])
        fit = replace(fit, weights=torch.zeros_like(sums.cross).index_copy_(1, positions, fit.weights))
    inputs = center_added_rows(features, sums.mean, sums.row_count)
    targets = center_added_rows(targets, sums.target_mean, sums.row_count)
    return update_fit(fit, inputs, targets, sums.cross, sums.total_squares)


def create_solution(
    moments: Moments, sums: CenteredSums, fit: RidgeFit, feature_map: FeatureMap, has_centroids: bool
) -> SolverResult:
    """Derive from `fit` all that prediction needs, except for the calibration on held-out records."""
    class_indices, counts, row_count = sums.class_indices, sums.counts, sums.row_count
    weights, terms = fit.weights, [Term(torch.arange(len(sums.mean)), fit.root, fit.weights, 1.0)]
    if term := _fit_linear_term(moments, sums, fit, feature_map):
        terms.append(term)
        weights = weights.index_add(0, term.feature_indices, term.factor * term.weights)
    prior, pseudocount, expected_scores = sums.target_mean, 0.0, torch.ones_like(counts)
    if sums.is_classifier:
        training_scores = (sums.cross * fit.weights).sum(0) / counts + prior
        expected_scores = calibration.estimate_held_out_scores(counts, training_scores, fit.degrees_of_freedom)
        pseudocount = calibration.fit_pseudocount(counts, expected_scores)
    gain_factor = _EMBEDDING_GAIN_FACTOR if has_centroids else 1
    gains = calibration.compute_class_gains(counts.clamp(min=1), gain_factor * pseudocount)
    leverage = min(fit.degrees_of_freedom / row_count, 0.95)
    explained_variance = min(max(1 - fit.residual_squares / (1 - leverage) ** 2 / sums.total_squares, 0.05), 0.98)
    exponent = calibration.compute_score_exponent(explained_variance, leverage, len(class_indices))
    if isinstance(feature_map, BandedFeatureMap) and row_count >= _MIN_ROWS_PER_CLASS * len(counts):
        # Where many rows explain little, the scores are already probabilities.
        exponent = 1 + (exponent - 1) * min(1.0, explained_variance / _SHARP_EXPLAINED_VARIANCE)
    naive_bayes = fit_naive_bayes(sums.term_sums, row_count) if moments.term_count and sums.is_classifier else None
    weights = weights * gains
    if nearest_mean := _fit_nearest_mean_term(sums, feature_map):
        weights.index_add_(0, nearest_mean.feature_indices, nearest_mean.compute_weights())
    solution = Solution(
        class_indices=class_indices,
        mean=sums.mean.float(),
        weights=torch.cat([weights.T.float(), fit.leverage_sketch.T.float()]).contiguous(),
        term_weights=naive_bayes.weights if naive_bayes else None,
        bias=(prior * gains).float(),
        leverage=leverage,
        exponent=exponent,
        score_cdf=calibration.compute_score_cdf(explained_variance),
        centroids=_compute_centroids(sums) if has_centroids and sums.is_classifier else None,
        calibration=None,
        tuning=Tuning(penalty=fit.root.penalty, row_count=row_count),
    )
    return SolverResult(solution, terms, counts, gains, pseudocount, expected_scores, fit, naive_bayes, nearest_mean)


def compute_centroid_distances(centroids: Centroids, features: Tensor, predicted: Tensor) -> Tensor:
    """Return the log squared distance from centered `features` to the `predicted` classes, relative to the typical."""
    squares = (features - centroids["means"][predicted]).square().sum(1)
    return (squares / centroids["typical_distances"][predicted]).clamp(min=1e-3).log()


def compute_leverage_ratios(solution: Solution, sketched: Tensor) -> Tensor:
    """Return each row's leverage, from its projection on the sketch, relative to that of a typical new row."""
    return sketched.square().sum(1) * (1 - solution["leverage"]) / solution["leverage"]
