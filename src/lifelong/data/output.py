"""Streaming writers for prediction tables, selected by file suffix."""

import csv
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from lifelong.data.delimited import escape_formula
from lifelong.data.source import Chunk, Column, Source
from lifelong.data.streams import escape_surrogates
from lifelong.errors import ConfigError, DataError, get_choice

_MAX_SHEET_ROW_COUNT = 1_048_576


def _convert_cell(cell: object) -> object:
    """Return `cell` as a Python value that every format can encode."""
    if isinstance(cell, str):
        return cell if cell.isascii() else escape_surrogates(cell)
    return cell.tolist() if isinstance(cell, np.ndarray | np.generic) else cell


def convert_chunk(chunk: Chunk) -> Chunk:
    """Convert the cells of `chunk`, which may be copied from the input, to values that every format can encode."""
    return {name: list(map(_convert_cell, cells)) for name, cells in chunk.items()}


def _escape_cell(cell: object) -> object:
    return escape_formula(cell) if isinstance(cell, str) else cell


def iter_records(chunks: Iterable[Chunk]) -> Iterator[tuple[Any, ...]]:
    """Yield the header, and then each row."""
    for index, chunk in enumerate(chunks):
        if index == 0:
            yield tuple(chunk)
        yield from zip(*chunk.values(), strict=True)


def format_cell(cell: object) -> str:
    """Format an output cell, with None as "" and booleans in lowercase."""
    if isinstance(cell, bool):
        return str(cell).lower()
    return "" if cell is None else str(cell)


def write_csv(chunks: Iterable[Chunk], stream: TextIO, delimiter: str = ",") -> None:
    """Write `chunks` to `stream` as delimited text."""
    formatted = (
        chunk | {name: list(map(format_cell, chunk[name])) for name in chunk.keys() & {"unknown"}} for chunk in chunks
    )
    csv.writer(stream, delimiter=delimiter, lineterminator="\n").writerows(iter_records(formatted))


def _write_delimited(chunks: Iterable[Chunk], path: Path, delimiter: str) -> None:
    escaped = (
        {escape_formula(name): list(map(_escape_cell, cells)) for name, cells in chunk.items()} for chunk in chunks
    )
    with path.open("w", encoding="utf-8", newline="") as stream:
        write_csv(escaped, stream, delimiter)


def _write_json_lines(chunks: Iterable[Chunk], path: Path) -> None:
    records = iter_records(chunks)
    header = next(records)
    with path.open("w", encoding="utf-8") as stream:
        for record in records:
            cells = (None if isinstance(cell, float) and not math.isfinite(cell) else cell for cell in record)
            print(json.dumps(dict(zip(header, cells, strict=True)), ensure_ascii=False, default=str), file=stream)


def _write_parquet(chunks: Iterable[Chunk], path: Path, column_types: Mapping[str, str]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def build_array(name: str, cells: Column) -> pa.Array:
        if isinstance(cells, np.ndarray):  # vectors (rows, size)
            return pa.FixedSizeListArray.from_arrays(cells.reshape(-1), cells.shape[1])
        if name in column_types:
            return pa.array(cells, pa.type_for_alias(column_types[name]))
        # Labels and copied input columns are written as strings, so that all chunks have the same Arrow schema.
        return pa.array([None if cell is None else str(cell) for cell in cells], pa.string())

    tables = (pa.table({name: build_array(name, cells) for name, cells in chunk.items()}) for chunk in chunks)
    first_table = next(tables)
    with pq.ParquetWriter(path, first_table.schema) as writer:
        for table in chain([first_table], tables):
            writer.write_table(table)


def _write_workbook(chunks: Iterable[Chunk], path: Path) -> None:
    import xlsxwriter

    with xlsxwriter.Workbook(path, {"constant_memory": True}) as book:
        sheet = book.add_worksheet()
        for row_index, record in enumerate(iter_records(chunks)):
            for column_index, cell in enumerate(record):
                if isinstance(cell, int | float) and abs(cell) < 2**53:  # a sheet holds finite doubles
                    error_code = sheet.write(row_index, column_index, cell)
                else:  # write_string never creates a formula or a link
                    error_code = sheet.write_string(row_index, column_index, "" if cell != cell else format_cell(cell))
                if error_code:
                    raise DataError(
                        f"An xlsx sheet is limited to {_MAX_SHEET_ROW_COUNT:,} rows and 32,767 characters per cell. "
                        "Write CSV instead."
                    )


def _select_writer(path: Path, column_types: Mapping[str, str]) -> Callable[[Iterable[Chunk], Path], None]:
    writers: dict[str, Callable[[Iterable[Chunk], Path], None]] = {
        ".csv": partial(_write_delimited, delimiter=","),
        ".tsv": partial(_write_delimited, delimiter="\t"),
        ".jsonl": _write_json_lines,
        ".parquet": partial(_write_parquet, column_types=column_types),
        ".xlsx": _write_workbook,
    }
    return get_choice("output format", path.suffix.lower(), writers)


def validate_output_path(path: Path) -> None:
    """Raise `ConfigError` unless `path` has the suffix of a table format, and its directory exists."""
    _select_writer(path, {})
    if not path.parent.is_dir():
        raise ConfigError(f'Cannot write "{path.name}": the directory "{path.parent}" does not exist.')


def require_distinct_output(path: Path, source: Source) -> None:
    """Raise `ConfigError` if `path` is one of the files of `source`, under any name."""
    for input_path in (file.path for file in source.shards or [source] if file.path and path.exists()):
        if os.path.samestat(path.stat(), os.fstat(0) if str(input_path) == "-" else input_path.stat()):
            raise ConfigError(f'`output` would overwrite the input file "{path}". Choose another path.')


def write_file(chunks: Iterable[Chunk], path: Path, column_types: Mapping[str, str] | None = None) -> None:
    """Write `chunks` to `path` atomically, in the format of its suffix.

    `column_types` names the Arrow type of each Parquet column that is not a string.
    """
    validate_output_path(path)
    write = _select_writer(path, column_types or {})
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        write(chunks, temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
