"""Performance vectors: the score of a minimum on each row of the reservoir."""

from collections.abc import Callable

import torch
from torch import Tensor

type Criterion = Callable[[Tensor, Tensor, Tensor, float | Tensor], Tensor]
"""Maps a minimum's outputs (rows, its classes), its class indices, the targets and a tolerance to scores (rows,).

The tolerance is the largest regression error that counts as correct. In generation the outputs are token losses, the
targets are zero, and each row has its own tolerance.
"""


def compute_hits(outputs: Tensor, class_indices: Tensor, y: Tensor, tolerance: float | Tensor) -> Tensor:
    """Return 1 for each correct prediction, and 0 otherwise."""
    if y.is_floating_point():
        return ((outputs[:, 0] - y).abs() <= tolerance).float()
    return (class_indices[outputs.argmax(1)] == y).float()


def compute_correctness(outputs: Tensor, class_indices: Tensor, y: Tensor, tolerance: float | Tensor) -> Tensor:
    """Return the hits minus chance level, which makes different tasks orthogonal even if they share labels."""
    chance = torch.isin(y, class_indices) / len(class_indices) if len(class_indices) > 1 else 0
    return compute_hits(outputs, class_indices, y, tolerance) - chance


def compute_errors(outputs: Tensor, class_indices: Tensor, y: Tensor, tolerance: float | Tensor) -> Tensor:
    """Return the 0/1 error of the paper's regression study."""
    return 1 - compute_hits(outputs, class_indices, y, tolerance)


def compute_losses(outputs: Tensor, class_indices: Tensor, y: Tensor, tolerance: float | Tensor) -> Tensor:
    """Return the cross-entropy of the paper's algorithm, or the squared error."""
    if y.is_floating_point():
        return (outputs[:, 0] - y).square()
    return -(outputs * (class_indices == y[:, None])).sum(1).clamp(min=1e-6).log()


CRITERIA: dict[str, Criterion] = {"correctness": compute_correctness, "error": compute_errors, "loss": compute_losses}
