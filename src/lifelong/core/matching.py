"""Which rows of a dataset a model already has, and under which label.

A row is identified by its inputs and, if both sides have one, its ID. Without an ID, equal table rows may be separate
observations, so they are paired one to one, and only with evidence.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lifelong.core.datasets import ValidatedDataset
from lifelong.core.fingerprints import Fingerprints, combine_columns, find_first_equal, pair_equal_values
from lifelong.core.model import Model
from lifelong.core.reexports import find_reexported_rows, has_precise_numbers

_MAX_TABLE_CONFLICT_FRACTION = 0.05  # above it, equal table rows with different labels are ordinary noise


class LearnPlan(NamedTuple):
    """What learning a dataset adds to a model, and what it replaces."""

    row_indices: np.ndarray  # of the rows to learn: new and corrected ones
    is_new: np.ndarray  # (rows,) bool; true if the row is neither known nor a correction
    stale_entries: np.ndarray  # learned under a label that the dataset corrects
    stale_positions: np.ndarray
    stale_row_indices: np.ndarray  # for each stale entry, a row with its inputs
    moved_count: int  # of the rows to learn that replace a stale entry
    coincident_count: int  # of the new table rows that equal a learned row


@dataclass
class RowMatcher:
    """Pairs the rows of a dataset with stored entries. Each call considers only those that are still unpaired."""

    rows: np.ndarray
    row_labels: np.ndarray  # integer codes, which are comparable with `stored_labels`
    stored: np.ndarray
    stored_labels: np.ndarray

    def __post_init__(self) -> None:
        self.is_row_paired = np.zeros(len(self.rows), bool)
        self.partner_indices = np.full(len(self.stored), -1)  # the row of each stored entry

    def _iterate_candidates(
        self, use_label: bool, may_lack_id: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]]:
        """Yield masks and hashes of rows and entries: with equal IDs, and then where either side has no ID."""
        sides = (self.rows, self.row_labels), (self.stored, self.stored_labels)
        hashes = [combine_columns(entries["key"], labels) if use_label else entries["key"] for entries, labels in sides]
        row_ids, stored_ids = self.rows["identifier"], self.stored["identifier"]
        yield row_ids != 0, combine_columns(hashes[0], row_ids), stored_ids != 0, combine_columns(hashes[1], stored_ids)
        yield may_lack_id, hashes[0], stored_ids == 0, hashes[1]
        yield may_lack_id & (row_ids == 0), hashes[0], stored_ids != 0, hashes[1]

    def pair_once(self, use_label: bool, may_lack_id: np.ndarray) -> None:
        """Pair each row with at most one entry. Only the rows in `may_lack_id` are paired without equal IDs."""
        for row_mask, row_hashes, stored_mask, stored_hashes in self._iterate_candidates(use_label, may_lack_id):
            row_indices = np.flatnonzero(row_mask & ~self.is_row_paired)
            stored_indices = np.flatnonzero(stored_mask & (self.partner_indices < 0))
            left, right = pair_equal_values(row_hashes[row_indices], stored_hashes[stored_indices])
            self.is_row_paired[row_indices[left]], self.partner_indices[stored_indices[right]] = True, row_indices[left]

    def find_rows(self, use_label: bool, may_lack_id: np.ndarray) -> np.ndarray:
        """Return a matching row for every entry, or -1, whether or not either is paired."""
        found_indices = np.full(len(self.stored), -1)
        for row_mask, row_hashes, stored_mask, stored_hashes in self._iterate_candidates(use_label, may_lack_id):
            row_indices = np.flatnonzero(row_mask)
            matches = np.append(row_indices, -1)[find_first_equal(stored_hashes, row_hashes[row_indices])]
            found_indices = np.where(stored_mask & (found_indices < 0), matches, found_indices)
        return found_indices


def encode_labels(model: Model, data: ValidatedDataset, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return integer codes of the dataset's labels or targets, and of those of the model's `entries`."""
    fingerprints = data.fingerprints
    if not data.dataset.schema.problem_type.has_labels:
        return fingerprints.entries["target"], entries["target"]
    codes: dict[str, int] = {}
    row_codes = np.array([codes.setdefault(text, len(codes)) for text, _ in fingerprints.class_keys])
    target_indices, inverse_indices = np.unique(entries["class_index"], return_inverse=True)
    texts = model.registry.get_target_texts(target_indices)
    class_codes = np.array([-1 if text is None else codes.setdefault(text, len(codes)) for text in texts], int)
    return row_codes[fingerprints.entries["class_index"]], class_codes[inverse_indices]


def create_matcher(model: Model, data: ValidatedDataset, stored: np.ndarray) -> RowMatcher:
    row_labels, stored_labels = encode_labels(model, data, stored)
    rows, texts = data.fingerprints.entries, np.array([text for text, _ in data.fingerprints.class_keys], object)
    for text, class_index in model.registry.split_labels.items():  # the label of a parent agrees with any child's
        child_indices = np.flatnonzero(np.isin(stored["class_index"], model.registry.get_child_indices(class_index)))
        matches = find_first_equal(rows["key"], stored["key"][child_indices])
        is_refined = (matches >= 0) & (texts == text)[rows["class_index"]]
        child_positions = matches[is_refined]  # mypy's time is exponential in the depth of nested indexing
        entry_indices = child_indices[child_positions]
        row_labels[is_refined] = stored_labels[entry_indices]
    return RowMatcher(data.fingerprints.entries, row_labels, stored, stored_labels)


def find_comparable_rows(model: Model, data: ValidatedDataset, matcher: RowMatcher) -> np.ndarray:
    """Return which rows are the same observation as an entry with equal inputs, where an ID is missing."""
    schema, rows, stored = data.dataset.schema, matcher.rows, matcher.stored
    if not data.may_coincide or not len(stored) or (rows["identifier"].all() and stored["identifier"].all()):
        return np.ones(len(rows), bool)
    short_arrays = data.statistics.short_arrays
    numbers = data.statistics.table_sample if short_arrays is None else short_arrays
    assert numbers is not None
    has_unique_inputs = short_arrays is None and len(schema.inputs) > len(schema.table_columns)
    is_precise = has_unique_inputs or has_precise_numbers(numbers)
    learned = model.row_index.read_entries()
    row_labels, learned_labels = encode_labels(model, data, learned)
    return find_reexported_rows(learned, learned_labels, rows["key"], row_labels, is_precise)


def _find_current_answers(stored: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return which entries (latest first) count as known. A replaced answer does only beside its replacement."""
    is_latest = stored["dataset_id"] == stored["dataset_id"][find_first_equal(stored["key"], stored["key"])]
    return is_latest | np.isin(stored["key"], stored["key"][is_latest & np.isin(stored["target"], rows["target"])])


def plan_learning(model: Model, data: ValidatedDataset, allow_duplicates: bool) -> LearnPlan:
    """Decide for each row whether it is new, known, or a correction."""
    rows, schema = data.fingerprints.entries, data.dataset.schema
    stored, positions = model.row_index.find_entries(rows["key"][: 0 if allow_duplicates else None])
    if schema.is_generation:
        is_current = _find_current_answers(stored, rows)
        stored, positions = stored[is_current], positions[is_current]
    matcher = create_matcher(model, data, stored)
    is_comparable = find_comparable_rows(model, data, matcher)
    matcher.pair_once(True, is_comparable)
    is_row_known, is_entry_confirmed = matcher.is_row_paired.copy(), matcher.partner_indices >= 0
    # One input can have several numbers or answers, so only an ID makes another one a correction.
    is_correctable = is_comparable & schema.problem_type.has_labels
    matcher.pair_once(False, is_correctable)
    stale_rows = np.where(is_entry_confirmed, -1, matcher.partner_indices)
    # Further copies of an identified row are stale too, unless the dataset still gives it their label.
    is_identified = is_correctable & (not data.may_coincide)
    is_obsolete = (matcher.partner_indices < 0) & (matcher.find_rows(True, is_identified) < 0)
    stale_rows = np.where(is_obsolete, matcher.find_rows(False, is_identified), stale_rows)
    is_stale = stale_rows >= 0
    return LearnPlan(
        row_indices=np.flatnonzero(~is_row_known),
        is_new=~matcher.is_row_paired,
        stale_entries=stored[is_stale],
        stale_positions=positions[is_stale],
        stale_row_indices=stale_rows[is_stale],
        moved_count=int((matcher.is_row_paired & ~is_row_known).sum()),
        coincident_count=int((~is_comparable & ~matcher.is_row_paired & np.isin(rows["key"], stored["key"])).sum()),
    )


def find_conflicts(fingerprints: Fingerprints, is_table: bool) -> np.ndarray:
    """Return two row indices (conflicts, 2) for each input that a classification dataset has under several labels."""
    entries = fingerprints.entries
    identities = combine_columns(entries["key"], entries["identifier"])
    first_indices = find_first_equal(identities, identities)
    other_indices = np.flatnonzero(entries["class_index"] != entries["class_index"][first_indices])
    first_indices, selected = np.unique(first_indices[other_indices], return_index=True)
    pairs = np.column_stack([first_indices, other_indices[selected]])
    if is_table and len(other_indices) > max(3, _MAX_TABLE_CONFLICT_FRACTION * len(entries)):
        has_identifier = entries["identifier"][first_indices] != 0
        return pairs[has_identifier]
    return pairs
