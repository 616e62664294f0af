"""Row weights, and their exponential decay with a half-life.

The row index stores each row's weight as a rounded logarithm, to which the decay before its arrival is added. Its
current weight follows from that and the total decay, so it can be subtracted without being given again.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from lifelong.core.row_index import LOG_WEIGHT_RESOLUTION, RowIndex
from lifelong.training.batch import Batch


@runtime_checkable
class SupportsWeights(Protocol):
    """Sums over rows with real weights, which `weight` and `half_life` require."""

    half_life: int | None

    def add_weighted_batches(self, batches: Iterable[tuple[Batch, Tensor]]) -> None:
        """Add the rows of one increment with their float64 weights (rows,), or subtract them if those are negative."""

    def scale_weights(self, factor: float) -> None:
        """Multiply the weight of every learned row."""


def assign_log_weights(index: RowIndex, method: SupportsWeights, log_weights: np.ndarray, is_first: bool) -> np.ndarray:
    """Return the stored log weights of new rows, in order of arrival, and decay the method's rows by their number."""
    if is_first:  # the solver reads a weight of 1 as one row's worth of evidence
        index.weight_exponent = round(math.log2(np.exp2(log_weights / LOG_WEIGHT_RESOLUTION).mean()))
    decays = index.decay + np.arange(1, len(log_weights) + 1) / (method.half_life or math.inf)
    if method.half_life:
        method.scale_weights(2 ** float(index.decay - decays[-1]))
        index.decay = float(decays[-1])
    stored = log_weights + ((decays - index.weight_exponent) * LOG_WEIGHT_RESOLUTION).round().astype(np.int64)
    index.is_weighted |= bool(method.half_life or stored.any())
    return stored


def add_weighted_batches(
    index: RowIndex, method: SupportsWeights, batches: Iterable[Batch], log_weights: np.ndarray, sign: int = 1
) -> None:
    """Add rows with their current weights, or subtract them. `log_weights` has the stored value of each."""
    weights = torch.from_numpy(sign * np.exp2(log_weights / LOG_WEIGHT_RESOLUTION - index.decay))

    def attach_weights() -> Iterator[tuple[Batch, Tensor]]:
        start = 0
        for batch in batches:
            yield batch, weights[start : start + len(batch.x)]
            start += len(batch.x)

    method.add_weighted_batches(attach_weights())
