"""The fingerprints of the rows that a model has learned.

They are stored in immutable segments that are sorted by key. An update writes only the segments that it changes, and
versions share the others.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor

from lifelong.storage.state import Stateful, create_state_error, saved

ENTRY_TYPE = np.dtype(
    [
        ("key", np.int64),  # a hash of the row's inputs and task name
        ("identifier", np.int32),  # a hash of those and its ID, or 0 if it has none
        ("target", np.int32),  # a hash of those and its number or answer, or 0 in classification
        ("class_index", np.int32),  # the target index; see `ClassRegistry`
        ("dataset_id", np.int32),
        ("log_weight", np.int32),  # see `core.weighting`
    ]
)
LOG_WEIGHT_RESOLUTION = 256  # steps per doubling, so a weight is rounded by at most 0.14%
_MAX_SEGMENT_SIZE = 1 << 17  # rows; it bounds what one correction rewrites
_MIN_SEGMENT_SIZE = 1 << 12  # a smaller segment absorbs the next one


class Segment(TypedDict):
    """Entries by column. A column has the narrowest type that holds it, and is omitted if it is all zeros."""

    key: Tensor
    identifier: NotRequired[Tensor]
    target: NotRequired[Tensor]
    class_index: NotRequired[Tensor]
    dataset_id: NotRequired[Tensor]
    log_weight: NotRequired[Tensor]


class ForgottenClass(TypedDict):
    """The encrypted sums and entries of a forgotten class; see `core.forgotten`."""

    class_index: int
    tags: Tensor  # (rows,) int64
    wrapped_keys: Tensor  # (rows,) int64
    ciphertext: Tensor  # (bytes,) uint8


def pack_entries(entries: np.ndarray) -> Segment:
    entries = entries[np.argsort(entries["key"], kind="stable")]
    segment = Segment(key=torch.from_numpy(entries["key"].copy()))
    for name in ("identifier", "target", "class_index", "dataset_id", "log_weight"):
        if (column := entries[name]).any():
            dtype = np.min_scalar_type(min(int(column.min()), -int(column.max()) - 1))
            segment[name] = torch.from_numpy(column.astype(dtype))
    return segment


def unpack_entries(segment: Segment, positions: np.ndarray | slice = slice(None)) -> np.ndarray:
    entries = np.zeros(len(segment["key"].numpy()[positions]), ENTRY_TYPE)
    for name in ("key", "identifier", "target", "class_index", "dataset_id", "log_weight"):
        if name in segment:
            entries[name] = segment[name].numpy()[positions]
    return entries


def concatenate_entries(parts: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0, ENTRY_TYPE), *parts])


@dataclass(kw_only=True, eq=False)
class RowIndex(Stateful):
    """One entry of `ENTRY_TYPE` for each learned row. A position counts entries through all segments."""

    segments: list[Segment] = saved(list, training_only=True)
    forgotten_classes: list[ForgottenClass] = saved(list, training_only=True)
    is_weighted: bool = saved(bool)  # whether any row has had a weight other than 1
    weight_exponent: int = saved(int)  # given weights are divided by 2 to this power, the first dataset's mean weight
    decay: float = saved(float)  # the number of half-lives that have passed

    def validate(self, class_count: int) -> None:
        """Raise `ModelFormatError` unless each segment has integer vectors of one length, and valid class indices."""
        for index, segment in enumerate(self.segments):
            shape, dtypes = (segment["key"].numel(),), (torch.int8, torch.int16, torch.int32, torch.int64)
            if not all(isinstance(c, Tensor) and c.shape == shape and c.dtype in dtypes for c in segment.values()):
                raise create_state_error(f"row_index.segments.{index}", "the columns must be equal integer vectors")
            indices = segment.get("class_index", torch.zeros(1))
            if not len(indices) or indices.min() < 0 or int(indices.max()) >= class_count:
                raise create_state_error(f"row_index.segments.{index}", "a class index is out of range")

    def read_entries(self) -> np.ndarray:
        """Return all entries, in the order of their positions."""
        return concatenate_entries(list(map(unpack_entries, self.segments)))

    def find_entries(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the entries that have one of `keys`, latest dataset first, and their positions."""
        keys, offset, parts, positions = np.unique(keys), 0, [], [np.zeros(0, np.int64)]
        for segment in self.segments:
            stored_keys = segment["key"].numpy()
            starts = stored_keys.searchsorted(keys)
            counts = stored_keys.searchsorted(keys, "right") - starts
            indices = np.repeat(starts - counts.cumsum() + counts, counts) + np.arange(counts.sum())
            parts.append(unpack_entries(segment, indices))
            positions.append(indices + offset)
            offset += len(stored_keys)
        entries = concatenate_entries(parts)
        order = np.argsort(-entries["dataset_id"], kind="stable")
        return entries[order], np.concatenate(positions)[order]

    def add_entries(self, entries: np.ndarray) -> None:
        """Append `entries`. Segments of similar size are merged, so each row is rewritten only a few times."""
        segments = list(self.segments)
        for start in range(0, len(entries), _MAX_SEGMENT_SIZE):
            added = entries[start : start + _MAX_SEGMENT_SIZE]
            while segments and len(segments[-1]["key"]) <= min(
                max(len(added), _MIN_SEGMENT_SIZE), _MAX_SEGMENT_SIZE - len(added)
            ):
                added = concatenate_entries([unpack_entries(segments.pop()), added])
            segments.append(pack_entries(added))
        self.segments = segments

    def remove_entries(self, positions: np.ndarray) -> None:
        offset, segments = 0, []
        for segment in self.segments:
            size = len(segment["key"])
            indices = positions[(positions >= offset) & (positions < offset + size)] - offset
            if len(indices) < size:
                segments.append(pack_entries(np.delete(unpack_entries(segment), indices)) if len(indices) else segment)
            offset += size
        self.segments = segments

    def map_classes(self, function: Callable[[np.ndarray], np.ndarray]) -> None:
        """Replace the class indices of all entries by the result of `function` on them."""
        segments = []
        for segment in self.segments:
            entries = unpack_entries(segment)
            entries["class_index"] = function(entries["class_index"])
            segments.append(pack_entries(entries))
        self.segments = segments
