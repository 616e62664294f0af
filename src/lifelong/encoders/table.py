"""Incremental scaling of table columns that never changes the features of earlier rows.

Each column has an increasing piecewise-linear map, which is fixed over the range of values seen so far. Later data only
extends the map beyond that range. Stored feature sums therefore stay valid, and a first file with a single row or a
constant column fixes the map only near the values that it contains. Knots lie on a coarse grid, so that the maps hold
no cell's exact value.
"""

import hashlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lifelong.data.rows import Rows
from lifelong.storage.state import Stateful, saved

WORD_CODE_SIZE = 8  # features per categorical column

_OUTPUT_RANGE = 4.0  # the scaled width of a column's full range, which gives a standard deviation near 1
_RANK_WEIGHT = 0.4  # of a value's rank, which resolves skewed columns; the value itself has the remaining weight
_MIN_LINEAR_SAMPLE_SIZE = 20
_MAX_FEATURE_MAGNITUDE = 1e6
_GRID_OFFSET = (5**0.5 - 1) / 2  # in grid steps; it is irrational, so round numbers are not on the grid
_CONSTANT_RESOLUTION = 2**-10  # the relative width of the interval that stands for a column's only value

Knots = list[list[float]]
"""A piecewise-linear map as [inputs, outputs], two increasing lists of equal length."""


def _find_grid_cells(values: np.ndarray, max_widths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the grid points below and above each value, on a grid whose step is a power of two."""
    steps = np.maximum(2 ** np.floor(np.log2(max_widths)), 16 * np.spacing(np.abs(values)))
    lower = (np.floor(values / steps - _GRID_OFFSET) + _GRID_OFFSET) * steps
    return lower, lower + steps


def _is_constant(knots: Knots) -> bool:
    return not knots[1] or knots[1][0] == knots[1][-1]


def extend_knots(knots: Knots, values: np.ndarray, new_fraction: float, coverage: float) -> Knots:
    """Extend `knots` to the `values` that are outside their range.

    `new_fraction` is the fraction of all rows that are new. `coverage` is the fraction of the column's true range that
    the rows so far are expected to span.
    """
    values = np.sort(values)
    if knots[0] and knots[0][0] <= values[0] and values[-1] <= knots[0][-1]:
        return knots
    old_inputs, old_outputs = map(np.array, knots)
    quantiles = np.unique([*np.quantile(values, np.linspace(0, 1, 17)), *old_inputs[:1], *old_inputs[-1:]])
    if len(quantiles) == 1:
        bounds = _find_grid_cells(quantiles, np.maximum(np.abs(quantiles), 1e-20) * _CONSTANT_RESOLUTION)
        return [np.concatenate(bounds).tolist(), [0.0, 0.0]]
    gaps = np.diff(quantiles)
    lower, upper = _find_grid_cells(quantiles, np.minimum([*gaps, np.inf], [np.inf, *gaps]) / 4)
    moved = np.where(np.isin(quantiles, old_inputs), quantiles, [*lower[:-1], upper[-1]])
    inputs, kept_indices = np.unique(moved, return_index=True)
    quantiles, gaps = quantiles[kept_indices], np.diff(inputs)
    if len(gaps) > 8:  # prevents a distant outlier from compressing all other values to a point
        gaps = gaps.clip(max=gaps[1:-1].sum())
    ranks = (values.searchsorted(quantiles, "left") + values.searchsorted(quantiles, "right")) / (2 * len(values) + 2)
    offsets = np.concatenate([[0], gaps.cumsum()]) / gaps.sum()
    outputs = _OUTPUT_RANGE * (_RANK_WEIGHT * new_fraction * ranks + (1 - _RANK_WEIGHT) * coverage * offsets)
    if not len(old_inputs):
        return [inputs.tolist(), (outputs - np.interp(values, inputs, outputs).mean().round(2)).tolist()]
    is_below, is_above = inputs < old_inputs[0], inputs > old_inputs[-1]
    lower_shift, upper_shift = old_outputs[[0, -1]] - np.interp(old_inputs[[0, -1]], inputs, outputs)
    return [
        [*inputs[is_below].tolist(), *knots[0], *inputs[is_above].tolist()],
        [*(outputs[is_below] + lower_shift).tolist(), *knots[1], *(outputs[is_above] + upper_shift).tolist()],
    ]


def fit_linear_knots(knots: Knots, values: np.ndarray) -> Knots:
    """Fit a linear map that gives `values` a root mean square near 1, and is 0 on the constant `knots` if any."""
    inputs = knots[0] or _find_grid_cells(values.mean(keepdims=True), values.std(keepdims=True) / 8)[0].tolist()
    scale = 2 ** (round(4 * float(np.log2(np.mean((values - inputs[0]) ** 2))) / 2) / 4 + _GRID_OFFSET / 8)
    return [[inputs[0] - scale, *inputs, inputs[-1] + scale], [-1.0, *[0.0] * len(inputs), 1.0]]


def encode_word(word: str) -> np.ndarray:
    """Hash `word` to a vector (WORD_CODE_SIZE,) of about unit length, so that no vocabulary is stored."""
    digest = hashlib.blake2b(word.encode(errors="replace"), digest_size=WORD_CODE_SIZE).digest()
    return _scale_digest(np.frombuffer(digest, np.uint8))


def _scale_digest[T: (np.ndarray, Tensor)](digest: T) -> T:
    """Map uniform bytes to zero mean and a variance of 1 / WORD_CODE_SIZE."""
    return (digest / 255 - 0.5) * (12 / WORD_CODE_SIZE) ** 0.5


def _extrapolate_logarithmically(excess: Tensor) -> Tensor:
    """Return the output offset at a signed distance `excess` from the knots' range, in units of that range."""
    return excess.sign() * (1 + excess.abs()).log() * _OUTPUT_RANGE / 2


@dataclass(kw_only=True, eq=False)
class TableScaler(Stateful):
    """Converts table cells to features: all columns' scaled values, then each column's word code or missing flag.

    Each column that was added to an existing model follows with its scaled value, its word code if it has one, and a
    presence flag. All of those are zero for an empty cell.
    """

    is_categorical: list[bool]  # per column, whether it may contain words
    column_order: list[int]  # the column indices in feature order
    use_linear: bool  # fit linear maps where the sample is large enough, so that a regression extrapolates
    knots: list[Knots] = saved(list)  # per column
    linear_columns: list[int] = saved(list)  # the indices of the columns with a linear map, which is never extended
    row_count: int = saved(int)
    added_column_count: int = saved(int)  # the last columns of `is_categorical`
    is_frozen: bool = saved(bool)  # set if other models use the same maps, so that their sums can be merged

    @property
    def base_column_count(self) -> int:
        return len(self.is_categorical) - self.added_column_count

    @property
    def _base_columns(self) -> list[int]:
        return [column for column in self.column_order if column < self.base_column_count]

    @property
    def _added_columns(self) -> range:
        return range(self.base_column_count, len(self.is_categorical))

    @property
    def feature_columns(self) -> list[int]:
        """For each feature, the position of its column in the order of the features."""
        sizes = [WORD_CODE_SIZE if self.is_categorical[column] else 1 for column in self._base_columns]
        positions = [*range(len(sizes)), *(index for index, size in enumerate(sizes) for _ in range(size))]
        for column in self._added_columns:
            positions += [column] * (WORD_CODE_SIZE + 2 if self.is_categorical[column] else 2)
        return positions

    def update(self, sample: np.ndarray, new_row_count: int) -> None:
        """Extend the maps to `sample` (rows, columns), which is drawn from `new_row_count` new rows."""
        if self.is_frozen:
            return
        self.row_count += new_row_count
        old_knots = self.knots or [[[], []] for _ in self.is_categorical]
        new_fraction, coverage = new_row_count / self.row_count, (self.row_count - 1) / (self.row_count + 1)
        self.knots = []
        for column, (knots, cells) in enumerate(zip(old_knots, sample.T, strict=True)):
            values = cells[~np.isnan(cells)]
            if self.use_linear and _is_constant(knots) and len(values) >= _MIN_LINEAR_SAMPLE_SIZE and np.ptp(values):
                knots = fit_linear_knots(knots, values)
                self.linear_columns.append(column)
            elif len(values) and column not in self.linear_columns:
                knots = extend_knots(knots, values, new_fraction, coverage)
            self.knots.append(knots)

    def _scale_column(self, column: int, values: np.ndarray) -> np.ndarray:
        inputs, outputs = self.knots[column]
        if _is_constant(self.knots[column]):
            return np.zeros(len(values))
        excess = (values - values.clip(inputs[0], inputs[-1])) / (inputs[-1] - inputs[0])
        if column in self.linear_columns:
            excess *= outputs[-1] - outputs[0]
        elif (np.abs(excess) > 0).any():
            excess = _extrapolate_logarithmically(torch.from_numpy(excess)).numpy()
        return np.nan_to_num(np.interp(values, inputs, outputs) + excess)

    def _join_features(self, values: list[Tensor], is_nan: Tensor, codes: dict[int, Tensor]) -> Tensor:
        """Arrange each column's scaled `values` (rows, 1), and the word `codes` of the categorical columns."""
        flags = list(is_nan.double().split(1, 1))
        parts = [values[column] for column in self._base_columns]
        parts += [flags[column] * codes[column] if column in codes else flags[column] for column in self._base_columns]
        for column in self._added_columns:
            parts.append(values[column])
            is_present = 1 - flags[column]
            if column in codes:
                has_word = (codes[column] - torch.from_numpy(encode_word(""))).abs().amax(1, keepdim=True) > 1e-4
                parts.append(flags[column] * has_word * codes[column])
                is_present = is_present + flags[column] * has_word
            parts.append(is_present)
        return torch.cat(parts, 1).clamp(-_MAX_FEATURE_MAGNITUDE, _MAX_FEATURE_MAGNITUDE).float()

    def transform(self, rows: Rows) -> Tensor:
        """Return the float32 table features (rows, features)."""
        assert rows.numbers is not None
        values = [self._scale_column(column, cells)[:, None] for column, cells in enumerate(rows.numbers.T)]
        codes = {}
        for column in np.flatnonzero(self.is_categorical).tolist():
            words, word_indices = np.unique(rows.words.get(column, [""]), return_inverse=True)
            codes[column] = torch.from_numpy(np.stack([encode_word(word) for word in words])[word_indices])
        return self._join_features(list(map(torch.from_numpy, values)), torch.from_numpy(np.isnan(rows.numbers)), codes)

    def transform_tensors(self, numbers: Tensor, words: Tensor) -> Tensor:
        """Compute `transform` with exportable operators, expressing each map as a sum of ramps.

        `numbers` is float64 (rows, columns), with NaN for a word or a missing value. `words` is the uint8 BLAKE2b
        digest of each cell's word (rows, columns, WORD_CODE_SIZE), and is read only for categorical columns.
        """
        is_nan, parts = numbers.isnan(), []
        for column in range(len(self.is_categorical)):
            values = numbers[:, column, None].nan_to_num()
            scaled = torch.zeros_like(values)
            if not _is_constant(self.knots[column]):
                inputs, outputs = (torch.tensor(part, dtype=torch.float64) for part in self.knots[column])
                ramps = ((values - inputs[:-1]) / (inputs[1:] - inputs[:-1])).clamp(0, 1)
                excess = (values - values.maximum(inputs[0]).minimum(inputs[-1])) / (inputs[-1] - inputs[0])
                scaled = outputs[0] + ramps @ (outputs[1:] - outputs[:-1])[:, None]
                if column in self.linear_columns:
                    scaled = scaled + excess * (outputs[-1] - outputs[0])
                else:
                    scaled = scaled + _extrapolate_logarithmically(excess)
            parts.append(scaled * ~is_nan[:, column, None])
        categorical_columns = np.flatnonzero(self.is_categorical).tolist()
        codes = {column: _scale_digest(words[:, column].double()) for column in categorical_columns}
        return self._join_features(parts, is_nan, codes)
