"""The fixed feature map of version 2: linear, ramp, product and Fourier features, quantized to 8 bits.

Features are grouped into *bands*. A band has a kind and a set of table columns, from which the solver derives its
penalty. The map is derived from the seed and not stored, so everything here is part of the model format.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from lifelong.encoders.layout import FeatureLayout, get_token_bag_size
from lifelong.linear.random_features import AMPLITUDE, FeatureMap, sample_orthogonal_frequencies

ADDED_COLUMN_FEATURE_COUNT = 128

_NEAR_LINEAR_FREQUENCY = 0.4
_EMBEDDING_FREQUENCY = 1.3
_ROTATION_SIZE = 384
_OUTPUT_LAYER_SCALE = 3.0  # of the backbone's own output in the kernel, relative to a hidden layer
_MAX_RAMPS_PER_COLUMN = 64
_MAX_PRODUCTS_PER_PAIR = 256
_SUBSET_BAND_SIZE = 16
_MAX_NARROW_COLUMN_COUNT = 24  # a wider table needs more features for the products of its columns
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2  # its multiples cover an interval evenly, however many are used


class BandKind(NamedTuple):
    name: str
    initial_share: float  # the prior variance of all its features together, relative to the noise variance


class Band(NamedTuple):
    kind: BandKind
    columns: tuple[int, ...] = ()  # empty if it reads an embedding or all columns


OUTPUT_LAYER = BandKind("output layer", 1.1)
EMBEDDING_KERNEL = BandKind("kernel", 2.7)
_TOKENS = BandKind("tokens", 1.0)
_DEEPEST_HIDDEN_LAYER = BandKind("deepest hidden layer", 1.2)
COLUMN_LINEAR = BandKind("column", 1.0)
_RAMP = BandKind("ramp", 0.3)
_LINEAR_PRODUCT = BandKind("linear product", 0.2)
_RAMP_PRODUCT = BandKind("ramp product", 0.1)


class _Block(NamedTuple):
    transform: Callable[[Tensor], Tensor]  # (rows, inputs) to (rows, features), between -1 and 1
    bands: list[Band]  # of each feature
    inputs: slice = slice(None)


@dataclass(frozen=True)
class BandedFeatureMap(FeatureMap):
    blocks: list[_Block]
    bands: list[Band]

    def transform(self, x: Tensor) -> Tensor:
        return torch.cat([block.transform(x[:, block.inputs]) for block in self.blocks], 1).mul_(AMPLITUDE).round_()

    def get_feature_indices(self, kind: BandKind) -> Tensor:
        return torch.tensor([band.kind == kind for band in self.bands])[self.band_indices].nonzero()[:, 0]


def _to_tensors(*arrays: np.ndarray) -> list[Tensor]:
    return [torch.from_numpy(array).float().contiguous() for array in arrays]


def _compute_cosines(frequencies: Tensor, phases: Tensor, x: Tensor) -> Tensor:
    return torch.addmm(phases, x, frequencies).cos_()


def _round_to_int8_grid(values: np.ndarray, step: float) -> np.ndarray:
    """Round to multiples of `step`, a power of two, so that an export compresses to about a byte a value."""
    return (values / step).round().clip(-127, 127) * step


def _compute_rotated_cosines(signs: Tensor, rotation: Tensor, phases: Tensor, x: Tensor) -> Tensor:
    """Compute Fourier features from one small `rotation`, which is much faster than from a dense matrix.

    `signs` (repeats, chunks, size) are random. Each repeat rotates a differently signed sum of the chunks of a row.
    """
    _, chunk_count, size = signs.shape
    chunks = pad(x, (0, chunk_count * size - x.shape[1])).reshape(x.shape[0], 1, chunk_count, size)
    angles = ((chunks * signs).sum(2) @ rotation).flatten(1)
    return (angles[:, : len(phases)] + phases).cos_()


def _compute_sines(frequencies: Tensor, x: Tensor) -> Tensor:
    return (x @ frequencies).sin_()


def _compute_ramps(slopes: Tensor, offsets: Tensor, x: Tensor) -> Tensor:
    return torch.addmm(offsets, x, slopes).clamp_(-1, 1)


def _multiply_ramps(ramps: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    values = ramps(x)
    return values[:, 0::2] * values[:, 1::2]


def _mask_absent_rows(transform: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return transform(x) * x[:, -1:]


def _fold_columns(size: int, x: Tensor) -> Tensor:
    """Sum the columns of `x` whose indices are equal modulo `size`, which divides their number."""
    return x.reshape(x.shape[0], x.shape[1] // size, size).sum(1).clamp(-1, 1)


def _sample_kernel_block(rng: np.random.RandomState, scales: np.ndarray, size: int, is_even: bool) -> _Block:
    """Approximate a Gaussian kernel on the leading inputs, whose frequencies have the standard deviations `scales`."""
    chunk_scales = np.pad(scales, (0, -len(scales) % _ROTATION_SIZE)).reshape(-1, _ROTATION_SIZE)
    signs = rng.choice([-1, 1], (math.ceil(size / _ROTATION_SIZE), *chunk_scales.shape)) * chunk_scales
    rotation = _round_to_int8_grid(sample_orthogonal_frequencies(rng, _ROTATION_SIZE, _ROTATION_SIZE), 1 / 32)
    phases = np.zeros(size) if is_even else rng.uniform(0, 2 * math.pi, size)
    transform = partial(_compute_rotated_cosines, *_to_tensors(signs, rotation, phases))
    return _Block(transform, [Band(EMBEDDING_KERNEL)] * size, slice(len(scales)))


def _sample_embedding_blocks(rng: np.random.RandomState, layout: FeatureLayout, feature_count: int) -> list[_Block]:
    """Return the bag of tokens, a near-linear band for each layer, and a Gaussian kernel over all layers."""
    dense_size, blocks = layout.embedding_size - layout.lexical_size, []
    layer_sizes = layout.layer_sizes or (dense_size,)
    if token_bag_size := get_token_bag_size(layout.lexical_size):
        size = min(token_bag_size, 2 ** int(math.log2(feature_count / 4)))
        inputs = slice(dense_size, dense_size + token_bag_size)
        blocks.append(_Block(partial(_fold_columns, size), [Band(_TOKENS)] * size, inputs))
    max_output_size = feature_count * (2 if layout.lexical_size else 3) // 8
    for index, end in enumerate(itertools.accumulate(layer_sizes)):
        if index == 0:
            kind, max_size = OUTPUT_LAYER, max_output_size
        elif index == len(layer_sizes) - 1:
            kind, max_size = _DEEPEST_HIDDEN_LAYER, feature_count // 8
        else:
            kind, max_size = BandKind(f"hidden layer {index}", 0.3), max(1, feature_count // 26)
        size = min(layer_sizes[index], max_size)
        frequencies = sample_orthogonal_frequencies(rng, layer_sizes[index], size) * _NEAR_LINEAR_FREQUENCY
        transform = partial(_compute_sines, *_to_tensors(_round_to_int8_grid(frequencies, 1 / 64)))
        blocks.append(_Block(transform, [Band(kind)] * size, slice(end - layer_sizes[index], end)))
    layer_scales = np.array([_OUTPUT_LAYER_SCALE] + [1.0] * (len(layer_sizes) - 1))
    scales = np.repeat(_EMBEDDING_FREQUENCY * layer_scales / np.linalg.norm(layer_scales), layer_sizes)
    # Even features do not repeat a linear band that spans the whole output layer.
    size, is_even = feature_count - sum(len(block.bands) for block in blocks), layer_sizes[0] <= max_output_size
    return [*blocks, _sample_kernel_block(rng, scales, size, is_even)]


@dataclass
class _TableSampler:
    rng: np.random.RandomState
    feature_columns: np.ndarray  # the column of each input; the first input of a column is its scaled value

    @property
    def column_count(self) -> int:
        return int(self.feature_columns.max()) + 1

    def sample_ramps(
        self, ramps: list[tuple[int, int]], linear_slope: float, slope: float
    ) -> Callable[[Tensor], Tensor]:
        """Return the function of the (column, index) `ramps`. A column's ramp 0 spans its range, so it is linear."""
        slopes, offsets = np.zeros((len(self.feature_columns), len(ramps))), np.zeros(len(ramps))
        for position, (column, index) in enumerate(ramps):
            value_input, *code_inputs = np.flatnonzero(self.feature_columns == column)  # a word code, or a flag
            is_categorical = len(code_inputs) > 1
            if index:
                slopes[value_input, position] = slope * 2.0 ** self.rng.randint(-2, 2)
                offsets[position] = (
                    slopes[value_input, position] * 4.2 * ((index * _GOLDEN_RATIO + 0.3 * column) % 1 - 0.5)
                )
                code_slope = float(slopes[value_input, position]) * (2 if is_categorical else 1)
            else:
                slopes[value_input, position], code_slope = linear_slope, 0.7 if is_categorical else 0
            slopes[code_inputs, position] = self.rng.standard_normal(len(code_inputs)) * code_slope
        return partial(_compute_ramps, *_to_tensors(slopes, offsets))

    def sample_column_block(self, max_size: int) -> _Block:
        size = min(max_size, self.column_count * _MAX_RAMPS_PER_COLUMN)
        ramps = [(position % self.column_count, position // self.column_count) for position in range(size)]
        bands = [Band(_RAMP if index else COLUMN_LINEAR, (column,)) for column, index in ramps]
        return _Block(self.sample_ramps(ramps, linear_slope=0.4, slope=4.0), bands)

    def sample_product_block(self, feature_count: int) -> _Block:
        """Multiply pairs of columns: every pair once if they fit in 60% of `feature_count`, and few pairs often."""
        pairs = self.rng.permutation(np.transpose(np.triu_indices(self.column_count, 1)))[:feature_count].tolist()
        size = max(len(pairs), min(2 * len(pairs), feature_count // 4), feature_count // 12)
        size = min(size, int(0.6 * feature_count))
        positions = range(min(size, len(pairs) * _MAX_PRODUCTS_PER_PAIR))
        return self.sample_products([pairs[position % len(pairs)] for position in positions], linear_count=len(pairs))

    def sample_products(self, pairs: list[tuple[int, int]], linear_count: int) -> _Block:
        """Multiply the two columns of each pair: linearly in the first `linear_count` pairs, and then as ramps."""
        ramps, bands = [], []
        for position, pair in enumerate(pairs):
            is_linear = position < linear_count
            ramps += [(column, 0 if is_linear else self.rng.randint(1, 1000)) for column in pair]
            bands.append(Band(_LINEAR_PRODUCT if is_linear else _RAMP_PRODUCT, tuple(pair)))
        return _Block(partial(_multiply_ramps, self.sample_ramps(ramps, linear_slope=2 / 3, slope=2.0)), bands)

    def sample_frequencies(self, columns: tuple[int, ...], frequency: float, size: int) -> np.ndarray:
        is_used = np.isin(self.feature_columns, columns or self.feature_columns)
        frequencies = np.zeros((len(self.feature_columns), size))
        frequencies[is_used] = self.rng.standard_normal((is_used.sum(), size))
        return frequencies * frequency / math.sqrt(len(columns) or self.column_count)

    def sample_fourier_block(self, size: int) -> _Block:
        """Approximate Gaussian kernels on small subsets of the columns, and on all columns at two frequencies."""
        specs = []
        for index in range(int(0.3 * size) // _SUBSET_BAND_SIZE):
            column_count = (4, 8)[index % 2]
            columns = tuple(sorted(self.rng.permutation(self.column_count)[:column_count].tolist()))
            specs.append((Band(BandKind(f"{column_count} columns", 0.1), columns), 2.0, _SUBSET_BAND_SIZE))
        specs.append((Band(BandKind("high", 0.05)), 3.5, size // 12))
        specs.append((Band(BandKind("medium", 0.3)), 1.3, size - sum(count for _, _, count in specs)))
        frequencies = np.hstack(
            [self.sample_frequencies(band.columns, frequency, count) for band, frequency, count in specs]
        )
        transform = partial(_compute_cosines, *_to_tensors(frequencies, self.rng.uniform(0, 2 * math.pi, size)))
        return _Block(transform, [band for band, _, count in specs for _ in range(count)])

    def sample_added_blocks(self) -> list[_Block]:
        """Return ramps of the last column, and products with the others. All are zero where its last input is."""
        column, size = self.column_count - 1, ADDED_COLUMN_FEATURE_COUNT // 4
        ramps = self.sample_ramps([(column, index) for index in range(size)], linear_slope=0.4, slope=4.0)
        blocks = [_Block(ramps, [Band(_RAMP if index else COLUMN_LINEAR, (column,)) for index in range(size)])]
        others = self.rng.permutation(column).tolist()
        pairs = [(others[position % column], column) for position in range(ADDED_COLUMN_FEATURE_COUNT - size)]
        blocks.append(self.sample_products(pairs, linear_count=column))
        return [block._replace(transform=partial(_mask_absent_rows, block.transform)) for block in blocks]

    def sample_blocks(self, feature_count: int) -> list[_Block]:
        blocks = [self.sample_column_block(min(max(12 * self.column_count, feature_count // 8), feature_count // 4))]
        if self.column_count > 1:
            blocks.append(self.sample_product_block(feature_count))
        return [*blocks, self.sample_fourier_block(feature_count - sum(len(block.bands) for block in blocks))]


def _sample_interaction_block(table: _TableSampler, layout: FeatureLayout, size: int) -> _Block:
    """Approximate the product of Gaussian kernels on the backbone's output and on the table."""
    output_size = layout.layer_sizes[0] if layout.layer_sizes else layout.embedding_size - layout.lexical_size
    frequencies = np.zeros((layout.shape[0], size))
    frequencies[:output_size] = sample_orthogonal_frequencies(table.rng, output_size, size)
    frequencies[layout.embedding_size :] = table.sample_frequencies((), 1.0, size)
    transform = partial(_compute_cosines, *_to_tensors(frequencies, table.rng.uniform(0, 2 * math.pi, size)))
    return _Block(transform, [Band(BandKind("interaction", 0.3))] * size, slice(layout.shape[0]))


def _sample_base_blocks(rng: np.random.RandomState, layout: FeatureLayout, feature_count: int) -> list[_Block]:
    if not layout.feature_columns:
        return _sample_embedding_blocks(rng, layout, feature_count)
    table = _TableSampler(rng, np.array(layout.feature_columns))
    size = feature_count // 6 if layout.embedding_size else feature_count
    inputs = slice(layout.embedding_size, layout.shape[0])
    blocks = _sample_embedding_blocks(rng, layout, feature_count - 2 * size) if layout.embedding_size else []
    blocks += [block._replace(inputs=inputs) for block in table.sample_blocks(size)]
    return [*blocks, _sample_interaction_block(table, layout, size)] if layout.embedding_size else blocks


def select_feature_count(layout: FeatureLayout) -> int:
    """Return the default number of features, without those of added columns."""
    if layout.feature_version == 1:
        return 6144 if layout.embedding_size else 4096
    if len(layout.layer_sizes) == 1 and not layout.feature_columns:  # static embeddings, which are chosen for speed
        return 2048
    if layout.layer_sizes:
        return 4608 if layout.feature_columns else 3328
    if layout.embedding_size:
        return 6144
    return 2304 if max(layout.feature_columns) < _MAX_NARROW_COLUMN_COUNT + layout.added_column_count else 3072


@lru_cache(maxsize=4)
def build_feature_map(layout: FeatureLayout, feature_count: int, seed: int) -> BandedFeatureMap:
    """Return `feature_count` features. Those of added columns come last, and leave the others unchanged."""
    rng = np.random.RandomState(seed)  # NumPy guarantees this generator's stream in every release
    columns, start = np.array(layout.feature_columns, int), layout.embedding_size
    column_count = int(columns.max(initial=-1)) + 1
    base_columns = tuple(columns[columns < column_count - layout.added_column_count].tolist())
    base_layout = replace(layout, shape=(start + len(base_columns),), feature_columns=base_columns)
    blocks = _sample_base_blocks(
        rng, base_layout, feature_count - ADDED_COLUMN_FEATURE_COUNT * layout.added_column_count
    )
    for column in range(column_count - layout.added_column_count, column_count):
        table = _TableSampler(rng, columns[columns <= column])
        inputs = slice(start, start + len(table.feature_columns))
        blocks += [block._replace(inputs=inputs) for block in table.sample_added_blocks()]
    feature_bands = [band for block in blocks for band in block.bands]
    band_indices = {band: index for index, band in enumerate(dict.fromkeys(feature_bands))}
    return BandedFeatureMap(torch.tensor([band_indices[band] for band in feature_bands]), blocks, list(band_indices))
