"""A reservoir sample of encoded rows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lifelong.settings import Component
from lifelong.storage.state import saved, transient
from lifelong.training.sampling import sample_reservoir_indices


@dataclass(kw_only=True, eq=False)
class ReplayBuffer(Component):
    columns: list[Tensor] = saved(list, training_only=True)  # inputs, targets, and any further per-row values
    seen_count: int = saved(int)
    _device_columns: list[Tensor] = transient(list)

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    def add_examples(self, capacity: int, *columns: Tensor) -> None:
        """Update the reservoir with new rows."""
        indices = sample_reservoir_indices(len(self), self.seen_count, len(columns[0]), capacity)
        stored_columns = self.columns or [column[:0].cpu() for column in columns]
        self.columns = [torch.cat([old, new.cpu()])[indices] for old, new in zip(stored_columns, columns, strict=True)]
        self.seen_count += len(columns[0])
        self._device_columns = []

    def sample_batch(self, batch_size: int, device: torch.device) -> list[Tensor]:
        """Return the columns of up to `batch_size` random rows, on `device`."""
        self._device_columns = self._device_columns or [column.to(device) for column in self.columns]
        indices = torch.randperm(len(self), device=device)[:batch_size]
        return [column[indices] for column in self._device_columns]

    def forget(self, class_index: int) -> None:
        self.columns = [column[self.columns[1] != class_index] for column in self.columns]
