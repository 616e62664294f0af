"""Frozen features in which the Euclidean distance measures how different two rows are."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from lifelong.encoders.encoder import Encoder
from lifelong.encoders.layout import get_token_bag_size
from lifelong.errors import ConfigError

_OUTPUT_LAYER_WEIGHT = 2.0  # of the backbone's own embedding, relative to a hidden layer and to the bag of tokens
_TABLE_WEIGHT = 0.5  # of all table columns together, beside an embedding
_MAX_TABLE_MAGNITUDE = 4.0  # a scaled column spans about -2 to 2

type FeatureReader = Callable[[np.ndarray], Tensor]
"""Maps row indices to features (rows, features)."""


def require_frozen_features(encoder: Encoder, command: str) -> None:
    """Raise `ConfigError` if the model has no features besides those that it trains."""
    if encoder.schema.is_generation:
        raise ConfigError(f"{command} does not apply to a generation model.")
    if encoder.network != "lora" and not encoder.layout.embedding_size and not encoder.layout.feature_columns:
        raise ConfigError(
            f"{command} requires a pretrained `backbone` or a table, but this model trains all of its weights on raw "
            'inputs. Use a model with `tune="head"` or `tune="lora"`.'
        )


def split_features(encoder: Encoder, x: Tensor) -> tuple[list[Tensor], Tensor]:
    """Return the embedding's blocks, from the backbone's own output to the bag of tokens, and the table features."""
    if encoder.network == "lora":  # `x` holds tokens or pixels, and the embedder's model has no adapters
        return [encoder.embedder.embed_preprocessed(x)], torch.zeros(len(x), 0)
    layout = encoder.layout
    sizes = (
        [*layout.layer_sizes, get_token_bag_size(layout.lexical_size)]
        if layout.layer_sizes
        else [layout.embedding_size]
    )
    return list(x[:, : sum(sizes)].split(sizes, 1)), x[:, layout.embedding_size :]


@dataclass
class FeatureStore:
    """The features of all rows of a dataset, at one byte each."""

    encoder: Encoder
    row_count: int
    _added_count: int = 0
    _total: Tensor | float = 0.0

    def add_rows(self, x: Tensor) -> None:
        """Append the encoded rows `x`."""
        blocks, table = split_features(self.encoder, x)
        features = table.clamp(-_MAX_TABLE_MAGNITUDE, _MAX_TABLE_MAGNITUDE)
        if blocks:
            embeddings = normalize(torch.cat([_OUTPUT_LAYER_WEIGHT * blocks[0], *map(normalize, blocks[1:])], 1))
            column_count = max(1, len(self.encoder.schema.table_columns))
            features = torch.cat([embeddings, features * _TABLE_WEIGHT / column_count**0.5], 1)
        scales = features.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
        if not self._added_count:  # one allocation, because a tensor for each chunk would fragment the heap
            self._codes = torch.empty(self.row_count, features.shape[1], dtype=torch.int8)
            self._scales = torch.empty(self.row_count, 1)
        span = slice(self._added_count, self._added_count + len(x))
        self._codes[span], self._scales[span], self._added_count = (features / scales).round_(), scales, span.stop
        self._total = self._total + features.sum(0)

    def read_rows(self, row_indices: np.ndarray) -> Tensor:
        """Return the features (rows, features) of these rows, relative to the mean of all rows."""
        indices = torch.from_numpy(row_indices)
        features = self._codes[indices].float().mul_(self._scales[indices]).sub_(self._total / self._added_count)
        is_embedding = not self.encoder.layout.feature_columns
        return normalize(features, out=features) if is_embedding else features


def compute_squared_distances(left: Tensor, right: Tensor) -> Tensor:
    """Return the matrix (left rows, right rows), without a copy of either argument."""
    left_squares, right_squares = (torch.linalg.vector_norm(side, dim=1).square() for side in (left, right))
    return (left @ right.T).mul_(-2).add_(left_squares[:, None]).add_(right_squares).clamp_(min=0)
