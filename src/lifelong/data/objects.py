"""Sources from Python objects: lists, arrays, data frames and datasets."""

import io
import os
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from lifelong.data.files import open_file, open_path
from lifelong.data.header import ReadRequest
from lifelong.data.images import IMAGE_SUFFIXES
from lifelong.data.labels import MULTI_LABEL_HINT
from lifelong.data.records import create_record_source
from lifelong.data.source import (
    Chunk,
    Column,
    Source,
    convert_arrow_column,
    convert_tensor,
    count_rows,
    validate_column_count,
)
from lifelong.data.streams import InputFile
from lifelong.errors import DataError

_SOURCE_NAME = "the data"


def open_source(data: Any, request: ReadRequest | None = None) -> Source:
    """Open a path, mapping, data frame, dataset, array or sequence as a `Source`."""
    if isinstance(data, Source):
        return data
    if isinstance(data, str) and " " in data and not os.path.exists(data):  # noqa: PTH110 (Path fails on a long text)
        raise DataError(f'No such file or directory: "{data[:200]}". To pass a single text, wrap it in a list.')
    if isinstance(data, str | os.PathLike):
        return open_path(Path(data), request)
    if isinstance(data, io.IOBase):
        request, is_text = request or ReadRequest(), isinstance(data, io.TextIOBase)
        stream: Any = io.BytesIO(data.read().encode(errors="replace")) if is_text else data
        encoding = "utf-8" if is_text else request.options.get("encoding")
        return open_file(InputFile.from_stream(stream, _SOURCE_NAME, encoding), request)
    if isinstance(data, Mapping) or hasattr(data, "columns"):
        validate_column_count(_SOURCE_NAME, len(getattr(data, "columns", data)))
    if isinstance(data, Mapping):
        return Source.from_columns(_SOURCE_NAME, {str(name): convert_column(column) for name, column in data.items()})
    if hasattr(data, "iloc") and hasattr(data, "columns"):  # pandas, whose object columns Arrow may reject
        return open_source({name: data[name] for name in data.columns})
    if hasattr(data, "with_format"):  # a Hugging Face dataset
        decoders = {name: feature.int2str for name, feature in data.features.items() if hasattr(feature, "int2str")}
        table = data.with_format("arrow")[:]
        columns = {name: convert_arrow_column(table[name]) for name in table.column_names}
        return open_source(columns | {name: decode(columns[name]) for name, decode in decoders.items()})
    if hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns"):
        import pyarrow as pa

        table = pa.table(data)
        return open_source({name: convert_arrow_column(table[name]) for name in table.column_names})
    values = convert_column(data)
    if not isinstance(data, Sequence) and len(values) and isinstance(values[0], tuple) and len(values[0]) == 2:
        inputs, labels = zip(*values, strict=True)  # a PyTorch dataset of (input, label)
        return add_column(_open_values(convert_column(inputs)), "label", labels)
    return _open_values(values)


def convert_column(values: Any) -> Column:
    """Convert a column-like object to an array if it is numeric or multidimensional, and to a list otherwise."""
    if hasattr(values, "columns"):
        if len(values.columns) != 1:
            raise DataError(f"Expected one column, got a table of {len(values.columns)}.")
        values = values[values.columns[0]]
    if hasattr(values, "toarray"):
        raise DataError("Sparse matrices are not supported. Convert the matrix with its toarray method.")
    values = convert_tensor(values)
    if hasattr(values, "iloc") and not (isinstance(values.dtype, np.dtype) and values.dtype.kind in "iuf"):
        return values.astype(object).where(values.notna(), None).tolist()
    if hasattr(values, "to_pylist"):
        return convert_arrow_column(values)
    if hasattr(values, "__array__"):
        array = np.asarray(values)
        if array.dtype.kind == "M":
            array = array.astype("datetime64[us]")  # tolist() turns nanosecond dates into integers
        if array.ndim:
            return array if array.dtype.kind in "iuf" or array.ndim > 1 else array.tolist()
    elif not isinstance(values, str | bytes) and (hasattr(values, "__iter__") or hasattr(values, "__getitem__")):
        if hasattr(values, "__iter__"):
            return _convert_elements(list(values))
        return _convert_elements([values[index] for index in range(len(values))])
    raise DataError(f"Expected a list, an array, a data frame or a path, got {type(values).__name__}.")


def _convert_elements(values: list[Any]) -> list[Any]:
    """Convert tensors to arrays, and the missing value of pandas, which cannot be compared, to None."""
    if not any(hasattr(kind, "detach") or kind.__name__ == "NAType" for kind in set(map(type, values))):
        return values
    return [None if type(value).__name__ == "NAType" else convert_tensor(value) for value in values]


def _open_values(values: Column) -> Source:
    """Open a sequence with one element per row, inferring the modality from the elements."""
    first: Any = next((value for value in values if value is not None), "")
    if isinstance(first, Image.Image | bytes | Path) or _are_image_paths(values):
        return Source.from_columns(_SOURCE_NAME, {"image": values}, "image")
    if isinstance(first, Mapping):
        if not all(isinstance(row, Mapping) for row in values):
            raise DataError("If one row of the data is a dict, all rows must be.")
        source = create_record_source(_SOURCE_NAME, lambda: ((row, 0) for row in values))
        return replace(source, iter_chunks=lambda: map(_convert_chunk, source.iter_chunks()))
    is_matrix = isinstance(values, np.ndarray) and values.ndim > 1
    if not len(values) or (not is_matrix and any(isinstance(value, str) for value in values)):
        return Source.from_columns(_SOURCE_NAME, {"text": values}, "text")
    try:
        dimension_count = np.ndim(first)
    except ValueError:
        raise DataError("The rows of the data must have the same shape.") from None
    if dimension_count > 1:
        if np.asarray(first).dtype == np.uint8 and (dimension_count == 2 or np.shape(first)[-1] in (1, 3, 4)):
            return Source.from_columns(_SOURCE_NAME, {"image": values}, "image")
        return Source.from_columns(_SOURCE_NAME, {"array": values}, "array")
    try:
        table = np.asarray(values, dtype=None if hasattr(first, "dtype") else object)
        table = table.reshape(len(table), np.asarray(first).size)
    except ValueError:
        raise DataError("The rows of the data must have the same length.") from None
    validate_column_count(_SOURCE_NAME, table.shape[1])
    columns = {f"x{index}": convert_column(column) for index, column in enumerate(table.T)}
    return Source.from_columns(_SOURCE_NAME, columns, "array")


def _convert_chunk(chunk: Chunk) -> Chunk:
    return {name: _convert_elements(cells) for name, cells in chunk.items()}


def _are_image_paths(values: Column) -> bool:
    return len(values) > 0 and all(
        isinstance(value, str) and Path(value).suffix.lower() in IMAGE_SUFFIXES and os.path.isfile(value)  # noqa: PTH113
        for value in values
    )


def _unwrap_element(name: str, element: Any) -> object:
    """Return the only value of a nested list or an array."""
    element = element.tolist() if isinstance(element, np.ndarray) else element
    if not isinstance(element, list | tuple):
        return element
    if len(element) != 1:
        hint = "" if name in ("target", "answer") else f" {MULTI_LABEL_HINT}"
        raise DataError(f"Expected one {name} per row, got {len(element)}: {str(element)[:60]}.{hint}")
    return _unwrap_element(name, element[0])


def add_column(source: Source, name: str, values: object) -> Source:
    """Return a copy of `source` with an added or replaced column, such as labels that were passed separately."""
    column = convert_column(values)
    if isinstance(column, np.ndarray) and column.ndim > 1:
        if column.size != len(column):
            raise DataError(f"Expected one {name} per row, got elements of shape {column.shape[1:]}.")
        column = column.reshape(-1)
    elif any(
        issubclass(kind, list | tuple | np.ndarray)
        for kind in set(map(type, column[:1] if isinstance(column, np.ndarray) else column))
    ):
        column = [_unwrap_element(name, element) for element in column]
    return _attach_column(source, name, column)


def add_label_sets(source: Source, name: str, values: Any) -> Source:
    """Add a multi-label column. A matrix of zeros and ones indicates labels by the names or indices of its columns."""
    names = list(getattr(values, "columns", ()))
    values = convert_tensor(values.toarray() if hasattr(values, "toarray") else values)
    if len(getattr(values, "shape", ())) == 2 and np.isin(matrix := np.asarray(values), (0, 1)).all():
        names = names or list(range(matrix.shape[1]))
        values = [[names[index] for index in np.flatnonzero(row)] for row in matrix]
    elif len(names) > 1:
        raise DataError("With one column for each label, each cell of the labels must be 0 or 1.")
    return _attach_column(source, name, convert_column(values))


def _attach_column(source: Source, name: str, column: Column) -> Source:
    for _ in Source.from_columns(source.name, {name: column}).iter_chunks():  # enforces the cell length limit
        pass

    def iter_chunks() -> Iterator[Chunk]:
        start = 0
        for chunk in source.iter_chunks():
            end = start + count_rows(chunk)
            if end <= len(column):
                yield chunk | {name: column[start:end]}
            start = end
        if start != len(column):
            raise DataError(f"Expected one {name} per row, got {start:,} rows but {len(column):,} values.")

    columns = [*(other for other in source.columns if other != name), name]
    return replace(source, columns=columns, iter_chunks=iter_chunks, shards=[])


def concatenate_sources(sources: list[Source]) -> Source:
    """Copy the rows of `sources`, which must have the same columns, into one in-memory source."""
    chunks = [chunk for source in sources for chunk in source.iter_chunks()]
    columns = {name: [cell for chunk in chunks for cell in copy(chunk[name])] for name in sources[0].columns}
    return Source.from_columns(sources[0].name, columns, sources[0].modality)
