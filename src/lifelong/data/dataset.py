"""Parsing and validation of a source according to a model's schema."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from lifelong import progress
from lifelong.data import limits
from lifelong.data.annotations import find_annotation_columns
from lifelong.data.arrays import is_array, stack_arrays
from lifelong.data.cells import ERROR_VALUES, get_cell_text, parse_words
from lifelong.data.columns import ColumnParser, create_default_format
from lifelong.data.evidence import FileEvidence
from lifelong.data.format1 import Format1ColumnParser
from lifelong.data.images import ImageInput, convert_to_rgb
from lifelong.data.label_sets import LabelSetParser
from lifelong.data.labels import LabelParser, parse_identifier
from lifelong.data.rows import Label, Rows
from lifelong.data.schema import ColumnSelection, InputKind, Schema
from lifelong.data.source import SHARD_KEY, Chunk, Source, count_rows, validate_name
from lifelong.errors import ConfigError, DataError, format_count, format_names


class Dataset:
    """A reusable iterable of `Rows` that keeps one chunk in memory at a time.

    The target column is read only if `is_labeled` is true, and task names only if `use_tasks` is true. In generation,
    `skill` is the class label of every row that has an answer. `known_labels` are the model's labels.
    """

    def __init__(
        self,
        source: Source,
        schema: Schema,
        selection: ColumnSelection,
        *,
        is_labeled: bool,
        use_tasks: bool = True,
        skill: str = "",
        known_labels: Iterable[Label] = (),
    ) -> None:
        self.source, self.schema, self.skill, self._selection = source, schema, skill, selection
        self.target_column = self._resolve_target_column(selection) if is_labeled else None
        task_column = self._resolve_column(
            selection.task_column, None if selection.task else schema.task_column, "task_column"
        )
        self.task_column, self.task = (task_column, selection.task) if use_tasks else (None, None)
        id_column = self._resolve_column(selection.id_column, schema.id_column, "id_column")
        weight_column = self._resolve_column(selection.weight, schema.weight_column, "weight")
        self.id_column, self.weight_column = (id_column, weight_column) if is_labeled else (None, None)
        roles = (self.target_column, task_column, id_column, weight_column, *find_annotation_columns(source.columns))
        self._other_columns = [name for name in source.columns if name not in roles]
        self._stacked_columns: list[str] = []  # the source columns that form the model's one vector column
        self._split_column: str | None = None  # the source's vector column that holds the model's table columns
        self.input_columns = self._resolve_input_columns(selection.inputs)
        if self.target_column in self.input_columns.values():
            raise ConfigError(f'"{self.target_column}" is the column to predict, so it cannot also be in `inputs`.')
        self._labels = (
            LabelSetParser(known_labels, self._iter_target_cells, selection.label_separator or schema.label_separator)
            if schema.label_separator
            else LabelParser(known_labels, self._iter_target_cells)
        )
        self._array_shape: tuple[int, ...] | None = None
        self._error_counts: Counter[str] = Counter()  # of spreadsheet error values, by column
        self._has_reported_errors = False

    @property
    def unused_columns(self) -> list[str]:
        """The source columns that the model does not read."""
        used = {*self.input_columns.values(), *self._stacked_columns, self._split_column}
        return [] if self.source.modality else [name for name in self._other_columns if name not in used]

    @property
    def has_empty_label_cells(self) -> bool:
        """Whether an empty cell has been read as a row to which no label applies."""
        return isinstance(self._labels, LabelSetParser) and self._labels.has_empty_cells

    @property
    def has_tasks(self) -> bool:
        """Whether the rows have task names."""
        return bool(self.task_column or self.task)

    def _resolve_target_column(self, selection: ColumnSelection) -> str:
        problem_type, keyword = self.schema.problem_type, self.schema.problem_type.keyword
        if not selection.target_column:
            column = next(filter(None, map(self.source.find_column, self.schema.target_names)), None)
            return column or self.source.require_column(self.schema.target, keyword)
        if selection.problem_type != problem_type:
            raise ConfigError(
                f"`{selection.problem_type.keyword}` does not apply to a {problem_type} model. "
                f"Select the column to predict with `{keyword}`."
            )
        return self.source.require_column(selection.target_column, keyword)

    def _resolve_column(self, selected: str | None, saved: str | None, parameter: str) -> str | None:
        if selected:
            return self.source.require_column(selected, parameter)
        return saved and self.source.find_column(saved)

    def _resolve_input_columns(self, selected: Sequence[str]) -> dict[str, str]:
        """Map each of the schema's inputs to a source column, by name if possible and otherwise by position."""
        source, schema, expected = self.source, self.schema, list(self.schema.inputs)
        if modality := source.modality:
            columns = [name for name in self._other_columns if name not in ("file", "label")]
            kinds = {"array" if name in schema.table_columns else kind for name, kind in schema.inputs.items()}
            if kinds != {modality} and (modality == "image" or len(columns) != len(expected) or len(kinds) == 1):
                content = {"text": "text", "image": "images", "array": "numbers"}[modality]
                raise DataError(f"The model expects {schema.input_description}, but {source.name} contains {content}.")
            if schema.get_columns("array") == expected and len(columns) > 1:
                self._stacked_columns, columns = columns, columns[:1]
        else:
            columns = [source.require_column(name, "inputs") for name in selected]
            matches = {name: source.find_column(name) for name in expected}
            missing = [name for name in expected if matches[name] is None]
            if not missing and (not columns or set(columns) == set(matches.values())):
                return {name: column or name for name, column in matches.items()}
            if len(expected) > 1 and missing == schema.table_columns == expected:
                self._split_column = self._find_vector_column(columns or self._other_columns)
                if self._split_column:
                    return {name: name for name in expected}
            if not columns and source.has_header:
                raise DataError(
                    f"The model expects {schema.input_description}, but {source.name} has no column "
                    f"{format_names(missing)}. {source.describe_columns('inputs')}"
                )
            columns = columns or self._other_columns
        if len(columns) != len(expected):
            remedy = "" if modality else " Select them in that order with `inputs`."
            raise DataError(
                f"The model expects {format_count(len(expected), 'column')} ({format_names(expected, 5)}), "
                f"got {len(columns)}.{remedy}"
            )
        return dict(zip(expected, columns, strict=True))

    def _find_vector_column(self, candidates: list[str]) -> str | None:
        chunk = next(self.source.iter_chunks(), None)
        columns = [name for name in candidates if chunk and is_array(chunk[name][0])]
        return columns[0] if len(columns) == 1 else None

    def _iter_target_cells(self) -> Iterator[object]:
        return (cell for chunk in self.source.iter_chunks() for cell in chunk[self.target_column or ""])

    @cached_property
    def _parsers(self) -> list[dict[str, ColumnParser]]:
        """For each file of the source, the parser of each column that may contain numbers."""
        columns = {self.input_columns[name]: name for name in self.schema.get_columns("number", "category")}
        if self.schema.is_regression and self.target_column:
            columns[self.target_column] = self.schema.target
        formats = {column: self.schema.column_formats[name] for column, name in columns.items()}
        format1_columns = {
            column
            for column, name in columns.items()
            if self.schema.inputs.get(name) == "category" and "unit" not in formats[column]
        }
        if self.weight_column:
            formats.setdefault(self.weight_column, create_default_format())

        def create_parsers(file: Source) -> dict[str, ColumnParser]:
            evidence = FileEvidence(file, [column for column in file.columns if column in formats], self._selection)
            return {
                column: (Format1ColumnParser if column in format1_columns else ColumnParser)(
                    column, evidence, column_format
                )
                for column, column_format in formats.items()
            }

        return list(map(create_parsers, self.source.shards or [self.source]))

    def _format_location(self, column: str) -> str:
        return f'{self.source.name}, column "{column}"'

    def __iter__(self) -> Iterator[Rows]:
        return map(self.parse_chunk, self.iter_chunks())

    def iter_chunks(self) -> Iterator[Chunk]:
        """Yield the source's chunks for `parse_chunk`. The first complete pass logs the count of spreadsheet errors."""
        self._error_counts.clear()
        yield from self.source.iter_chunks()
        if (error_counts := +self._error_counts) and not self._has_reported_errors:
            progress.logger.warning(
                f"{self.source.name}: read {format_count(error_counts.total(), 'spreadsheet error')}, such as "
                f"#DIV/0!, in {format_names(error_counts, 5)} as missing."
            )
        self._has_reported_errors = True

    def _count_errors(self, chunk: Chunk, column: str) -> None:
        if not isinstance(cells := chunk[column], np.ndarray):
            self._error_counts[column] += sum(isinstance(cell, str) and cell in ERROR_VALUES for cell in cells)

    def parse_chunk(self, chunk: Chunk) -> Rows:
        """Parse and validate one chunk of the source."""

        def get_columns(kind: InputKind) -> list[str]:
            return [self.input_columns[name] for name in self.schema.get_columns(kind)]

        rows = Rows(is_blank=np.ones(count_rows(chunk), bool))
        if text_columns := [self._parse_texts(chunk, column) for column in get_columns("text")]:
            rows.texts = ["\n".join(filter(None, row)) for row in zip(*text_columns, strict=True)]
            rows.is_blank &= np.array([not text for text in rows.texts])
        for column in get_columns("image"):
            images = [self._parse_image(cell) for cell in chunk[column]]
            rows.is_blank &= np.array([image is None for image in images])
            rows.images = [np.zeros((1, 1, 3), np.uint8) if image is None else image for image in images]
        for column in get_columns("array"):
            rows.arrays, is_empty = self._parse_arrays(chunk, column)
            rows.is_blank &= is_empty
        if self.schema.table_columns:
            self._parse_table(self._split_vectors(chunk, self._split_column) if self._split_column else chunk, rows)
        if self.target_column:
            self._parse_targets(chunk, self.target_column, rows)
        if self.task_column:
            rows.tasks = [validate_name(get_cell_text(cell).strip(), "task") for cell in chunk[self.task_column]]
            if not all(rows.tasks):
                raise DataError(f'{self.source.name} has empty cells in the task column "{self.task_column}".')
        elif self.task:
            rows.tasks = [self.task] * len(rows)
        if self.id_column:
            rows.ids = list(map(parse_identifier, chunk[self.id_column]))
        if self.weight_column:
            rows.weights = self._parse_weights(chunk, self.weight_column)
        return rows

    def _parse_targets(self, chunk: Chunk, column: str, rows: Rows) -> None:
        if self.schema.is_regression:
            numbers = self._parse_numbers(chunk, column)
            rows.targets = np.where(np.isfinite(numbers), numbers, None).tolist()  # type: ignore[call-overload]
        elif self.schema.is_generation:
            rows.answers = self._parse_texts(chunk, column)
            rows.targets = [self.skill if answer else None for answer in rows.answers]
        else:
            rows.targets = self._labels.parse_cells(chunk[column])
            if None in rows.targets:
                self._count_errors(chunk, column)

    def _parse_weights(self, chunk: Chunk, column: str) -> np.ndarray:
        weights = self._parse_numbers(chunk, column)
        if not (is_valid := np.isfinite(weights) & (weights >= 0)).all():
            raise DataError(
                f"{self._format_location(column)}: each `weight` must be a finite number of at least 0, "
                f"got {format_names([get_cell_text(chunk[column][is_valid.argmin()])])}."
            )
        return weights

    def _parse_texts(self, chunk: Chunk, column: str) -> list[str]:
        for cell_type in set(map(type, chunk[column])):
            if issubclass(cell_type, bytes | dict | Image.Image):
                raise DataError(f"The model expects text, but {self.source.name} contains {cell_type.__name__} values.")
        texts = [get_cell_text(cell).strip() for cell in chunk[column]]
        if (length := max(map(len, texts))) > limits.MAX_CELL_LENGTH:  # the text of a list
            raise DataError(
                f"{self.source.name} has a text of {length:,} characters; the limit is {limits.MAX_CELL_LENGTH:,}."
            )
        if not ERROR_VALUES.isdisjoint(texts):
            self._count_errors(chunk, column)
            texts = ["" if text in ERROR_VALUES else text for text in texts]
        return [text.replace("\r\n", "\n").encode(errors="replace").decode() for text in texts]  # replaces surrogates

    def _parse_arrays(self, chunk: Chunk, column: str) -> tuple[np.ndarray, np.ndarray]:
        cells = (
            np.column_stack([chunk[name] for name in self._stacked_columns]) if self._stacked_columns else chunk[column]
        )
        arrays, is_empty = stack_arrays(cells, self._format_location(column), self._array_shape)
        self._array_shape = arrays.shape[1:]
        return arrays, is_empty

    def _split_vectors(self, chunk: Chunk, column: str) -> Chunk:
        """Add the elements of the vectors in `column` as the model's table columns."""
        (vectors, is_empty), names = self._parse_arrays(chunk, column), self.schema.table_columns
        if vectors.shape[1:] != (len(names),):
            raise DataError(
                f"The model expects {len(names)} numbers per row, got vectors of shape {vectors.shape[1:]}."
            )
        return chunk | dict(zip(names, np.where(is_empty, np.nan, vectors.T), strict=True))

    def _parse_image(self, cell: Any) -> ImageInput | None:
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path")
        if isinstance(cell, bytes):
            return cell
        if isinstance(cell, Image.Image):
            return np.asarray(convert_to_rgb(cell))
        if np.ndim(cell) > 1:
            array = np.asarray(cell)
            if array.dtype != np.uint8:
                raise DataError(f"Image arrays must be uint8 with shape (height, width, channels), got {array.dtype}.")
            return array[..., 0] if array.shape[2:] == (1,) else array
        if not get_cell_text(cell).strip():
            return None
        path = cell if isinstance(cell, Path) else self.source.base_directory / str(cell).strip()
        for candidate in (path, Path(str(path).replace("\\", "/"))):  # a table from Windows has backslashes
            if os.path.isfile(candidate):  # noqa: PTH113 (Path fails on a long text)
                return candidate
        raise DataError(f'{self.source.name} refers to the image "{str(path)[:300]}", which does not exist.')

    def _parse_cells(self, chunk: Chunk, column: str) -> tuple[np.ndarray, np.ndarray | None]:
        """Parse a column into numbers and words, in the format of the file that each row comes from."""
        if not self.source.shards:
            numbers, words = self._parsers[0][column].parse_cells(chunk[column])
        else:
            numbers, words, start = np.empty(len(chunk[column])), None, 0
            for shard_index, run in groupby(chunk[SHARD_KEY]):
                span = slice(start, start := start + len(list(run)))
                numbers[span], shard_words = self._parsers[shard_index][column].parse_cells(chunk[column][span])
                if shard_words is not None:
                    words = np.full(len(numbers), "", object) if words is None else words
                    words[span] = shard_words
        if np.isnan(numbers if words is None else numbers[words == ""]).any():
            self._count_errors(chunk, column)
        return numbers, words

    def _parse_numbers(self, chunk: Chunk, column: str) -> np.ndarray:
        numbers, words = self._parse_cells(chunk, column)
        if words is not None:
            is_input = column in self.input_columns.values()
            raise DataError(
                f"{self._format_location(column)}: expected numbers, got "
                f"{format_names(dict.fromkeys(filter(None, words)), 3)}. Correct or clear those cells"
                f"{' or, if the column holds codes, create the model with it in `categories`' if is_input else ''}."
            )
        return numbers

    def _parse_table(self, chunk: Chunk, rows: Rows) -> None:
        """Set `rows.numbers` and `rows.words`, and update `rows.is_blank`."""
        words: np.ndarray | None
        rows.numbers = np.empty((len(rows), len(self.schema.table_columns)))
        for index, name in enumerate(self.schema.table_columns):
            column = self.input_columns[name]
            if self.schema.inputs[name] == "number":
                rows.numbers[:, index] = self._parse_numbers(chunk, column)
                continue
            if self.schema.inputs[name] == "word":
                rows.numbers[:, index], words = np.nan, parse_words(chunk[column])
            else:
                rows.numbers[:, index], words = self._parse_cells(chunk, column)
            if words is not None:
                rows.words[index] = words
                rows.is_blank &= words == ""
        if np.isinf(rows.numbers).any():
            name = self.schema.table_columns[np.isinf(rows.numbers).any(0).argmax()]
            raise DataError(f"{self._format_location(name)} contains infinity. Correct or clear those cells.")
        # Row hashes depend on the bytes, so NaN payloads and negative zero are canonicalized.
        rows.numbers = np.where(np.isnan(rows.numbers), np.nan, rows.numbers + 0.0)
        rows.is_blank &= np.isnan(rows.numbers).all(1)
