"""The user's own embeddings, given as a vector column or as the columns of a table."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

_MIN_UNIT_VECTOR_SIZE, _MIN_VECTOR_SIZE = 16, 256
_MAX_SCALE_RATIO = 10  # between the 95th and the 5th percentile of the columns' scales
_MIN_DIRECTION_ONLY_SIZE = 32
_NORM_WEIGHT = 0.5


def are_embeddings(numbers: np.ndarray) -> bool:
    """Return whether the table `numbers` (rows, columns) has unit-length rows, or many dense columns of one scale."""
    column_count = numbers.shape[1]
    if column_count < _MIN_UNIT_VECTOR_SIZE or np.isnan(numbers).any():
        return False
    if np.median([len(np.unique(row)) for row in numbers[:64]]) < column_count / 2:  # counts, flags or pixels
        return False
    if np.allclose(np.linalg.norm(numbers, axis=1), 1, atol=0.01):
        return True
    low, high = np.quantile(np.abs(numbers).mean(0), [0.05, 0.95])
    return column_count >= _MIN_VECTOR_SIZE and bool(high < _MAX_SCALE_RATIO * low)


def get_vector_size(encoded_size: int) -> int:
    """Return the size of the vectors that `encode_vectors` maps to `encoded_size` features."""
    return encoded_size - 1


def encode_vectors(vectors: Tensor) -> Tensor:
    """Return the direction of each row, and one feature for its length, which counts only in a short vector."""
    log_norms = vectors.square().sum(1, keepdim=True).clamp(min=1e-12).log() / 2
    weight = _NORM_WEIGHT if vectors.shape[1] < _MIN_DIRECTION_ONLY_SIZE else 0
    return torch.cat([normalize(vectors), weight * log_norms], 1).float()
