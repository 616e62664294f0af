"""A chunk of parsed rows, with one field per kind of input."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np

from lifelong.data.images import ImageInput

Label = str | int | float | bool


@dataclass(kw_only=True)
class Rows:
    """Parsed rows. Each field has one entry per row, or is None if the data has no such column."""

    texts: list[str] | None = None
    images: list[ImageInput] | None = None
    arrays: np.ndarray | None = None  # (rows, ...) float32, embeddings or the input of a network
    numbers: np.ndarray | None = None  # (rows, columns) float64; NaN for a word or a missing value
    words: dict[int, np.ndarray] = field(default_factory=dict)  # non-numeric cells by column index; "" elsewhere
    targets: list[Any] | None = None  # labels, label sets, regression targets or skill names; None where missing
    answers: list[str] | None = None  # the reference texts in generation
    tasks: list[str] | None = None
    ids: list[str] | None = None  # "" where missing
    weights: np.ndarray | None = None  # (rows,) float64, finite and non-negative
    is_blank: np.ndarray  # (rows,) bool; true if all of the row's inputs are missing

    def __len__(self) -> int:
        return len(self.is_blank)

    def select(self, row_indices: Sequence[int]) -> "Rows":
        """Return the rows at `row_indices`, which must be strictly increasing."""

        def select_values(values: Any) -> Any:
            if isinstance(values, dict):
                return {column: select_values(words) for column, words in values.items()}
            if isinstance(values, list):
                return [values[index] for index in row_indices]
            return None if values is None else values[list(row_indices)]

        if len(row_indices) == len(self):
            return self
        return Rows(**{member.name: select_values(getattr(self, member.name)) for member in fields(self)})

    def compute_hashes(self) -> np.ndarray:
        """Return a uint64 hash of each row's values, which is independent of the file format."""
        if self.words:
            tagged = [[word and f"{column}:{word}\0" for word in words] for column, words in self.words.items()]
            joined_words = ["".join(row) for row in zip(*tagged, strict=True)]
        else:
            joined_words = [""] * len(self)
        inputs = (self.texts, self.images, self.arrays, self.numbers)
        columns = (*inputs, self.answers or self.targets, self.tasks, joined_words)
        serialized = [_serialize_column(column) for column in columns if column is not None]
        rows: Iterator[tuple[bytes, ...]] = zip(*serialized, strict=True)
        digests = [hashlib.blake2b(b"\0".join(row), digest_size=8).digest() for row in rows]
        return np.frombuffer(b"".join(digests), "<u8")


def concatenate_rows(chunks: list[Rows]) -> Rows:
    """Concatenate `chunks` that were parsed with the same schema."""

    def concatenate(parts: list[Any]) -> Any:
        if any(part is None for part in parts):
            return None
        if isinstance(parts[0], list):
            return [value for part in parts for value in part]
        return np.concatenate(parts)

    names = [member.name for member in fields(Rows) if member.name != "words"]
    words = {
        column: concatenate([rows.words.get(column, np.full(len(rows), "", object)) for rows in chunks])
        for column in set().union(*(rows.words for rows in chunks))
    }
    return Rows(**{name: concatenate([getattr(rows, name) for rows in chunks]) for name in names}, words=words)


def _serialize_column(column: list[Any] | np.ndarray) -> list[bytes]:
    """Apply `serialize_value` to each row."""
    if isinstance(column, np.ndarray) and column.size:
        return np.frombuffer(column.tobytes(), f"V{column[0].nbytes}").tolist()
    if set(map(type, column)) <= {str, int, float, bool}:
        return [str(value).encode(errors="replace") for value in column]
    return list(map(serialize_value, column))


def serialize_value(value: object) -> bytes:
    """Return the bytes that identify an input or label for hashing. A path is identified by its file's content."""
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, Path):
        return value.read_bytes()
    return value if isinstance(value, bytes) else str(value).encode(errors="replace")
