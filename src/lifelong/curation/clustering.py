"""Clusters of rows that fit no label, at the granularity of the labels that the model has.

A row near a known label often passes the test for `unknown`, although the rows of its kind fail it together. So all
rows that are somewhat atypical are clustered, and the test is applied to each cluster. Tight clusters are formed first,
which excludes stray rows, and those that pass the test are then merged.
"""

from collections.abc import Callable

import numpy as np
import torch
from sklearn.cluster import AgglomerativeClustering
from torch import Tensor

from lifelong.curation.features import FeatureReader, compute_squared_distances

MAX_SAMPLE_SIZE = 4000  # rows that are clustered, in quadratic time and memory; the others are assigned
# In-distribution scores, as multiples of the unknown rate.
_MAX_ROW_SCORE, _MAX_MEAN_SCORE = 4.0, 2.4
# The core and merge thresholds, as quantiles of the squared distance within a label, and as multiples of its mean.
_THRESHOLD_QUANTILES, _THRESHOLD_FACTORS = (0.57, 0.75), (1.05, 1.2)
_MIN_DISTANCE = 1e-4  # squared; rows that are closer are duplicates
_MIN_CORE_SIZE = 4
_MAX_NEIGHBOR_RATIO = 3  # a cluster near more typical rows than this many times its own is a known label's tail
_MIN_PAIR_COUNT, _MAX_PAIR_COUNT = 20, 2000


def _measure_pairs(read_features: FeatureReader, pairs: np.ndarray) -> np.ndarray:
    left, right = map(read_features, np.random.default_rng(0).permutation(pairs)[:_MAX_PAIR_COUNT].T)
    return (left - right).square().sum(1).numpy()


def estimate_thresholds(
    read_features: FeatureReader,
    label_indices: np.ndarray,
    is_known: np.ndarray,
    estimate_variance_ratio: Callable[[], float],
) -> np.ndarray:
    """Return the squared distances up to which rows form a core, and up to which cores merge.

    They follow from the pairs of known rows with the same predicted label. If those are too few, they follow from
    random pairs and `estimate_variance_ratio`, the variance within a label relative to that of these rows.
    """
    shuffled = np.random.default_rng(0).permutation(len(is_known))
    known = shuffled[is_known[shuffled]]
    known = known[label_indices[known].argsort(kind="stable")]
    pairs = np.stack([known[1:], known[:-1]], 1)[np.diff(label_indices[known]) == 0]
    distances = _measure_pairs(read_features, pairs)
    if len(distances := distances[distances > _MIN_DISTANCE]) >= _MIN_PAIR_COUNT:
        return np.quantile(distances, _THRESHOLD_QUANTILES)
    mean_distance = _measure_pairs(read_features, np.stack([shuffled, np.roll(shuffled, 1)], 1)).mean()
    return np.multiply(_THRESHOLD_FACTORS, estimate_variance_ratio() * mean_distance) + _MIN_DISTANCE


def _group_by_average_linkage(distances: Tensor, max_distance: float) -> list[np.ndarray]:
    """Return the indices of each cluster's members."""
    if len(distances) < 2:
        return [np.arange(1)] * len(distances)
    clustering = AgglomerativeClustering(None, metric="precomputed", linkage="average", distance_threshold=max_distance)
    assignments = clustering.fit_predict(distances.numpy())
    return np.split(assignments.argsort(kind="stable"), np.bincount(assignments).cumsum()[:-1])


def _compute_moments(features: Tensor, groups: list[np.ndarray]) -> tuple[Tensor, Tensor]:
    """Return each group's mean, and its members' mean squared distance from that."""
    means = torch.stack([features[group].mean(0) for group in groups])
    return means, torch.stack([features[group].var(0, correction=0).sum() for group in groups])


def _count_neighbors(
    read_features: FeatureReader, shuffled_rows: np.ndarray, means: Tensor, variances: Tensor, max_distance: float
) -> Tensor:
    """Estimate how many of `shuffled_rows` are within a mean squared distance of `max_distance` from each group."""
    sample = shuffled_rows[:MAX_SAMPLE_SIZE]
    is_near = compute_squared_distances(read_features(sample), means) + variances < max_distance
    return is_near.sum(0) * len(shuffled_rows) / max(1, len(sample))


def find_clusters(
    read_features: FeatureReader,
    scores: np.ndarray,
    thresholds: np.ndarray,
    unknown_rate: float,
    min_size: int,
) -> list[np.ndarray]:
    """Return the row indices of each cluster, most unknown rows first. `scores` are in-distribution scores."""
    rng, candidates = np.random.default_rng(0), np.flatnonzero(scores < _MAX_ROW_SCORE * unknown_rate)
    if len(candidates) < min_size:
        return []
    core_threshold, merge_threshold = thresholds.tolist()
    sample, others = np.split(rng.permutation(candidates), [MAX_SAMPLE_SIZE])
    features = read_features(sample)
    cores = [
        core
        for core in _group_by_average_linkage(compute_squared_distances(features, features), core_threshold)
        if len(core) >= min(_MIN_CORE_SIZE, min_size) and scores[sample[core]].mean() < _MAX_MEAN_SCORE * unknown_rate
    ]
    if not cores:
        return []
    # The mean squared distance between two sets is that between their means, plus both variances.
    means, variances = _compute_moments(features, cores)
    assignments = np.full(len(scores), -1)
    for index, core in enumerate(cores):
        assignments[sample[core]] = index
    for start in range(0, len(others), MAX_SAMPLE_SIZE):
        rows = others[start : start + MAX_SAMPLE_SIZE]
        distances, nearest = (compute_squared_distances(read_features(rows), means) + variances).min(1)
        assignments[rows] = nearest.where(distances < core_threshold, -1)
    core_distances = compute_squared_distances(means, means) + variances + variances[:, None]
    groups = _group_by_average_linkage(core_distances, merge_threshold)
    clusters = [np.flatnonzero(np.isin(assignments, group)) for group in groups]
    sampled_members = [np.concatenate([cores[index] for index in group]) for group in groups]
    typical_rows = rng.permutation(np.setdiff1d(np.arange(len(scores)), candidates))
    neighbor_counts = _count_neighbors(
        read_features, typical_rows, *_compute_moments(features, sampled_members), core_threshold
    )
    pairs = zip(clusters, neighbor_counts.tolist(), strict=True)
    kept = (rows for rows, neighbor_count in pairs if len(rows) >= max(min_size, neighbor_count / _MAX_NEIGHBOR_RATIO))
    return sorted(kept, key=lambda rows: ((scores[rows] < unknown_rate).sum(), len(rows)), reverse=True)
