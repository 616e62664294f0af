"""The features that a model's frozen backbone computes."""

import io
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from lifelong.core.datasets import open_dataset
from lifelong.core.model import Model
from lifelong.curation.annotated_rows import AnnotatedRows
from lifelong.curation.features import require_frozen_features, split_features
from lifelong.curation.scanning import iter_rows, validate_rows
from lifelong.data.output import require_distinct_output
from lifelong.data.schema import ColumnSelection
from lifelong.data.source import Source
from lifelong.errors import get_choice
from lifelong.storage.atomic import write_atomically


def validate_embedding_path(path: Path) -> None:
    """Raise `ConfigError` unless `path` has the suffix of a format for vectors."""
    get_choice("format for embeddings", path.suffix.lower(), dict.fromkeys((".parquet", ".npy", ".jsonl")))


@dataclass(frozen=True, kw_only=True)
class Embeddings(AnnotatedRows):
    """`AnnotatedRows` for all rows of the data, with the column "embedding". `numpy.asarray` returns `vectors`."""

    @property
    def vectors(self) -> np.ndarray:
        """The float32 features (rows, features)."""
        return self.annotations["embedding"]

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.vectors, dtype, copy=copy)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the rows atomically.

        Args:
            path: A .parquet or .jsonl file for the data's columns and "embedding", or a .npy file for `vectors`.

        Raises:
            ConfigError: The suffix is unknown, the directory does not exist, or `path` is the data's own file.
        """
        validate_embedding_path(path := Path(path))
        if path.suffix.lower() != ".npy":
            super().save(path)
            return
        require_distinct_output(path, self.dataset.source)
        np.save(stream := io.BytesIO(), self.vectors)
        write_atomically(path, stream.getvalue())


def embed_rows(model: Model, source: Source, selection: ColumnSelection) -> Embeddings:
    """Return the backbone's unit-length embedding of each row, followed by any scaled table columns."""
    encoder, parts = model.require_encoder(), []
    require_frozen_features(encoder, "embed")
    dataset = open_dataset(model, source, encoder.schema, selection, is_labeled=False)
    for rows in iter_rows(dataset, "Embedding", validate_rows(dataset)):
        blocks, table = split_features(encoder, encoder.encode(rows))
        parts.append(torch.cat([*blocks[:1], table], 1).numpy())
    vectors = np.concatenate(parts)
    return Embeddings(row_indices=np.arange(len(vectors)), annotations={"embedding": vectors}, dataset=dataset)
