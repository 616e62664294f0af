"""Fixed random Fourier features (Rahimi and Recht, 2007), quantized to 8 bits.

A linear head on these features approximates a Gaussian kernel machine. They are divided into *bands*, which differ in
frequency and input columns and have a ridge penalty each. Because they are integers, their sums are exact: the order
of rows has no effect, and rows can be subtracted.

The features are derived from the seed and not stored, so everything here is part of the model format.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lifelong.encoders.layout import FeatureLayout

AMPLITUDE = 127
_CACHE_BLOCK_ROWS = 128

# Each band of a table: its fraction of the features in 512ths, its number of columns (None for all), its frequency.
_TABLE_BANDS: list[tuple[int, int | None, float]] = [
    *[(32, None, 0.5), (96, None, 1.5), (64, None, 3.0)],
    *[(1, 1, 3.0)] * 32,
    *[(2, 2, 2.5)] * 48,
    *[(4, 4, 2.0)] * 24,
    *[(8, 8, 2.5)] * 12,
]
_EMBEDDING_FREQUENCY = 1.0
_NEAR_LINEAR_FREQUENCY = 0.4
_SINE_PHASE = -math.pi / 2


class _Band(NamedTuple):
    frequencies: np.ndarray  # (inputs, features)
    phases: np.ndarray  # (features,)

    def pad_inputs(self, before: int, after: int) -> "_Band":
        return _Band(np.pad(self.frequencies, [(before, after), (0, 0)]), self.phases)


@dataclass(frozen=True)
class FeatureMap(ABC):
    band_indices: Tensor  # (features,)

    @abstractmethod
    def transform(self, x: Tensor) -> Tensor:
        """Map (rows, inputs) to (rows, features) float32 integers between -AMPLITUDE and AMPLITUDE."""

    def transform_to_int8(self, x: Tensor) -> Tensor:
        """Return `transform(x)` as int8, computed in blocks whose floats fit in the CPU cache."""
        features = torch.empty(len(x), len(self.band_indices), dtype=torch.int8)
        for inputs, output in zip(x.split(_CACHE_BLOCK_ROWS), features.split(_CACHE_BLOCK_ROWS), strict=True):
            output.copy_(self.transform(inputs))
        return features


@dataclass(frozen=True)
class RandomFourierFeatures(FeatureMap):
    """The feature map of version 1, which routers use, and heads that were created in format 1."""

    frequencies: Tensor  # (inputs, features)
    phases: Tensor  # (features,)

    def transform(self, x: Tensor) -> Tensor:
        return torch.addmm(self.phases, x, self.frequencies).cos_().mul_(AMPLITUDE).round_()


def sample_orthogonal_frequencies(rng: np.random.RandomState, input_size: int, feature_count: int) -> np.ndarray:
    """Sample blocks of orthogonal directions with a Gaussian's expected norm, which lowers the kernel's error."""
    blocks = []
    for start in range(0, feature_count, input_size):
        gaussian = rng.standard_normal((input_size, min(input_size, feature_count - start)))
        q, r = torch.linalg.qr(torch.from_numpy(gaussian))
        blocks.append((q * r.diagonal().sign()).numpy())
    return np.hstack(blocks) * math.sqrt(input_size)


def _sample_embedding_bands(rng: np.random.RandomState, input_size: int, feature_count: int) -> list[_Band]:
    linear_count = max(2, min(input_size, feature_count // 4))
    pair_count = (feature_count - linear_count) // 2
    low = sample_orthogonal_frequencies(rng, input_size, feature_count - 2 * pair_count) * _NEAR_LINEAR_FREQUENCY
    high = sample_orthogonal_frequencies(rng, input_size, pair_count) * _EMBEDDING_FREQUENCY
    return [
        _Band(low, np.full(low.shape[1], _SINE_PHASE)),
        _Band(np.hstack([high, high]), np.repeat([_SINE_PHASE, 0], pair_count)),
    ]


def _sample_table_band(
    rng: np.random.RandomState, feature_columns: np.ndarray, size: int, column_count: int | None, frequency: float
) -> _Band:
    columns = rng.permutation(feature_columns.max() + 1)[:column_count]
    is_used = np.isin(feature_columns, columns)
    frequencies = np.zeros((len(feature_columns), size))
    frequencies[is_used] = rng.standard_normal((is_used.sum(), size)) * frequency / math.sqrt(len(columns))
    return _Band(frequencies, rng.uniform(0, 2 * math.pi, size))


def _sample_table_bands(rng: np.random.RandomState, feature_columns: np.ndarray, feature_count: int) -> list[_Band]:
    sizes = np.diff(np.cumsum([0, *(fraction for fraction, _, _ in _TABLE_BANDS)]) * feature_count // 512)
    return [
        _sample_table_band(rng, feature_columns, size, column_count, frequency)
        for size, (_, column_count, frequency) in zip(sizes, _TABLE_BANDS, strict=True)
        if size
    ]


@lru_cache(maxsize=4)
def build_random_features(layout: FeatureLayout, feature_count: int, seed: int) -> RandomFourierFeatures:
    rng = np.random.RandomState(seed)  # NumPy guarantees this generator's stream in every release
    embedding_size, columns = layout.embedding_size, np.array(layout.feature_columns)
    if not len(columns):
        bands = _sample_embedding_bands(rng, embedding_size, feature_count)
    elif not embedding_size:
        bands = _sample_table_bands(rng, columns, feature_count)
    else:  # half of the features for the embedding, a quarter for the table, and a quarter for their interaction
        embedding_bands = _sample_embedding_bands(rng, embedding_size, feature_count // 2)
        bands = [band.pad_inputs(0, len(columns)) for band in embedding_bands]
        bands += [band.pad_inputs(embedding_size, 0) for band in _sample_table_bands(rng, columns, feature_count // 4)]
        size = feature_count - feature_count // 2 - feature_count // 4
        table_band = _sample_table_band(rng, columns, size, None, 1.0)
        embedding_frequencies = sample_orthogonal_frequencies(rng, embedding_size, size)
        bands.append(_Band(np.vstack([embedding_frequencies, table_band.frequencies]), table_band.phases))
    frequencies, phases = (torch.from_numpy(np.hstack(arrays)).float() for arrays in zip(*bands, strict=True))
    band_indices = np.repeat(np.arange(len(bands)), [len(band.phases) for band in bands])
    return RandomFourierFeatures(torch.from_numpy(band_indices), frequencies, phases)
