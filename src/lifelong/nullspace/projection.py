"""Multiplication of an update by I − B Bᵀ."""

import torch
from torch import Tensor


class LayerProjection:
    """Projects updates (outputs, columns) that are zero outside `columns`, and returns the result in those columns.

    It selects the cheapest of three forms: the basis, the null space's basis, or a dense matrix. Without
    `allow_low_rank` it is always dense.
    """

    def __init__(self, basis: Tensor, columns: Tensor, allow_low_rank: bool = True) -> None:
        input_count, rank = basis.shape
        self.factor = basis[columns]
        self.dense: Tensor | None = None
        is_orthonormal = torch.allclose(basis.square().sum(0), basis.new_ones(()), atol=1e-4)
        self.uses_null_basis = allow_low_rank and is_orthonormal and input_count - rank < min(rank, len(columns) / 2)
        if self.uses_null_basis:
            self.factor = torch.linalg.qr(basis, mode="complete").Q[columns, rank:]
        elif not allow_low_rank or rank >= len(columns) / 2:
            self.dense = torch.eye(len(columns), dtype=basis.dtype, device=basis.device) - self.factor @ self.factor.T

    def project(self, update: Tensor) -> Tensor:
        if self.dense is not None:
            return update @ self.dense
        if self.uses_null_basis:
            return update @ self.factor @ self.factor.T
        return torch.addmm(update, update @ self.factor, self.factor.T, alpha=-1)


def compute_inactive_update(update: Tensor, basis: Tensor, columns: Tensor) -> Tensor:
    """Return the part of the projected `update` (outputs, columns) outside `columns`, as (outputs, inputs)."""
    return (-(update @ basis[columns]) @ basis.T).index_fill_(1, columns, 0)
