"""The fingerprints of a dataset's rows, and the pairing of rows with equal fingerprints."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from lifelong.core.row_index import ENTRY_TYPE, LOG_WEIGHT_RESOLUTION, concatenate_entries
from lifelong.data.rows import Rows
from lifelong.data.schema import Schema
from lifelong.data.statistics import ClassKey, get_class_keys

_MULTIPLIER = np.int64(0x2545F4914F6CDD1D)  # any large odd number


@dataclass(frozen=True)
class Fingerprints:
    """The fingerprints of the valid rows of a dataset, in their order."""

    entries: np.ndarray  # (rows,) of ENTRY_TYPE, whose class index refers to `class_keys`
    class_keys: list[ClassKey]
    row_numbers: np.ndarray  # (rows,) the number of each row in the dataset, from 1

    def select(self, row_indices: np.ndarray) -> "Fingerprints":
        return Fingerprints(self.entries[row_indices], self.class_keys, self.row_numbers[row_indices])


def _compute_short_hashes(rows: Rows) -> np.ndarray:
    """Return nonzero 31-bit hashes. They include the inputs, so that an ID or a target alone cannot be guessed."""
    return rows.compute_hashes() % np.uint64(2**31 - 1) + np.uint64(1)


def drop_last_columns(rows: Rows, column_count: int) -> Rows:
    """Return `rows` without their last `column_count` table columns."""
    if rows.numbers is None or not column_count:
        return rows
    end = rows.numbers.shape[1] - column_count
    words = {column: cells for column, cells in rows.words.items() if column < end}
    return replace(rows, numbers=np.ascontiguousarray(rows.numbers[:, :end]), words=words)


def _count_empty_last_cells(rows: Rows, max_count: int) -> np.ndarray:
    counts, is_empty = np.zeros(len(rows), int), np.ones(len(rows), bool)
    for column in range(-1, -1 - max_count, -1):
        assert rows.numbers is not None
        is_empty &= np.isnan(rows.numbers[:, column]) & (rows.words.get(rows.numbers.shape[1] + column, "") == "")
        counts += is_empty
    return counts


@dataclass
class FingerprintCollector:
    """Computes fingerprints from the chunks that another reader consumes, so that the data is parsed once."""

    schema: Schema
    added_column_count: int  # a fingerprint omits those of them that are empty, from the last one
    _entries: list[np.ndarray] = field(default_factory=list)
    _is_valid: list[np.ndarray] = field(default_factory=list)
    _class_indices: dict[ClassKey, int] = field(default_factory=dict)

    def observe_chunks(self, chunks: Iterable[Rows]) -> Iterator[Rows]:
        for chunk in chunks:
            is_valid = ~chunk.is_blank & np.array([target is not None for target in chunk.targets or []], bool)
            self._is_valid.append(is_valid)
            if is_valid.any():
                self._entries.append(self._compute_entries(chunk.select(np.flatnonzero(is_valid).tolist())))
            yield chunk

    def _compute_entries(self, rows: Rows) -> np.ndarray:
        entries = self._compute_trimmed_hashes(rows) if self.added_column_count else self._compute_hashes(rows)
        if rows.weights is not None:
            entries["log_weight"] = (np.log2(rows.weights.clip(2.0**-100, 2.0**100)) * LOG_WEIGHT_RESOLUTION).round()
        indices, class_keys = self._class_indices, get_class_keys(rows, self.schema.is_regression)
        entries["class_index"] = [indices.setdefault(key, len(indices)) for key in class_keys]
        return entries

    def _compute_trimmed_hashes(self, rows: Rows) -> np.ndarray:
        """Hash each row without its trailing empty cells in added columns."""
        entries, empty_counts = np.zeros(len(rows), ENTRY_TYPE), _count_empty_last_cells(rows, self.added_column_count)
        for empty_count in np.unique(empty_counts).tolist():
            row_indices = np.flatnonzero(empty_counts == empty_count)
            trimmed_rows = drop_last_columns(rows.select(row_indices.tolist()), empty_count)
            entries[row_indices] = self._compute_hashes(trimmed_rows)
        return entries

    def _compute_hashes(self, rows: Rows) -> np.ndarray:
        entries, inputs = np.zeros(len(rows), ENTRY_TYPE), replace(rows, targets=None, answers=None)
        entries["key"] = inputs.compute_hashes().view(np.int64)
        if rows.ids:
            has_id = np.array(list(map(bool, rows.ids)))
            entries["identifier"] = np.where(has_id, _compute_short_hashes(replace(inputs, targets=rows.ids)), 0)
        if not self.schema.problem_type.has_labels:
            entries["target"] = _compute_short_hashes(rows)
        return entries

    def get_fingerprints(self) -> Fingerprints:
        row_numbers = np.flatnonzero(np.concatenate(self._is_valid)) + 1
        return Fingerprints(concatenate_entries(self._entries), list(self._class_indices), row_numbers)


def combine_columns(*columns: np.ndarray) -> np.ndarray:
    """Hash integer columns of equal length to one. The first must already be a hash."""
    combined = columns[0].astype(np.int64)
    for column in columns[1:]:
        combined = (combined ^ (combined >> 29)) * _MULTIPLIER + column
    return combined


def rank_occurrences(values: np.ndarray) -> np.ndarray:
    """Return the number of earlier elements that equal each element.

    >>> rank_occurrences(np.array([5, 3, 5, 5])).tolist()
    [0, 0, 1, 2]
    """
    order, ranks = np.argsort(values, kind="stable"), np.empty(len(values), np.int64)
    ranks[order] = np.arange(len(values)) - values[order].searchsorted(values[order])
    return ranks


def pair_equal_values(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pair the k-th occurrence of each hash in `left` with its k-th occurrence in `right`, and return their indices."""
    left, right = (combine_columns(values, rank_occurrences(values)) for values in (left, right))
    return np.intersect1d(left, right, return_indices=True)[1:]


def find_first_equal(values: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Return the index of each value's first occurrence in `candidates`, or -1 if there is none."""
    if not len(candidates):
        return np.full(len(values), -1)
    distinct, first_indices = np.unique(candidates, return_index=True)
    indices = distinct.searchsorted(values).clip(max=len(distinct) - 1)
    return np.where(distinct[indices] == values, first_indices[indices], -1)
