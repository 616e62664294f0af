"""Batch active learning: the unlabeled rows whose labels would improve a model most."""

import numpy as np
import torch
from torch import Tensor

from lifelong import progress
from lifelong.core.datasets import has_target_column, open_dataset
from lifelong.core.model import Model
from lifelong.curation.annotated_rows import AnnotatedRows, create_label_column
from lifelong.curation.features import FeatureReader, compute_squared_distances, require_frozen_features
from lifelong.curation.scanning import Scan, scan_rows
from lifelong.data.schema import ColumnSelection
from lifelong.data.source import Source
from lifelong.defaults import DEFAULT_UNKNOWN_RATE
from lifelong.errors import ConfigError, format_count

_CANDIDATES_PER_ROW = 12
_DUPLICATE_DISTANCE = 0.02  # squared, relative to that between two random rows
_COMPONENT_COUNT = 128
_BLOCK_SIZE = 2048  # rows


def _find_distinct_rows(read_features: FeatureReader, ranking: np.ndarray, count: int) -> tuple[np.ndarray, Tensor]:
    """Return the first `count` of `ranking` that are not near-duplicates of earlier ones, with principal components."""
    from sklearn.utils.extmath import randomized_svd

    sample = read_features(np.random.default_rng(0).permutation(ranking)[:_BLOCK_SIZE])
    basis = torch.from_numpy(randomized_svd((sample - sample.mean(0)).numpy(), _COMPONENT_COUNT, random_state=0)[2]).T
    min_distance = _DUPLICATE_DISTANCE * 2 * float((sample @ basis).var(0, correction=0).sum()) + 1e-6
    indices, kept = ranking[:0], torch.zeros(0, basis.shape[1])
    for start in range(0, len(ranking), _BLOCK_SIZE):
        block = ranking[start : start + _BLOCK_SIZE]
        points = read_features(block) @ basis
        is_close = compute_squared_distances(points, torch.cat([kept, points])) < min_distance
        is_distinct = ~is_close[:, : len(kept)].any(1)
        for index in is_close[:, len(kept) :].tril(-1).any(1).nonzero()[:, 0].tolist():
            is_distinct[index] &= ~(is_close[index, len(kept) : len(kept) + index] & is_distinct[:index]).any()
        indices, kept = np.concatenate([indices, block[is_distinct.numpy()]]), torch.cat([kept, points[is_distinct]])
        if len(indices) >= count:
            break
    return indices[:count], kept[:count]


def select_diverse_rows(read_features: FeatureReader, margins: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of `count` rows, lowest margin first.

    The least certain rows are clustered by weighted k-means, and the row nearest to each center is selected, as in
    "Diverse mini-batch Active Learning" (Zhdanov, 2019). Such a row is typical of many, whereas the least certain rows
    alone are often outliers.
    """
    from sklearn.cluster import KMeans
    from sklearn.metrics import pairwise_distances_argmin

    ranking = margins.argsort(kind="stable")
    selected, points = _find_distinct_rows(read_features, ranking, _CANDIDATES_PER_ROW * count)
    candidates = selected
    if len(candidates) > count:
        clustering = KMeans(count, n_init=1, max_iter=10, random_state=0)
        centers = clustering.fit(points.numpy(), sample_weight=1.001 - margins[candidates]).cluster_centers_
        selected = candidates[np.unique(pairwise_distances_argmin(centers, points.numpy()))]
    # Two centers can share a row, and there may be too few candidates. The least certain others complete the batch.
    preferred = np.concatenate([selected, candidates, ranking])
    batch = preferred[np.sort(np.unique(preferred, return_index=True)[1])][:count]
    return batch[margins[batch].argsort(kind="stable")]


def _find_candidates(model: Model, scan: Scan, source: Source) -> np.ndarray:
    """Return the index of the first row with each input that is neither blank, learned nor labeled."""
    keys, has_label, is_valid = scan.summary["key"], scan.summary["has_label"], ~scan.summary["is_blank"]
    excluded_keys = model.row_index.find_entries(keys)[0]["key"]
    if is_valid.any() and has_label[is_valid].all():
        progress.logger.warning(f"Every row of {source.name} has a label, so the labels are ignored.")
    else:
        excluded_keys = np.concatenate([excluded_keys, keys[has_label]])
    indices = np.flatnonzero(is_valid & ~np.isin(keys, excluded_keys))
    return indices[np.sort(np.unique(keys[indices], return_index=True)[1])]


def select_rows(model: Model, source: Source, selection: ColumnSelection, count: int) -> AnnotatedRows:
    """Select up to `count` rows of `source` for labeling."""
    encoder, schema = model.require_encoder(), model.require_encoder().schema
    if not schema.problem_type.has_labels:
        raise ConfigError(f"select compares label probabilities, which a {schema.problem_type} model does not have.")
    require_frozen_features(encoder, "select")
    if count < 1:
        raise ConfigError(f"`count` must be at least 1, got {count}.")
    dataset = open_dataset(model, source, schema, selection, has_target_column(source, schema, selection))
    scan = scan_rows(model, dataset, DEFAULT_UNKNOWN_RATE)
    row_indices = candidates = _find_candidates(model, scan, source)
    if len(candidates) < count:
        progress.logger.warning(
            f"{source.name} has only {format_count(len(candidates), 'distinct row')} that the model has not learned "
            f"and that need a label, fewer than `count={count}`."
        )
    if len(candidates):
        margins = scan.summary["margin"][candidates]
        with progress.open_bar("Selecting"):
            indices = select_diverse_rows(lambda indices: scan.features.read_rows(candidates[indices]), margins, count)
        row_indices = candidates[indices]
    annotations = scan.get_prediction_columns(row_indices) | {"row": (row_indices + 1).tolist()}
    annotations |= create_label_column(dataset, len(row_indices))
    return AnnotatedRows(row_indices=row_indices, annotations=annotations, dataset=dataset)
