"""Row sampling: the batches of a training run, and reservoir samples of a stream."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class BatchSchedule:
    """Splits the rows into consecutive windows, each of which is trained for all epochs before the next."""

    row_count: int
    window_size: int
    epoch_count: int
    batch_size: int
    seed: int

    @cached_property
    def windows(self) -> list[range]:
        window_count = max(1, round(self.row_count / self.window_size))
        boundaries = (self.row_count * index // window_count for index in range(window_count + 1))
        return [range(start, stop) for start, stop in pairwise(boundaries)]

    def _count_batches(self, window: range) -> int:
        return math.ceil(len(window) / self.batch_size)

    @cached_property
    def _cumulative_step_counts(self) -> list[int]:
        return list(accumulate(self.epoch_count * self._count_batches(window) for window in self.windows))

    @property
    def step_count(self) -> int:
        return self._cumulative_step_counts[-1]

    def get_window(self, step: int) -> range:
        """Return the window that `step` samples from."""
        return self.windows[bisect_right(self._cumulative_step_counts, step)]

    def get_completed_window(self, step: int) -> range | None:
        """Return the window whose last step is `step`, if any."""
        index = bisect_right(self._cumulative_step_counts, step)
        return self.windows[index] if self._cumulative_step_counts[index] == step + 1 else None

    def is_milestone(self, step: int, milestone_count: int, start_fraction: float = 0.0) -> bool:
        """Return whether `step` ends one of `milestone_count` equal intervals between `start_fraction` and the end."""
        skipped_count = int(self.step_count * start_fraction)
        offset, span = step - skipped_count, self.step_count - skipped_count
        return offset >= 0 and (offset + 1) * milestone_count // span > offset * milestone_count // span

    def iterate_batches(self, device: torch.device | str = "cpu") -> Iterator[Tensor]:
        """Yield the row indices of each step. The batches of an epoch differ in size by at most one."""
        generator = torch.Generator().manual_seed(self.seed)
        for window in self.windows:
            for _ in range(self.epoch_count):
                permutation = window.start + torch.randperm(len(window), generator=generator)
                yield from permutation.to(device, non_blocking=True).tensor_split(self._count_batches(window))


def sample_reservoir_indices(stored_count: int, seen_count: int, new_count: int, capacity: int) -> Tensor:
    """Update a uniform reservoir sample (Vitter's Algorithm R) that has seen `seen_count` rows.

    Returns at most `capacity` indices into the stored rows followed by the new rows.
    """
    appended_count = max(0, min(new_count, capacity - stored_count))
    indices = torch.arange(stored_count + appended_count)
    candidates = torch.arange(appended_count, new_count)
    positions = (torch.rand(len(candidates), dtype=torch.float64) * (seen_count + candidates + 1)).long()
    is_accepted = positions < capacity
    # Of several candidates for one position, the latest has the largest index and replaces the others.
    return indices.scatter_reduce(0, positions[is_accepted], stored_count + candidates[is_accepted], "amax")


def sample_uniform_indices(row_count: int, max_count: int) -> Tensor:
    """Return the indices of a uniform sample of at most `max_count` rows."""
    return sample_reservoir_indices(0, 0, row_count, max_count)
