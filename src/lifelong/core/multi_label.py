"""The registry of a model whose rows have any number of labels.

Each label is a class. An entry of the row index refers to a *label set*, so a row is still one entry, and is matched,
corrected and erased as in a classifier.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import compress
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from lifelong.core.fingerprints import find_first_equal, rank_occurrences
from lifelong.core.registry import ClassRegistry
from lifelong.data.label_sets import LabelSet
from lifelong.data.statistics import ClassKey, DatasetStatistics
from lifelong.errors import ConfigError, DataError, format_count
from lifelong.storage.state import create_state_error, saved

type ClassSet = frozenset[int]


@runtime_checkable
class SupportsMultiLabel(Protocol):
    """A method that can learn boolean targets (rows, classes), and then predicts independent probabilities."""

    def get_label_threshold(self) -> float:
        """Return the probability from which a label is predicted."""


def _create_empty_vector() -> Tensor:
    return torch.zeros(0, dtype=torch.int32)


def _pack_sets(class_sets: list[ClassSet]) -> tuple[Tensor, Tensor]:
    """Return the members of all sets in order, and the size of each set."""
    members = [index for class_set in class_sets for index in sorted(class_set)]
    return torch.tensor(members, dtype=torch.int32), torch.tensor(list(map(len, class_sets)), dtype=torch.int32)


def _compute_offsets(sizes: Tensor) -> np.ndarray:
    return np.append(0, sizes.cumsum(0).numpy())


def _hash_sets(members: Tensor, sizes: Tensor) -> np.ndarray:
    """Return a 64-bit hash of each set: the sum of a pseudorandom number for each of its members."""
    class_count = int(members.numpy().max(initial=0)) + 1
    numbers = np.random.default_rng(0).bit_generator.random_raw(class_count).view(np.int64)
    return np.diff(np.append(0, numbers[members.numpy()].cumsum())[_compute_offsets(sizes)])


@dataclass(kw_only=True, eq=False)
class MultiLabelRegistry(ClassRegistry):
    """A set keeps its index. It loses the classes that are removed, so several sets can be equal."""

    total_row_count: int = saved(int)
    set_members: Tensor = saved(_create_empty_vector, training_only=True)  # the class indices of all sets, in order
    set_sizes: Tensor = saved(_create_empty_vector, training_only=True)  # (sets,)
    set_row_counts: Tensor = saved(_create_empty_vector, training_only=True)  # (sets,)

    def validate(self) -> None:
        super().validate()
        members, sizes, row_counts = vectors = self.set_members, self.set_sizes, self.set_row_counts
        if any(vector.ndim != 1 or vector.dtype != torch.int32 or (vector < 0).any() for vector in vectors):
            raise create_state_error("registry.set_members", "the label sets must be non-negative int32 vectors")
        if sizes.shape != row_counts.shape or sizes.sum() != len(members):
            raise create_state_error("registry.set_sizes", "it does not match the members and the row counts")
        if not set(members.unique().tolist()) <= self.labeled_classes.keys():
            raise create_state_error("registry.set_members", "a class does not exist")

    @property
    def row_count(self) -> int:
        return self.total_row_count

    @property
    def target_count(self) -> int:
        return len(self.set_sizes)

    def _read_sets(self, set_indices: np.ndarray | slice = slice(None)) -> list[ClassSet]:
        members, offsets = self.set_members.numpy(), _compute_offsets(self.set_sizes)
        bounds = zip(offsets[:-1][set_indices].tolist(), offsets[1:][set_indices].tolist(), strict=True)
        return [frozenset(members[start:end].tolist()) for start, end in bounds]

    def _add_sets(self, class_sets: list[ClassSet], row_counts: list[int]) -> list[int]:
        """Add rows to these sets, but not to their classes, and return the index of each set."""
        known_hashes, hashes = _hash_sets(self.set_members, self.set_sizes), _hash_sets(*_pack_sets(class_sets))
        is_new = (find_first_equal(hashes, known_hashes) < 0) & (rank_occurrences(hashes) == 0)
        members, sizes = _pack_sets(list(compress(class_sets, is_new)))
        self.set_members, self.set_sizes = torch.cat([self.set_members, members]), torch.cat([self.set_sizes, sizes])
        set_indices = find_first_equal(hashes, np.append(known_hashes, hashes[is_new])).tolist()
        self._add_row_counts(set_indices, row_counts)
        return set_indices

    def _add_row_counts(self, set_indices: list[int], row_counts: list[int]) -> None:
        totals = pad(self.set_row_counts, (0, self.target_count - len(self.set_row_counts)))
        indices, counts = (torch.tensor(values, dtype=torch.int32) for values in (set_indices, row_counts))
        self.set_row_counts = totals.index_add(0, indices, counts)
        self.total_row_count += sum(row_counts)

    def _get_member_sets(self) -> Tensor:
        """Return the index of the set that each element of `set_members` belongs to."""
        return torch.repeat_interleave(self.set_sizes.long())

    def _keep_members(self, is_kept: Tensor) -> None:
        sizes = self._get_member_sets()[is_kept].bincount(minlength=self.target_count)
        self.set_members, self.set_sizes = self.set_members[is_kept], sizes.int()

    def get_target_texts(self, target_indices: np.ndarray) -> list[str | None]:
        texts = [str(entry["label"]) for entry in self.classes]
        return [str(LabelSet(texts[index] for index in class_set)) for class_set in self._read_sets(target_indices)]

    def get_target_task_ids(self) -> list[int]:
        return [0] * self.target_count

    def encode_targets(self, target_indices: np.ndarray) -> Tensor:
        """Return whether each row has each class, as a boolean matrix (rows, classes)."""
        from scipy.sparse import csr_array

        members, offsets = self.set_members.numpy(), _compute_offsets(self.set_sizes)
        matrix = csr_array((np.ones(len(members), bool), members, offsets), (self.target_count, len(self.classes)))
        return torch.from_numpy(matrix[target_indices].toarray())

    def encode_common_targets(self, other: ClassRegistry) -> tuple[np.ndarray, np.ndarray]:
        assert isinstance(other, MultiLabelRegistry)
        successors = super().encode_common_targets(other)[0].tolist()
        class_sets = [frozenset(successors[index] for index in class_set) - {-1} for class_set in self._read_sets()]
        return _hash_sets(*_pack_sets(class_sets)), _hash_sets(other.set_members, other.set_sizes)

    def _add_targets(self, statistics: DatasetStatistics, creates_task: bool) -> dict[ClassKey, int]:
        if not self.classes and not statistics.labels:
            raise DataError("The first rows of a multi-label model must have at least one label, but all have none.")
        class_indices = {str(entry["label"]): index for index, entry in self.active_classes.items()}
        for text, label in statistics.labels.items():
            if text not in class_indices:
                class_indices[text] = self._add_class(label, task_id=0)
        keys, row_counts = list(statistics.class_counts), list(statistics.class_counts.values())
        class_sets = [frozenset(class_indices[str(label)] for label in LabelSet.from_text(text)) for text, _ in keys]
        for class_set, row_count in zip(class_sets, row_counts, strict=True):
            for index in class_set:
                self.classes[index]["row_count"] += row_count
        return dict(zip(keys, self._add_sets(class_sets, row_counts), strict=True))

    def merge_targets(self, other: ClassRegistry, class_mapping: list[int]) -> list[int]:
        assert isinstance(other, MultiLabelRegistry)
        # Two labels of `other` become one if either is a former name here.
        first_indices = find_first_equal(np.array(class_mapping), np.array(class_mapping)).tolist()
        other.require_mergeable_classes({index: first for index, first in enumerate(first_indices) if first != index})
        class_sets = [frozenset(class_mapping[index] for index in class_set) for class_set in other._read_sets()]
        return self._add_sets(class_sets, other.set_row_counts.tolist())

    def _subtract_targets(self, row_counts: Mapping[int, int]) -> None:
        class_row_counts: Counter[int] = Counter()
        for class_set, row_count in zip(
            self._read_sets(np.array(list(row_counts), int)), row_counts.values(), strict=True
        ):
            class_row_counts.update(dict.fromkeys(class_set, row_count))
        self._add_row_counts(list(row_counts), [-row_count for row_count in row_counts.values()])
        self._keep_members(self.set_row_counts[self._get_member_sets()] > 0)  # no erased combination of labels remains
        super()._subtract_targets(class_row_counts)

    def require_mergeable_classes(self, merges: Mapping[int, int]) -> None:
        for source_index, target_index in merges.items():
            merged_indices = [target_index, *(index for index, other in merges.items() if other == target_index)]
            member_sets = self._get_member_sets()[torch.isin(self.set_members, torch.tensor(merged_indices))]
            if not (row_count := int(self.set_row_counts[member_sets.bincount(minlength=self.target_count) > 1].sum())):
                continue
            source, target = (self.classes[index]["label"] for index in (source_index, target_index))
            raise ConfigError(
                f'"{source}" and "{target}" cannot be merged, because the sums would count the '
                f"{format_count(row_count, 'row')} with both labels twice. Learn those rows again with one of the two."
            )

    def remove_class(self, class_index: int, target_index: int | None = None) -> None:
        """Remove a class from every set, or replace it by the class `target_index`. The rows remain."""
        is_member = self.set_members == class_index
        if target_index is None:
            self._keep_members(~is_member)
        else:
            self.set_members = self.set_members.masked_fill(is_member, target_index)
        super().remove_class(class_index, target_index)
