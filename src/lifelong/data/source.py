"""A format-independent table that is read in chunks."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from lifelong.data import limits
from lifelong.errors import DataError, format_names

if TYPE_CHECKING:
    import pyarrow as pa

CHUNK_SIZE = 4096  # rows
MAX_CHUNK_LENGTH = 1 << 23  # characters, after which a text file's chunk ends early
SHARD_KEY = "\0shard"  # in the chunks of a directory, the key of each row's index into `Source.shards`

_MAX_CHUNK_CELL_COUNT = 1 << 22

type Column = Sequence[Any] | np.ndarray
type Modality = Literal["text", "image", "array"]

type Chunk = dict[str, Any]
"""Consecutive rows, as a list or an array per column name."""


class NumericString(str):
    """A number from a typed format (JSON, xlsx). It keeps its text, because the labels 1.0 and 1 are distinct."""


def normalize_name(name: object) -> str:
    """Normalize letter case, whitespace and Unicode form, for comparing names."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).split()).casefold()


def normalize_column_name(name: str) -> str:
    """Normalize as `normalize_name` does, with underscores as spaces."""
    return normalize_name(name.replace("_", " "))


def validate_name(name: str, description: str) -> str:
    """Return a name that a model stores, or raise a `DataError` if it is not valid Unicode or is too long."""
    if len(name) > limits.MAX_CELL_LENGTH:
        raise DataError(f"A {description} has {len(name):,} characters; the limit is {limits.MAX_CELL_LENGTH:,}.")
    if not name.isascii() and (escaped := name.encode(errors="backslashreplace").decode()) != name:
        raise DataError(f"The {description} {format_names([escaped])} is not valid Unicode. Rename it in UTF-8.")
    return name


def validate_column_count(name: str, column_count: int) -> None:
    """Raise `DataError` if the table `name` exceeds the column limit."""
    if column_count > limits.MAX_COLUMN_COUNT:
        raise DataError(f"{name} has {column_count:,} columns; the limit is {limits.MAX_COLUMN_COUNT:,}.")


def get_chunk_size(column_count: int) -> int:
    """Return the number of rows in a chunk, which is smaller for a very wide table."""
    return max(1, min(CHUNK_SIZE, _MAX_CHUNK_CELL_COUNT // max(1, column_count)))


@dataclass(kw_only=True)
class Source:
    """An unparsed table that can be read any number of times."""

    name: str  # used in messages
    columns: list[str]
    iter_chunks: Callable[[], Iterator[Chunk]]  # each call restarts from the first row
    modality: Modality | None = None  # set if the user did not name the input columns, as in a list of texts
    base_directory: Path = Path()  # relative image paths are resolved against it
    path: Path | None = None  # of a table file
    shards: list["Source"] = field(default_factory=list)  # the files of a directory, which each have their own format
    delimiter: str | None = None
    has_header: bool = True  # if false, the columns are named by position
    is_text_file: bool = False  # whether the column names come from a row that might be data

    def __post_init__(self) -> None:
        validate_column_count(self.name, len(self.columns))
        for column in self.columns:
            validate_name(column, "column name")
        self._columns_by_key: dict[str, list[str]] = {}
        for column in self.columns:
            self._columns_by_key.setdefault(normalize_column_name(column), []).append(column)

    @classmethod
    def from_columns(cls, name: str, columns: Mapping[str, Column], modality: Modality | None = None) -> "Source":
        """Wrap in-memory columns of equal length."""
        lengths = {len(column) for column in columns.values()}
        if len(lengths) > 1:
            raise DataError(f"The columns of {name} must have the same length, got {sorted(lengths)}.")

        def iter_chunks() -> Iterator[Chunk]:
            chunk_size = get_chunk_size(len(columns))
            for start in range(0, max(lengths, default=0), chunk_size):
                yield {key: column[start : start + chunk_size] for key, column in columns.items()}

        return validate_source(cls(name=name, columns=list(columns), iter_chunks=iter_chunks, modality=modality))

    def find_column(self, name: str) -> str | None:
        """Return the column that matches `name`, ignoring letter case, spaces and underscores if none is exact."""
        candidates = self._columns_by_key.get(normalize_column_name(name), [])
        matches = [column for column in candidates if column == name] or candidates
        if len(matches) > 1:
            raise DataError(f'{self.name} has {len(matches)} columns named "{name}". Give them distinct names.')
        return matches[0] if matches else None

    def require_column(self, name: str, parameter: str) -> str:
        """Return the column that matches `name`, or raise a `DataError` that refers to the keyword `parameter`."""
        if column := self.find_column(name):
            return column
        if self.modality == "image" and "file" in self.columns and parameter == "label":
            raise DataError(
                f"{self.name} has no labels. Put the images in one subdirectory per label, as in "
                "photos/cat/1.jpg and photos/dog/2.jpg, or list them in a table with the columns image and label."
            )
        raise DataError(f'{self.name} has no column "{name}". {self.describe_columns(parameter)}')

    def describe_columns(self, parameter: str) -> str:
        """Return the remedy for a missing column, which refers to the keyword `parameter`."""
        remedy = f"Its columns are {format_names(self.columns)}; select from them with `{parameter}`."
        return (
            f"{remedy} If it has no header row, pass `header=False`."
            if self.is_text_file and self.has_header
            else remedy
        )


def validate_source(source: Source) -> Source:
    """Return a copy of `source` that enforces the cell length limit on each chunk."""

    def iter_chunks() -> Iterator[Chunk]:
        for chunk in source.iter_chunks():
            for name, cells in chunk.items():
                texts = [] if isinstance(cells, np.ndarray) else [cell for cell in cells if isinstance(cell, str)]
                if (length := max(map(len, texts), default=0)) > limits.MAX_CELL_LENGTH:
                    raise DataError(
                        f"{source.name}, column {format_names([name])}: a cell has {length:,} characters; "
                        f"the limit is {limits.MAX_CELL_LENGTH:,}."
                    )
            yield chunk

    return replace(source, iter_chunks=iter_chunks)


def count_rows(chunk: Chunk) -> int:
    """Return the number of rows in `chunk`."""
    return len(next(iter(chunk.values())))


def align_chunks(chunks: Iterable[Chunk], group_size: int, max_size: int) -> Iterator[Chunk]:
    """Re-chunk rows so that no group of `group_size` consecutive rows is split.

    A chunk has at most `max_size` rows, or one group if that is larger.
    """
    step = max(1, max_size // group_size) * group_size
    remainder: Chunk = {}
    for chunk in chunks:
        if remainder:
            chunk = {name: [*remainder[name], *column] for name, column in chunk.items()}
        end = count_rows(chunk) // group_size * group_size
        remainder = {name: column[end:] for name, column in chunk.items()} if end < count_rows(chunk) else {}
        for start in range(0, end, step):
            yield {name: column[start : min(start + step, end)] for name, column in chunk.items()}
    if remainder:
        yield remainder


def convert_tensor(values: Any) -> Any:
    """Convert a PyTorch tensor to an array, and return anything else unchanged."""
    if not hasattr(values, "detach"):
        return values
    tensor = values.detach().cpu().to_dense()
    # NumPy has no bfloat16 or float8.
    return (tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor).numpy()


def convert_arrow_column(column: "pa.Array | pa.ChunkedArray") -> Column:
    """Convert an Arrow column to an array if it holds numbers or equally long vectors with no nulls, else to a list."""
    import pyarrow as pa

    def is_numeric(values: "pa.Array | pa.ChunkedArray") -> bool:
        return (pa.types.is_integer(values.type) or pa.types.is_floating(values.type)) and not values.null_count

    if is_numeric(column):
        return column.to_numpy()
    if isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not column.null_count:
        import pyarrow.compute as pc

        values, lengths = pc.list_flatten(column), pc.list_value_length(column).unique().to_pylist()
        if is_numeric(values) and len(lengths) == 1:
            return values.to_numpy().reshape(len(column), lengths[0])
    return column.to_pylist()
