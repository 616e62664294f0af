"""Encoded rows with their targets."""

from typing import NamedTuple

import torch
from torch import Tensor

from lifelong.runtime.device import upload


class Batch(NamedTuple):
    x: Tensor  # (rows, ...)
    y: Tensor  # (rows,): int64 class indices, or float32 regression targets

    def select(self, row_indices: Tensor | slice) -> "Batch":
        return Batch(self.x[row_indices], self.y[row_indices])

    def upload(self, device: torch.device) -> "Batch":
        return Batch(upload(self.x, device), upload(self.y, device))


def concatenate_batches(*batches: Batch) -> Batch:
    return Batch(torch.cat([batch.x for batch in batches]), torch.cat([batch.y for batch in batches]))
