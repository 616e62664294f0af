"""Representational drift: the change in a network's features while its loss stays low."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class DriftStatistics:
    """A principal component analysis of drift vectors. Components are ordered by decreasing variance."""

    variances: np.ndarray  # (features,): of the unit-length drift vectors along each component
    dimension: int  # the effective dimension, ⌈(Σ variances)² / Σ variances²⌉
    projections: np.ndarray  # (times - 1, inputs, features): of the unnormalized drift vectors onto the components
    temporal_variances: np.ndarray  # (features,): the variance of `projections` over time, averaged over inputs
    rate: float  # the sum of the first `dimension` temporal variances


def compute_drift(features: np.ndarray) -> DriftStatistics:
    """Compute the drift rate and the effective dimension of the drift.

    Args:
        features: The last layer's input on fixed rows, with shape (times, inputs, features). A drift vector is the
            difference from the first time.

    Returns:
        The statistics. `dimension` and `rate` are 0 if there are fewer than three times or two nonzero drift vectors.
    """
    drifts = (features[1:] - features[0]).astype(np.float64)
    feature_count = drifts.shape[2]
    vectors = drifts.reshape(-1, feature_count)
    norms = np.linalg.norm(vectors, axis=1)
    if len(drifts) < 2 or np.count_nonzero(norms) < 2:
        return DriftStatistics(np.zeros(feature_count), 0, drifts, np.zeros(feature_count), 0.0)
    directions = vectors[norms > 0] / norms[norms > 0, None]
    variances, components = np.linalg.eigh(np.atleast_2d(np.cov(directions.T)))
    variances, components = variances[::-1].clip(min=0), components[:, ::-1]
    dimension = math.ceil(variances.sum() ** 2 / (variances @ variances) - 1e-9) if variances.any() else 0
    projections = drifts @ components
    temporal_variances = projections.var(0, ddof=1).mean(0)
    rate = float(temporal_variances[:dimension].sum())
    return DriftStatistics(variances, dimension, projections, temporal_variances, rate)
