"""Sources from paths: table files, directories of table shards, and images."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from lifelong import progress
from lifelong.data.delimited import read_delimited
from lifelong.data.header import ReadRequest
from lifelong.data.images import IMAGE_SUFFIXES
from lifelong.data.records import read_json, read_start
from lifelong.data.source import (
    SHARD_KEY,
    Chunk,
    Source,
    convert_arrow_column,
    count_rows,
    get_chunk_size,
    validate_source,
)
from lifelong.data.streams import STANDARD_INPUT, InputFile, escape_surrogates, get_format_suffix
from lifelong.data.workbooks import read_workbook
from lifelong.errors import DataError, format_count, format_names

_MAX_PARQUET_CHUNK_BYTES = 64 << 20
_SYSTEM_FILE_NAMES = {"thumbs.db", "desktop.ini"}


def _read_parquet(file: InputFile, request: ReadRequest) -> Source:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def wrap_error(error: Exception) -> DataError:
        return DataError(f"{file.name} cannot be read as Parquet ({error}).")

    try:
        with file.open_bytes() as stream, pq.ParquetFile(stream) as parquet_file:
            schema, metadata = parquet_file.schema_arrow, parquet_file.metadata
    except (pa.ArrowException, OSError) as error:
        raise wrap_error(error) from None
    columns = [name for name in schema.names if not name.startswith("__index_level_")]
    byte_count = sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))
    bytes_per_row = byte_count // max(1, metadata.num_rows) + 1
    chunk_size = max(1, min(get_chunk_size(len(columns)), _MAX_PARQUET_CHUNK_BYTES // bytes_per_row))

    def iter_chunks() -> Iterator[Chunk]:
        try:
            with file.open_bytes() as stream, pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False) as reader:
                for batch in reader.iter_batches(chunk_size, columns=columns, use_threads=False):
                    yield {
                        name: convert_arrow_column(column)
                        for name, column in zip(batch.column_names, batch.columns, strict=True)
                    }
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise wrap_error(error) from None

    return validate_source(Source(name=file.name, columns=columns, iter_chunks=iter_chunks))


def _read_unnamed_format(file: InputFile, request: ReadRequest) -> Source:
    """Read a text file whose name does not tell JSON from a delimited table."""
    return (read_json if read_start(file).startswith(("{", "[")) else read_delimited)(file, request)


READERS: dict[str, Callable[[InputFile, ReadRequest], Source]] = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".psv", ".txt", ".dat", ".data"), read_delimited),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), read_json),
    **dict.fromkeys((".parquet", ".pq"), _read_parquet),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls"), read_workbook),
}
_SHARD_SUFFIXES = READERS.keys() - {".txt", ".dat", ".data", ".json"}  # these are often notes or metadata


def _read_images(path: Path) -> Source:
    """Read an image file, or a directory of images whose top-level subdirectory names are the labels."""
    name = escape_surrogates(path)
    if path.is_file():
        return Source.from_columns(name, {"image": [path], "file": [escape_surrogates(path.name)]}, "image")
    entries = [entry for child in path.iterdir() for entry in (child.rglob("*") if child.is_dir() else [child])]
    files = sorted(entry.relative_to(path) for entry in entries if not entry.is_dir())
    files = [file for file in files if not any(part.startswith((".", "__MACOSX")) for part in file.parts)]
    images = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
    if not images:
        raise DataError(
            f'The directory "{name}" contains no images. '
            "Expected one subdirectory of images per label, or only table files."
        )
    others = [file for file in files if file.suffix.lower() not in IMAGE_SUFFIXES]
    if skipped := [file for file in others if file.name.lower() not in _SYSTEM_FILE_NAMES]:
        progress.logger.warning(f"Skipped {format_count(len(skipped), 'non-image file')}: {format_names(skipped, 3)}.")
    columns: Chunk = {"image": [path / file for file in images]}
    if any(len(file.parts) > 1 for file in images):
        columns["label"] = [file.parts[0] if len(file.parts) > 1 else None for file in images]
    columns["file"] = [escape_surrogates(file.as_posix()) for file in images]
    return Source.from_columns(name, columns, "image")


def _find_shards(directory: Path) -> list[Path]:
    """Return the table files in `directory`, or an empty list if it contains images or subdirectories."""
    entries = sorted(entry for entry in directory.iterdir() if not entry.name.startswith((".", "_", "~$")))
    if any(entry.is_dir() or entry.suffix.lower() in IMAGE_SUFFIXES for entry in entries):
        return []
    shards = [entry for entry in entries if get_format_suffix(entry) in _SHARD_SUFFIXES]
    shards = shards or [entry for entry in entries if get_format_suffix(entry) == ".json"]
    if shards and (skipped := sorted({entry.name for entry in entries} - {shard.name for shard in shards})):
        progress.logger.warning(f"Skipped {format_count(len(skipped), 'other file')}: {format_names(skipped, 3)}.")
    return shards


def _iter_renamed_chunks(shard: Source, columns: list[str]) -> Iterator[Chunk]:
    for chunk in shard.iter_chunks():
        yield {name: chunk[shard.find_column(name) or name] for name in columns}


def _read_shards(directory: Path, shard_paths: list[Path], request: ReadRequest) -> Source:
    shards = [open_path(path, request) for path in shard_paths]
    columns = shards[0].columns
    for shard in shards:
        if len(shard.columns) != len(columns) or not all(map(shard.find_column, columns)):
            raise DataError(
                f"{shard.name} must have the same columns as {shards[0].name}, got {format_names(shard.columns)}."
            )
    shards = [
        replace(shard, columns=columns, iter_chunks=partial(_iter_renamed_chunks, shard, columns)) for shard in shards
    ]

    def iter_chunks() -> Iterator[Chunk]:
        for index, shard in enumerate(shards):
            for chunk in shard.iter_chunks():
                yield chunk | {SHARD_KEY: [index] * count_rows(chunk)}

    name = escape_surrogates(directory)
    return replace(shards[0], name=name, iter_chunks=iter_chunks, shards=shards, base_directory=directory, path=None)


def open_file(file: InputFile, request: ReadRequest) -> Source:
    """Open a table file with the reader for its format."""
    if file.suffix and file.suffix not in READERS:
        raise DataError(
            f"{file.name} has an unsupported format. Expected a directory of images, or a table file: "
            "CSV, TSV, JSON, JSON Lines, Parquet, xlsx or xls."
        )
    return READERS.get(file.suffix, _read_unnamed_format)(file, request)


def require_path(path: Path) -> Path:
    """Return `path`, or raise a `DataError` unless it exists or is "-", for standard input."""
    if path != STANDARD_INPUT and not path.exists():
        raise DataError(f'No such file or directory: "{escape_surrogates(path)}".')
    return path


def open_path(path: Path, request: ReadRequest | None = None) -> Source:
    """Open a file, a directory or standard input."""
    request = request or ReadRequest()
    if require_path(path).is_dir() and (shard_paths := _find_shards(path)):
        return _read_shards(path, shard_paths, request)
    if path.is_dir() or path.suffix.lower() in IMAGE_SUFFIXES:
        return _read_images(path)
    source = open_file(InputFile.from_path(path, request.options.get("encoding")), request)
    return replace(source, base_directory=path.parent, path=path)
