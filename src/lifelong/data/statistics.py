"""A first pass over labeled data that collects statistics, so that invalid data is rejected before training."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import repeat

import numpy as np

from lifelong.data import limits
from lifelong.data.label_sets import flatten_labels
from lifelong.data.rows import Label, Rows
from lifelong.errors import DataError

_SAMPLE_SIZE = 4096  # rows
_MAX_SHORT_ARRAY_SIZE = 32

type ClassKey = tuple[str, str | None]
"""The text of a label or a `LabelSet` in the file ("" in regression), and its task name."""


def get_class_keys(rows: Rows, is_regression: bool) -> list[ClassKey]:
    """Return the class key of each row."""
    label_texts = [""] * len(rows) if is_regression else map(str, rows.targets or [])
    return list(zip(label_texts, rows.tasks or repeat(None), strict=False))


def filter_valid_rows(chunks: Iterable[Rows]) -> Iterator[Rows]:
    """Yield the rows that have both an input and a target, omitting chunks that have none."""
    for rows in chunks:
        assert rows.targets is not None
        has_target = np.array([target is not None for target in rows.targets], bool)
        if indices := np.flatnonzero(has_target & ~rows.is_blank).tolist():
            yield rows.select(indices)


@dataclass
class DatasetStatistics:
    """Counts, digests and samples of a dataset's valid rows, and counts of the skipped rows."""

    row_count: int = 0
    missing_label_count: int = 0
    missing_input_count: int = 0
    labels: dict[str, Label] = field(default_factory=dict)  # keyed by text, in order of appearance
    class_counts: Counter[ClassKey] = field(default_factory=Counter)
    digest: str = ""  # independent of the row order
    ordered_digest: str = ""  # dependent on the row order
    table_sample: np.ndarray | None = None  # (rows, columns), including each column's minimum and maximum
    target_sample: np.ndarray | None = None  # (rows,) regression targets
    short_arrays: np.ndarray | None = None  # the first chunk of arrays that have as few elements as a table row


def scan_dataset(chunks: Iterable[Rows], is_regression: bool) -> DatasetStatistics:
    """Read all `chunks` once, in bounded memory, and return their statistics."""
    statistics, checksum = DatasetStatistics(), 0
    sample_hashes = np.empty(0, np.uint64)  # bottom-k sampling by hash is independent of the row order
    sample: list[np.ndarray] = []
    extremes: list[np.ndarray] = []
    for chunk in chunks:
        assert chunk.targets is not None
        is_unlabeled = np.array([target is None for target in chunk.targets])
        statistics.missing_label_count += int(is_unlabeled.sum())
        statistics.missing_input_count += int((chunk.is_blank & ~is_unlabeled).sum())
        for rows in filter_valid_rows([chunk]):
            assert rows.targets is not None
            hashes = rows.compute_hashes()
            checksum += sum(hashes.tolist())
            statistics.ordered_digest = hashlib.sha256(
                statistics.ordered_digest.encode() + hashes.tobytes()
            ).hexdigest()
            if not statistics.row_count and rows.arrays is not None and rows.arrays[0].size <= _MAX_SHORT_ARRAY_SIZE:
                statistics.short_arrays = rows.arrays
            statistics.row_count += len(rows)
            labels = [""] * len(rows) if is_regression else flatten_labels(rows.targets)
            statistics.class_counts.update(get_class_keys(rows, is_regression))
            statistics.labels.update({str(label): label for label in labels if str(label) not in statistics.labels})
            if len(statistics.labels) > limits.MAX_LABEL_COUNT:
                raise DataError(
                    f"The data exceeds the limit of {limits.MAX_LABEL_COUNT:,} labels. "
                    "Check that `label` selects the correct column."
                )
            numbers = np.empty((len(rows), 0)) if rows.numbers is None else rows.numbers
            values = np.column_stack([numbers, rows.targets if is_regression else np.zeros(len(rows))])
            sample_hashes = np.concatenate([sample_hashes, hashes])
            kept_indices = sample_hashes.argsort()[:_SAMPLE_SIZE]
            sample_hashes, sample = sample_hashes[kept_indices], [np.concatenate([*sample, values])[kept_indices]]
            candidates = np.vstack([*extremes, numbers])
            extremes = [np.fmin.reduce(candidates), np.fmax.reduce(candidates)]
    if statistics.row_count:
        statistics.digest = hashlib.sha256(f"{statistics.row_count} {checksum}".encode()).hexdigest()[:32]
        statistics.table_sample, statistics.target_sample = sample[0][:, :-1], sample[0][:, -1]
        if statistics.row_count > _SAMPLE_SIZE:
            statistics.table_sample = np.vstack([statistics.table_sample, *extremes])
    return statistics
