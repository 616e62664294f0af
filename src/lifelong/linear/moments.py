"""Exact running sums over integer features: counts and sums per class, and one shared Gram matrix.

The first row with a real weight converts all of them to float64, in which subtraction is exact up to rounding.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import pad

from lifelong.runtime.device import cpu_supports
from lifelong.storage.state import Stateful, Tree, create_state_error, saved

_BLOCK_SIZE = 256  # rows of the Gram matrix per stored block; a block spans from the diagonal to the last column
_MAX_EXACT_TERMS = 1024  # 1024 · 127² < 2²⁴, so float32 sums this many products without rounding
_MAX_INT32_DIAGONAL = 2_000_000_000  # leaves a margin to 2³¹ for subtracted rows that were rounded differently
_MIN_TOTAL_WEIGHT = 1e-9  # a class with less has decayed, or holds only the rounding error of a subtraction


def _compute_gram_blocks(x: Tensor) -> Iterator[Tensor]:
    """Yield the int32 blocks of xᵀx, for an int8 matrix (rows, features) with fewer than 100,000 rows."""
    starts = range(0, x.shape[1], _BLOCK_SIZE)
    if x.is_cpu and cpu_supports("avx512_vnni") and len(x) > 1:
        columns = x.T.contiguous()
        return (torch._int_mm(columns[start : start + _BLOCK_SIZE], columns[start:].T) for start in starts)
    parts = x.float().split(_MAX_EXACT_TERMS)
    return (
        reduce(Tensor.add_, ((part[:, start : start + _BLOCK_SIZE].T @ part[:, start:]).int() for part in parts))
        for start in starts
    )


def _add_sums(total: Tensor, delta: Tensor, sign: int = 1) -> Tensor:
    """Return `total + sign * delta` as int32 if it fits, and as int64 otherwise. Weighted sums are float64."""
    if total.is_floating_point() or delta.is_floating_point():
        return total.to(torch.float64, copy=True).add_(delta, alpha=sign)
    result = total.to(torch.int64, copy=True).add_(delta, alpha=sign)
    fits_int32 = not result.numel() or max(map(abs, result.aminmax())) < 2**31
    return result.int() if fits_int32 else result


@dataclass(kw_only=True, eq=False)
class Moments(Stateful):
    feature_count: int
    term_count: int = 0  # further features after those, which have sums but are not in the Gram matrix
    device: torch.device = torch.device("cpu")  # for the Gram product and the scatter; the sums stay on the CPU
    counts: Tensor = saved(lambda: torch.zeros(0, dtype=torch.int64))  # (classes,)
    sums: Tensor = saved(training_only=True)  # (classes, features + terms)
    gram_blocks: list[Tensor] = saved(list, training_only=True)  # the upper triangle of Σ x xᵀ

    def __post_init__(self) -> None:
        self.sums = torch.zeros(0, self.feature_count + self.term_count, dtype=torch.int32)
        self._block_starts = range(0, self.feature_count, _BLOCK_SIZE)

    def load_state_dict(self, state: Tree, is_checkpoint: bool = False, path: str = "state") -> None:
        super().load_state_dict(state, is_checkpoint, path)
        width, tensors = self.feature_count, [self.counts, self.sums, *self.gram_blocks]
        block_shapes = [(min(_BLOCK_SIZE, width - start), width - start) for start in self._block_starts]
        if not self.gram_blocks:  # it is empty, or has been exported for inference
            expected_shapes = [(self.counts.numel(),), (0, width + self.term_count)]
        else:
            expected_shapes = [(self.counts.numel(),), (self.counts.numel(), width + self.term_count), *block_shapes]
        if [tensor.shape for tensor in tensors] != expected_shapes:
            raise create_state_error(path, f"the shapes of its tensors do not match {width} features")
        if any(tensor.dtype not in (torch.int32, torch.int64, torch.float64) for tensor in tensors):
            raise create_state_error(path, "its tensors must be int32, int64 or float64")
        if (self.counts < 0).any() or not all(t.isfinite().all() for t in tensors if t.is_floating_point()):
            raise create_state_error(path, "a count is negative, or a sum is not finite")

    def add_rows(self, x: Tensor, class_indices: Tensor, sign: int = 1) -> None:
        """Add `x` (rows, features + terms) of integers from -127 to 127, or subtract it if `sign` is -1."""
        classes, inverse_indices = class_indices.unique(return_inverse=True)
        sums = torch.zeros(len(classes), x.shape[1], dtype=torch.int32)
        for rows, indices in zip(x.split(_BLOCK_SIZE), inverse_indices.split(_BLOCK_SIZE), strict=True):
            sums.index_add_(0, indices, rows.int())
        self._add_class_sums(classes, inverse_indices.bincount(), sums, sign)
        self._add_gram_rows(x[:, : self.feature_count], sign)

    def _add_gram_rows(self, x: Tensor, sign: int) -> None:
        fits_int32 = sign > 0 and self._fits_int32(len(x))
        if fits_int32 and len(x) == 1:  # a single pass over the memory
            pairs = zip(self.gram_blocks, (x[0, start:].int() for start in self._block_starts), strict=True)
            self.gram_blocks = [block.addcmul(tail[:_BLOCK_SIZE, None], tail) for block, tail in pairs]
            return
        blocks = map(Tensor.cpu, _compute_gram_blocks(x.to(self.device, torch.int8)))
        if fits_int32:
            self.gram_blocks = [delta.add_(block) for block, delta in zip(self.gram_blocks, blocks, strict=True)]
        else:
            self._add_gram_blocks(blocks, sign)

    def _get_gram_diagonal(self) -> Tensor:
        return torch.cat([block.diagonal() for block in self.gram_blocks])

    def _fits_int32(self, added_row_count: int) -> bool:
        """Return whether the Gram matrix is int32, and stays so with more rows. Its diagonal bounds all entries."""
        if {block.dtype for block in self.gram_blocks} != {torch.int32}:
            return False
        return int(self._get_gram_diagonal().max()) + added_row_count * 127**2 < _MAX_INT32_DIAGONAL

    def add_weighted_rows(self, x: Tensor, class_indices: Tensor, weights: Tensor) -> None:
        """Add `x` (rows, features + terms) with float64 `weights` (rows,), which are negative to subtract."""
        columns = x.to(self.device, torch.float64).T
        weighted = columns * weights.to(self.device)
        self._add_class_sums(class_indices, weights, weighted.T.cpu())
        weighted, columns = weighted[: self.feature_count], columns[: self.feature_count]
        blocks = (weighted[start : start + _BLOCK_SIZE] @ columns[start:].T for start in self._block_starts)
        self._add_gram_blocks(map(Tensor.cpu, blocks))
        self._clear_empty_classes()

    def scale_weights(self, factor: float) -> None:
        self.counts, self.sums = self.counts.double() * factor, self.sums.double() * factor
        self.gram_blocks = [block.double() * factor for block in self.gram_blocks]
        self._clear_empty_classes()

    def _clear_empty_classes(self) -> None:
        is_empty = self.counts < _MIN_TOTAL_WEIGHT
        self.counts, self.sums = self.counts.masked_fill(is_empty, 0), self.sums.masked_fill(is_empty[:, None], 0)

    def add_moments(self, other: "Moments", class_mapping: Tensor) -> None:
        """Add `other`, whose class i is class `class_mapping[i]` here."""
        if other.gram_blocks:
            self._add_class_sums(class_mapping[: len(other.counts)], other.counts, other.sums)
            self._add_gram_blocks(other.gram_blocks)

    def _add_class_sums(self, classes: Tensor, counts: Tensor, sums: Tensor, sign: int = 1) -> None:
        added_count = max(0, int(classes.max()) + 1 - len(self.counts))
        dtype = torch.promote_types(self.counts.dtype, counts.dtype)
        self.counts = pad(self.counts.to(dtype), (0, added_count)).index_add(0, classes, counts.to(dtype), alpha=sign)
        if dtype == torch.int64 and self.counts.max() * 127 < 2**31:
            dtype = torch.int32  # the result fits, so an intermediate overflow cancels
        self.sums = pad(self.sums.to(dtype), (0, 0, 0, added_count)).index_add_(0, classes, sums.to(dtype), alpha=sign)

    def _add_gram_blocks(self, blocks: Iterable[Tensor], sign: int = 1) -> None:
        if self.gram_blocks:
            pairs = zip(self.gram_blocks, blocks, strict=True)
            self.gram_blocks = [_add_sums(block, delta, sign) for block, delta in pairs]
        else:
            self.gram_blocks = [sign * delta for delta in blocks]

    def pad_features(self, count: int) -> "Moments":
        """Return these sums, which have no terms, with `count` more features, which are zero in every row so far."""
        padded = Moments(feature_count=self.feature_count + count, device=self.device)
        padded.counts, padded.sums = self.counts, pad(self.sums, (0, count))
        for index, start in enumerate(padded._block_starts if self.gram_blocks else ()):
            block = self.gram_blocks[index] if index < len(self.gram_blocks) else self.gram_blocks[0][:0, :0]
            width = padded.feature_count - start
            padded.gram_blocks.append(pad(block, (0, width - block.shape[1], 0, min(_BLOCK_SIZE, width) - len(block))))
        return padded

    def merge_classes(self, source_index: int, target_index: int) -> None:
        self.counts, self.sums = self.counts.clone(), self.sums.to(self.counts.dtype, copy=True)
        for totals in (self.counts, self.sums):
            totals[target_index] += totals[source_index]
            totals[source_index] = 0

    def _add_class_mean(self, class_index: int, sign: int) -> None:
        """Add the class's term count · mean meanᵀ to the Gram matrix, or subtract it if `sign` is -1."""
        total = self.sums[class_index, : self.feature_count].double()
        mean = total / (float(self.counts[class_index]) or 1)
        terms = (torch.outer(mean[start : start + _BLOCK_SIZE], total[start:]) for start in self._block_starts)
        self.gram_blocks = [
            _add_sums(block, term if block.is_floating_point() else term.round().long(), sign)
            for term, block in zip(terms, self.gram_blocks, strict=True)
        ]

    def forget(self, class_index: int) -> None:
        """Zero a class's count and sum, and subtract its mean from the Gram matrix. Its scatter remains."""
        self._add_class_mean(class_index, -1)
        index = torch.tensor([class_index])
        self.counts, self.sums = self.counts.index_fill(0, index, 0), self.sums.index_fill(0, index, 0)

    def get_class_state(self, class_index: int) -> list[Tensor]:
        """Return the count and the sum that `forget` erases."""
        return [self.counts[class_index].clone(), self.sums[class_index].to(self.counts.dtype, copy=True)]

    def restore_class(self, class_index: int, state: list[Tensor]) -> None:
        """Invert `forget` exactly, given the earlier result of `get_class_state`."""
        self.counts, sums = self.counts.clone(), torch.zeros_like(self.sums, dtype=self.counts.dtype)
        self.counts[class_index], sums[class_index, : len(state[1])] = state  # features may have been added since
        self.sums = _add_sums(self.sums, sums)
        self._add_class_mean(class_index, 1)

    def compute_scatter(self, dtype: torch.dtype = torch.float64) -> Tensor:
        """Return the upper triangle of Σ (x − mean)(x − mean)ᵀ on the device. It is centered in float64."""
        total = self.sums[:, : self.feature_count].sum(0).to(self.device, torch.float64)
        mean = total / self.counts.sum()
        scatter = total.new_zeros(self.feature_count, self.feature_count, dtype=dtype)
        for start, block in zip(self._block_starts, self.gram_blocks, strict=True):
            rows = slice(start, start + _BLOCK_SIZE)
            scatter[rows, start:] = block.to(total, copy=True).addr_(mean[rows], total[start:], alpha=-1)
        return scatter

    def compute_scatter_diagonal(self, mean: Tensor) -> Tensor:
        """Return the diagonal of the scatter matrix, given the float64 `mean` of all rows."""
        return self._get_gram_diagonal() - self.counts.sum() * mean.square()

    def compute_scatter_submatrix(self, mean: Tensor, indices: Tensor) -> Tensor:
        """Return the upper triangle of the scatter matrix of the features with the increasing `indices`."""
        rows = [
            block[indices[indices // _BLOCK_SIZE == start // _BLOCK_SIZE] - start][:, (indices - start).clamp(min=0)]
            for start, block in zip(self._block_starts, self.gram_blocks, strict=True)
        ]
        return (torch.cat(rows) - self.counts.sum() * torch.outer(mean[indices], mean[indices])).triu()
