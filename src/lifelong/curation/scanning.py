"""One pass over a dataset, which keeps a few numbers and the features of each row."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lifelong import progress
from lifelong.core.fingerprints import FingerprintCollector
from lifelong.core.inference import ScoredChunk, score_rows
from lifelong.core.model import Model
from lifelong.core.results import Predictions
from lifelong.curation.features import FeatureStore
from lifelong.data.annotations import MARKER_COLUMN
from lifelong.data.dataset import Dataset
from lifelong.data.rows import Label, Rows
from lifelong.data.source import align_chunks
from lifelong.errors import DataError

_CHUNK_SIZE = 1024  # rows
_SUMMARY_TYPE = np.dtype(
    [
        ("key", np.int64),  # the hash of the inputs, as in the row index
        ("is_blank", bool),
        ("has_label", bool),
        ("is_unknown", bool),
        ("in_distribution_score", np.float32),
        ("label_index", np.int32),  # of the most probable label
        ("confidence", np.float32),
        ("margin", np.float32),  # 0 on a decision boundary, and 1 far from all
    ]
)


def validate_rows(dataset: Dataset) -> int:
    """Return the number of rows. It raises `DataError` for an invalid row, or for none, before any is encoded."""
    with progress.open_bar("Reading"):
        row_count = sum(map(len, dataset))
    if not row_count:
        raise DataError(f"{dataset.source.name} has no rows.")
    return row_count


def iter_rows(dataset: Dataset, description: str, row_count: int) -> Iterator[Rows]:
    """Parse `dataset` in chunks under a progress bar."""
    with progress.open_bar(description, row_count) as advance:
        for rows in map(dataset.parse_chunk, align_chunks(dataset.iter_chunks(), 1, _CHUNK_SIZE)):
            yield rows
            advance(len(rows))


def _compute_keys(model: Model, rows: Rows) -> np.ndarray:
    """Return the key of each row that is not blank."""
    collector = FingerprintCollector(model.require_encoder().schema, model.added_column_count)
    next(collector.observe_chunks([replace(rows, targets=[""] * len(rows))]))
    return collector.get_fingerprints().entries["key"]


def compute_margins(predictions: Predictions) -> np.ndarray:
    """Return the gap between the two highest probabilities or, with several labels a row, from the threshold."""
    if predictions.label_separator:
        return 2 * np.abs(predictions.values - predictions.label_threshold).min(1)
    second, first = np.partition(np.pad(predictions.values, [(0, 0), (1, 0)]), -2, 1)[:, -2:].T
    return first - second


def _summarize_chunk(model: Model, chunk: ScoredChunk) -> np.ndarray:
    rows, predictions, summary = chunk.rows, chunk.predictions, np.zeros(len(chunk.rows), _SUMMARY_TYPE)
    summary["key"][~rows.is_blank], summary["is_blank"] = _compute_keys(model, rows), rows.is_blank
    summary["has_label"] = [target is not None for target in rows.targets] if rows.targets else False
    summary["is_unknown"], summary["in_distribution_score"] = predictions.unknown, predictions.in_distribution_scores
    summary["label_index"], summary["confidence"] = predictions.values.argmax(1), predictions.confidence
    summary["margin"] = compute_margins(predictions)
    return summary


@dataclass(frozen=True)
class Scan:
    """What a model makes of each row of a dataset."""

    summary: np.ndarray  # (rows,) of _SUMMARY_TYPE
    features: FeatureStore
    labels: list[Label]

    def get_prediction_columns(self, row_indices: np.ndarray) -> dict[str, list[Any]]:
        summary = self.summary[row_indices]
        return {
            MARKER_COLUMN: [self.labels[index] for index in summary["label_index"].tolist()],
            "confidence": summary["confidence"].astype(float).round(4).tolist(),
            "unknown": summary["is_unknown"].tolist(),
        }


def scan_rows(model: Model, dataset: Dataset, unknown_rate: float) -> Scan:
    """Encode and predict every row of `dataset`."""
    row_count = validate_rows(dataset)
    features, summaries = FeatureStore(model.require_encoder(), row_count), []
    for rows in iter_rows(dataset, "Scoring", row_count):
        chunk = score_rows(model, rows, unknown_rate)
        features.add_rows(chunk.x)
        summaries.append(_summarize_chunk(model, chunk))
    return Scan(np.concatenate(summaries), features, list(model.registry.labels.values()))
