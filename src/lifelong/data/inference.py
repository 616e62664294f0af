"""Inference of a schema from a model's first file."""

import re
from pathlib import Path

import numpy as np
from PIL import Image

from lifelong import progress
from lifelong.data.annotations import find_annotation_columns
from lifelong.data.arrays import is_array
from lifelong.data.cells import get_cell_text, get_distinct_texts, is_missing, parse_value
from lifelong.data.columns import ColumnParser
from lifelong.data.evidence import FileEvidence
from lifelong.data.images import IMAGE_SUFFIXES
from lifelong.data.label_sets import DEFAULT_LABEL_SEPARATOR
from lifelong.data.schema import ColumnSelection, InputKind, Schema
from lifelong.data.source import Chunk, Column, Source, count_rows, get_chunk_size, normalize_name
from lifelong.errors import DataError, format_names

_MIN_SAMPLE_SIZE = 20  # cells needed to conclude that a column is numeric or an identifier
_MIN_CONCLUSIVE_COUNT = 500  # cells of the first chunk that can make it unnecessary to read the rest
_MAX_SAMPLED_LENGTH = 1000  # characters of a cell after the first chunk
_SERIAL_NAME_PATTERN = re.compile(r"(^|[\W_])(no|nr|num|number|key|ref)\.?$|#")
_IDENTIFIER_NAME_PATTERN = re.compile(r"(^|[\W_])(id|uuid|guid)$|^id[\W_]")
_INDEX_NAME_PATTERN = re.compile(r"(^|[\W_])index$|^unnamed: \d+$")
_ROW_NAME_PATTERN = re.compile(r"_?((row|record)[ _]?)?(id|uuid|guid)|index|unnamed: \d+")


def infer_schema(source: Source, selection: ColumnSelection) -> Schema:
    """Infer a schema from `source` and the user's `selection`. Of a directory, the first file with rows is read."""
    for file in source.shards or [source]:
        if first_chunk := next(file.iter_chunks(), None):
            break
    else:
        raise DataError(f"{source.name} has no rows.")
    problem_type = selection.problem_type
    default_names = problem_type.default_columns
    target = selection.target_column or next(filter(source.find_column, default_names), default_names[-1])
    schema = Schema(
        problem_type=problem_type,
        target=source.require_column(target, problem_type.keyword),
        task_column=selection.task_column and source.require_column(selection.task_column, "task_column"),
        id_column=selection.id_column and source.require_column(selection.id_column, "id_column"),
        weight_column=selection.weight and source.require_column(selection.weight, "weight"),
        label_separator=(selection.label_separator or DEFAULT_LABEL_SEPARATOR) if selection.is_multi_label else None,
    )
    categories = [source.require_column(name, "categories") for name in selection.categories]
    names = [source.require_column(name, "inputs") for name in selection.inputs] or _select_inputs(source, schema)
    numeric_targets = [schema.target] if schema.is_regression else []
    evidence = FileEvidence(file, [name for name in names + numeric_targets if name not in categories], selection)
    if not selection.inputs and not source.modality and len(names) > 1:
        candidates = [name for name in names if name not in categories]
        identifiers = [name for name in candidates if _is_identifier(name, first_chunk[name], evidence)]
        if identifiers and identifiers != names:
            progress.logger.warning(
                f"Ignoring {format_names(identifiers)} as a row identifier. To use it, pass `inputs`."
            )
            names = [name for name in names if name not in identifiers]
            keys = (name for name in identifiers if _is_key(name, first_chunk[name]))
            schema.id_column = schema.id_column or next(keys, None)
    if schema.is_generation:
        schema.inputs = dict.fromkeys(names, "text")
        return schema
    kinds = {name: "word" if name in categories else _get_evident_kind(name, first_chunk[name]) for name in names}
    sample = _sample_columns(file, first_chunk, [name for name in names if not kinds[name]] + numeric_targets)
    parsers = {name: ColumnParser(name, evidence) for name in sample}
    schema.inputs = {name: kinds[name] or _infer_kind(parsers[name], sample[name], len(names) == 1) for name in names}
    for name in numeric_targets:
        parsers[name].infer_format(sample[name])
    schema.column_formats = {
        name: parsers[name].first_format for name in schema.get_columns("number", "category") + numeric_targets
    }
    _share_decimal_mark(schema)
    image_columns = schema.get_columns("image", "array")
    if len(image_columns) > 1 or (image_columns and schema.get_columns("text")):
        raise DataError(
            f"`inputs` may include text, one image column or one array column, got {format_names(schema.inputs)}."
        )
    return schema


def _select_inputs(source: Source, schema: Schema) -> list[str]:
    """Return the input column with a default name, or else all columns that have no other role."""
    roles = (schema.target, schema.task_column, schema.id_column, schema.weight_column)
    excluded = {*roles, *find_annotation_columns(source.columns)}
    candidates = [source.require_column(name, "inputs") for name in source.columns if name not in excluded]
    if not candidates:
        raise DataError(f"{source.name} has no input column: it has only {format_names(source.columns)}.")
    default_names = ("question", "prompt", "text") if schema.is_generation else ("text", "image")
    names = [name for name in map(source.find_column, default_names) if name and name in candidates][:1] or candidates
    if not source.modality and len(names) < len(candidates):
        progress.logger.warning(
            f'Using only the column "{names[0]}", and ignoring '
            f"{format_names((name for name in candidates if name != names[0]), 5)}. Select other columns with `inputs`."
        )
    return names


def _share_decimal_mark(schema: Schema) -> None:
    """Give the file's decimal mark, if it has only one, to the columns that have no decimals yet."""
    formats = [column_format for column_format in schema.column_formats.values() if not column_format["has_words"]]
    if len(marks := {column_format["decimal_mark"] for column_format in formats} - {None}) == 1:
        for column_format in formats:
            (column_format["decimal_mark"],) = marks


def _is_conclusive(cells: Column) -> bool:
    """Return whether `cells` are typed numbers, or many decimals or words. Integers, for example, may precede codes."""
    if isinstance(cells, np.ndarray):
        return True
    texts = [text for cell in cells if not is_missing(text := get_cell_text(cell).strip())]
    if len(texts) < _MIN_CONCLUSIVE_COUNT:
        return False
    try:
        return not all(number.is_integer() for number in list(map(float, texts)))
    except ValueError:
        return not any(map(parse_value, texts[:: len(texts) // _MIN_CONCLUSIVE_COUNT]))


def _sample_columns(source: Source, first_chunk: Chunk, names: list[str]) -> Chunk:
    """Return the columns `names` of the first chunk, extended if necessary by a uniform sample of later rows."""
    later: dict[str, list[object]] = {name: [] for name in names if not _is_conclusive(first_chunk[name])}
    keys, generator, threshold = np.empty(0), np.random.default_rng(0), 1.0
    chunks = source.iter_chunks() if later else iter(())
    next(chunks, None)
    for chunk in chunks:
        chunk_keys = generator.random(count_rows(chunk))
        indices = np.flatnonzero(chunk_keys < threshold).tolist()
        keys = np.concatenate([keys, chunk_keys[indices]])
        for name, cells in later.items():
            cells += (_truncate_cell(chunk[name][index]) for index in indices)
        if len(keys) > get_chunk_size(len(later)):
            indices = np.flatnonzero(keys < (threshold := threshold / 2)).tolist()
            keys, later = keys[indices], {name: [cells[index] for index in indices] for name, cells in later.items()}
    return {name: [*first_chunk[name], *later[name]] if later.get(name) else first_chunk[name] for name in names}


def _truncate_cell(cell: object) -> object:
    return cell[:_MAX_SAMPLED_LENGTH] if isinstance(cell, str) and len(cell) > _MAX_SAMPLED_LENGTH else cell


def _split_name(name: str) -> str:
    return normalize_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))  # splits camelCase


def _is_key(name: str, cells: Column) -> bool:
    """Return whether an identifier column is unique and, unlike a row counter, is named as an identifier."""
    is_named = _IDENTIFIER_NAME_PATTERN.search(_split_name(name)) or _SERIAL_NAME_PATTERN.search(_split_name(name))
    return bool(is_named) and len(get_distinct_texts(cells)) == len(cells)


def _is_identifier(column: str, cells: Column, evidence: FileEvidence) -> bool:
    if _get_evident_kind(column, cells) or (isinstance(cells, np.ndarray) and not np.all(cells == cells.round())):
        return False
    # A data frame converts an integer column to floats as soon as one value is missing.
    texts = [text.removesuffix(".0") for text in get_distinct_texts(cells)]
    name, distinct_fraction = _split_name(column), len(texts) / len(cells)
    is_large, is_unique = len(texts) >= _MIN_SAMPLE_SIZE, distinct_fraction >= 0.95
    if _IDENTIFIER_NAME_PATTERN.search(name) or _INDEX_NAME_PATTERN.search(name):
        if any("." in text and text.lstrip("-").replace(".", "", 1).isdecimal() for text in texts):
            return False
        if _ROW_NAME_PATTERN.fullmatch(name):
            return is_large or distinct_fraction > 0.5
        # Unlike "ticket_id", a "store_id" that has few values is a category.
        return is_unique or (is_large and distinct_fraction >= 0.5 and not _INDEX_NAME_PATTERN.search(name))
    if not is_large or distinct_fraction < 0.8 or any(" " in text or _has_image_suffix(text) for text in texts):
        return False
    if all(text.isdecimal() and len(text) < 100 for text in texts):
        numbers = list(map(int, texts))
        is_counter = max(numbers) - min(numbers) == len(texts) - 1 and (
            len(texts) == len(cells) or numbers == sorted(numbers)
        )
        return is_counter or (bool(_SERIAL_NAME_PATTERN.search(name)) and numbers == sorted(numbers))
    _, words = ColumnParser(column, evidence).infer_format(cells)
    return words is not None and len(set(words)) > 0.9 * len(texts)


def _has_image_suffix(text: str) -> bool:
    return f".{text.strip().rpartition('.')[2].lower()}" in IMAGE_SUFFIXES and "." in text


def _get_evident_kind(name: str, cells: Column) -> InputKind | None:
    """Return the kind that the column's name or the type of its first value determines, if any."""
    first_cell = next((cell for cell in cells if not isinstance(cell, str | float | None) or get_cell_text(cell)), None)
    if isinstance(first_cell, Image.Image | bytes | Path) or normalize_name(name) == "image":
        return "image"
    if isinstance(first_cell, dict) and "bytes" in first_cell:  # the Hugging Face image encoding
        return "image"
    if normalize_name(name) == "text" and isinstance(first_cell, str):
        return "text"
    if is_array(first_cell):
        return "array"
    return "text" if normalize_name(name) == "text" else None


def _infer_kind(parser: ColumnParser, cells: Column, is_only_input: bool) -> InputKind:
    if kind := _get_evident_kind(parser.column, cells):
        return kind
    numbers, all_words = parser.infer_format(cells)
    number_count = np.isfinite(numbers).sum()
    words = [word for word in ([] if all_words is None else all_words) if not is_missing(word)]
    if not words:
        # A small numeric sample does not rule out words in later files, and a category column accepts both.
        return "number" if number_count >= _MIN_SAMPLE_SIZE else "category"
    if len(words) < 0.1 * number_count:
        raise DataError(
            f'Column "{parser.column}" is mostly numeric, but also contains {format_names(dict.fromkeys(words), 3)}. '
            "Correct those cells, or list the column in `categories`."
        )
    texts = [text for text in map(get_cell_text, cells) if text.strip()]
    if all(map(_has_image_suffix, texts)):
        return "image"
    has_high_cardinality = len(set(texts)) > min(len(texts) / 2, 200)
    if is_only_input and (has_high_cardinality or any(" " in text.strip() for text in texts)):
        return "text"
    has_long_texts = np.mean([len(text.split()) + len(text) / 20 for text in texts]) >= 4
    return "text" if has_high_cardinality and has_long_texts else "category"
