"""The reader for JSON Lines files and JSON documents."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from lifelong.data import limits
from lifelong.data.header import ReadRequest
from lifelong.data.source import (
    MAX_CHUNK_LENGTH,
    Chunk,
    NumericString,
    Source,
    get_chunk_size,
    validate_column_count,
    validate_source,
)
from lifelong.data.streams import InputFile
from lifelong.errors import DataError

type Record = Mapping[Any, Any]


def create_record_source(name: str, iter_records: Callable[[], Iterable[tuple[Record, int]]]) -> Source:
    """Create a source from records, each paired with its length in the file. Absent keys are missing values."""
    keys: dict[object, None] = {}
    for record, _ in iter_records():
        keys.update(dict.fromkeys(record))
        validate_column_count(name, len(keys))
    chunk_size = get_chunk_size(len(keys))

    def iter_chunks() -> Iterator[Chunk]:
        records, total_length = [], 0
        for record, length in iter_records() if keys else ():
            records.append(record)
            if len(records) == chunk_size or (total_length := total_length + length) > MAX_CHUNK_LENGTH:
                yield {str(key): [record.get(key) for record in records] for key in keys}
                records, total_length = [], 0
        if records:
            yield {str(key): [record.get(key) for record in records] for key in keys}

    return validate_source(Source(name=name, columns=list(map(str, keys)), iter_chunks=iter_chunks))


def _parse_json(text: str, name: str, line_number: int = 1) -> Any:
    try:
        return json.loads(text, parse_int=NumericString, parse_float=NumericString)
    except json.JSONDecodeError as error:
        line_number += text.rstrip().count("\n", 0, error.pos)
        raise DataError(f"{name}, line {line_number}: invalid JSON ({error.msg}: column {error.colno}).") from None
    except RecursionError:
        raise DataError(f"{name}, line {line_number}: the JSON is nested too deeply.") from None


def _iter_line_records(file: InputFile) -> Iterator[tuple[Record, int]]:
    for line_number, line in enumerate(file.iter_lines(), 1):
        if line := line.lstrip("\ufeff").strip():
            if not isinstance(record := _parse_json(line, file.name, line_number), dict):
                raise DataError(f"{file.name}, line {line_number}: expected one JSON object per line.")
            yield record, len(line)


def _extract_records(document: Any, name: str) -> list[Record]:
    """Return the rows of an array of objects or texts, or of an object in any layout that pandas writes."""
    match document:
        case [*rows] if all(isinstance(row, dict) for row in rows):
            return rows
        case [*texts] if all(type(text) is str for text in texts):
            return [{"text": text} for text in texts]
        case {"columns": [*columns], "data": [*rows]} | [[*columns], *rows] if all(
            isinstance(row, list) and len(row) == len(columns) for row in rows
        ):
            return [dict(zip(map(str, columns), row, strict=True)) for row in rows]
        case dict():
            values = list(document.values())
            tables = [value for value in values if isinstance(value, list) and value and isinstance(value[0], dict)]
            if all(isinstance(value, list) and len(value) == len(values[0]) for value in values) and tables != values:
                return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
            if len(tables) == 1:
                return _extract_records(tables[0], name)
            if all(isinstance(value, dict) for value in values):
                if all(key.isdecimal() for key in document):
                    return values
                records: dict[str, dict[str, Any]] = {}
                for column, cells in document.items():
                    for row_key, cell in cells.items():
                        records.setdefault(row_key, {})[column] = cell
                return list(records.values())
            if not tables:
                return [document]
    raise DataError(f"{name} must hold one table: an array of objects, with one object per row.")


def read_start(file: InputFile) -> str:
    """Return the first characters of a text file, without leading whitespace."""
    with file.open_text() as stream:
        return stream.read(limits.MAX_CELL_LENGTH).lstrip()


def read_json(file: InputFile, request: ReadRequest) -> Source:
    """Open JSON Lines, which are streamed, or a JSON document, which is loaded whole."""
    first_line, _, remainder = read_start(file).partition("\n")
    if file.suffix in (".jsonl", ".ndjson"):
        is_document = first_line.startswith("[") or first_line.strip() == "{"
    else:
        is_document = not first_line.rstrip().endswith("}") or not remainder.lstrip().startswith("{")
    if not is_document or not first_line:
        return create_record_source(file.name, lambda: _iter_line_records(file))
    with file.open_text() as stream:
        records = _extract_records(_parse_json(stream.read(), file.name), file.name)
    return create_record_source(file.name, lambda: ((record, 0) for record in records))
