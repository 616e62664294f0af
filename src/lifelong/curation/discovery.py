"""Candidate labels among the rows that fit none of a model's labels."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Protocol, TypedDict, runtime_checkable

import numpy as np
from torch import Tensor

from lifelong import progress
from lifelong.core.datasets import open_dataset
from lifelong.core.inference import InferenceOptions
from lifelong.core.model import Model
from lifelong.curation.annotated_rows import AnnotatedRows, create_label_column
from lifelong.curation.descriptions import describe_row, extract_terms, rank_keywords, read_rows
from lifelong.curation.features import require_frozen_features
from lifelong.curation.scanning import Scan, scan_rows
from lifelong.data.dataset import Dataset
from lifelong.data.rows import Label
from lifelong.data.schema import ColumnSelection
from lifelong.data.source import Source
from lifelong.errors import ConfigError

_TYPICAL_ROW_COUNT = 3
_MAX_DESCRIBED_COUNT, _MAX_REFERENCE_COUNT = 100, 4000  # the rows of a cluster, and of the data, that give keywords
_VARIANCE_SAMPLE_SIZE = 256
_DEFAULT_VARIANCE_RATIO = 0.55  # that of a text model's labels within a varied file


@runtime_checkable
class SupportsClassVariance(Protocol):
    def compute_variance_ratio(self, x: Tensor) -> float | None:
        """Return the variance within the learned classes, relative to that of the rows `x`, or None if unknown."""


class TypicalRow(TypedDict):
    """A row near the center of its cluster.

    Attributes:
        row: Its number in the data, from 1.
        input: The start of its text, its image's path or its cells, or else "".
    """

    row: int
    input: str


class ClusterSummary(TypedDict):
    """A candidate label.

    Attributes:
        cluster: Its number in the column "cluster", from 1.
        rows: The number of its rows.
        unknown: The fraction of them that are flagged as unknown.
        nearest_label: The label that the model gives to most of them.
        keywords: The words or table cells that distinguish them from the other rows. Images have none.
        typical_rows: Up to three different rows, the most central first.
    """

    cluster: int
    rows: int
    unknown: float
    nearest_label: Label
    keywords: list[str]
    typical_rows: list[TypicalRow]


@dataclass(frozen=True, kw_only=True)
class Discovery(AnnotatedRows):
    """`AnnotatedRows` for all rows of the data, with the candidate labels among them.

    Attributes:
        clusters: The candidate labels, in decreasing order of their number of unknown rows.
    """

    clusters: list[ClusterSummary]
    scan: Scan


def _estimate_variance_ratio(model: Model, dataset: Dataset, row_indices: np.ndarray) -> float:
    """Return the variance within the model's labels, relative to that of the rows at `row_indices`."""
    encoder = model.require_encoder()
    if not isinstance(model.method, SupportsClassVariance) or not encoder.layout.embedding_size:
        return _DEFAULT_VARIANCE_RATIO
    sample = np.sort(np.random.default_rng(0).permutation(row_indices)[:_VARIANCE_SAMPLE_SIZE])
    x = encoder.encode(read_rows(dataset, sample), is_exact=False)
    return model.method.compute_variance_ratio(x) or _DEFAULT_VARIANCE_RATIO


def _cluster_rows(model: Model, dataset: Dataset, scan: Scan, unknown_rate: float, min_size: int) -> list[np.ndarray]:
    from lifelong.curation.clustering import estimate_thresholds, find_clusters  # scikit-learn is slow to import

    row_indices = np.flatnonzero(~scan.summary["is_blank"])
    if len(row_indices) < min_size:
        return []

    def read_features(indices: np.ndarray) -> Tensor:
        return scan.features.read_rows(row_indices[indices])

    summary, estimate_ratio = scan.summary[row_indices], partial(_estimate_variance_ratio, model, dataset, row_indices)
    thresholds = estimate_thresholds(read_features, summary["label_index"], ~summary["is_unknown"], estimate_ratio)
    groups = find_clusters(read_features, summary["in_distribution_score"], thresholds, unknown_rate, min_size)
    return [row_indices[group] for group in groups]


def _rank_by_centrality(scan: Scan, row_indices: np.ndarray) -> np.ndarray:
    """Return those of `row_indices` that have distinct inputs, nearest to their mean first."""
    features = scan.features.read_rows(row_indices)
    ranked = row_indices[(features - features.mean(0)).square().sum(1).argsort(stable=True).numpy()]
    return ranked[np.sort(np.unique(scan.summary["key"][ranked], return_index=True)[1])]


def _summarize_clusters(dataset: Dataset, scan: Scan, clusters: list[np.ndarray]) -> list[ClusterSummary]:
    rng, column_names = np.random.default_rng(0), dataset.schema.table_columns
    samples = [rng.permutation(members)[:_MAX_DESCRIBED_COUNT] for members in clusters]
    reference = rng.permutation(len(scan.summary))[:_MAX_REFERENCE_COUNT]
    row_indices = np.unique(np.concatenate([reference, *samples]))
    rows = read_rows(dataset, row_indices)
    is_unclustered = ~np.isin(reference, np.concatenate(clusters))
    terms = extract_terms(rows, column_names, row_indices.searchsorted(reference[is_unclustered]))

    def count_terms(indices: np.ndarray) -> Counter[str]:
        return Counter(chain.from_iterable(terms[position] for position in row_indices.searchsorted(indices)))

    summaries, reference_counts = [], count_terms(reference)
    for number, (members, sample) in enumerate(zip(clusters, samples, strict=True), 1):
        own = np.intersect1d(reference, members)
        other_counts, other_count = reference_counts - count_terms(own), len(reference) - len(own)
        typical_rows = [
            TypicalRow(row=index + 1, input=describe_row(rows, column_names, int(row_indices.searchsorted(index))))
            for index in _rank_by_centrality(scan, sample)[:_TYPICAL_ROW_COUNT].tolist()
        ]
        summaries.append(
            ClusterSummary(
                cluster=number,
                rows=len(members),
                unknown=float(scan.summary["is_unknown"][members].mean()),
                nearest_label=scan.labels[np.bincount(scan.summary["label_index"][members]).argmax()],
                keywords=rank_keywords(count_terms(sample), len(sample), other_counts, other_count),
                typical_rows=typical_rows,
            )
        )
    return summaries


def discover_labels(
    model: Model, source: Source, selection: ColumnSelection, options: InferenceOptions, min_size: int
) -> Discovery:
    """Cluster the rows of `source` that fit no label."""
    encoder = model.require_encoder()
    if not encoder.schema.problem_type.has_labels:
        raise ConfigError(f"discover finds new labels, so it does not apply to a {encoder.schema.problem_type} model.")
    require_frozen_features(encoder, "discover")
    if min_size < 2:
        raise ConfigError(f"`min_size` must be at least 2, got {min_size}.")
    dataset = open_dataset(model, source, encoder.schema, selection, is_labeled=False)
    scan = scan_rows(model, dataset, options.unknown_rate)
    row_indices = np.arange(len(scan.summary))
    with progress.open_bar("Clustering"):
        clusters = _cluster_rows(model, dataset, scan, options.unknown_rate, min_size)
        summaries = _summarize_clusters(dataset, scan, clusters) if clusters else []
    numbers = np.full(len(row_indices), None)
    for number, members in enumerate(clusters, 1):
        numbers[members] = number
    annotations = scan.get_prediction_columns(row_indices) | {"cluster": numbers.tolist()}
    annotations |= create_label_column(dataset, len(row_indices))
    return Discovery(row_indices=row_indices, annotations=annotations, dataset=dataset, clusters=summaries, scan=scan)
