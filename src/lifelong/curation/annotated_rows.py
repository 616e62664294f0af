"""Rows of a dataset with appended columns, in a form that `learn` reads back."""

import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from lifelong import progress
from lifelong.data.annotations import COLLISION_PREFIX, find_annotation_columns
from lifelong.data.cells import get_cell_text
from lifelong.data.dataset import Dataset
from lifelong.data.images import convert_to_rgb
from lifelong.data.output import convert_chunk, require_distinct_output, write_file
from lifelong.data.source import Chunk, count_rows, normalize_column_name
from lifelong.errors import DataError

_ARROW_TYPES = {"row": "int64", "cluster": "int64", "confidence": "double", "score": "double", "unknown": "bool"}


def _convert_image(cell: Any, base_directory: Path, output_directory: Path) -> str | bytes | None:
    """Return the content of an embedded image, or the path of an image file as seen from `output_directory`."""
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, Image.Image) or np.ndim(cell) > 1:
        image = cell if isinstance(cell, Image.Image) else Image.fromarray(np.squeeze(cell))
        convert_to_rgb(image).save(stream := io.BytesIO(), "png")
        return stream.getvalue()
    if isinstance(cell, bytes):
        return cell
    if not isinstance(cell, Path):
        if not (text := get_cell_text(cell).strip()) or Path(text).is_absolute():
            return text or None
        cell = base_directory / text
    return os.path.relpath(cell.parent.resolve() / cell.name, output_directory.resolve())


@dataclass(frozen=True, kw_only=True)
class AnnotatedRows:
    """Rows of the data, with appended columns. It reads the data again for its columns, so the data must not change.

    Attributes:
        row_indices: The index in the data of each row, from 0.
        annotations: The appended columns, by name.
    """

    row_indices: np.ndarray
    annotations: dict[str, Any]
    dataset: Dataset

    def __len__(self) -> int:
        return len(self.row_indices)

    @cached_property
    def _input_names(self) -> dict[str, str]:
        """The output name of each kept column. Those that were matched by position get the model's names."""
        dataset, source = self.dataset, self.dataset.source
        inputs = {column: name for name, column in dataset.input_columns.items()}
        dropped = {*find_annotation_columns(source.columns), *(["file"] if source.modality == "image" else [])}
        dropped -= {*inputs, "label"}
        renamed = inputs if source.modality or not source.has_header else {}
        return {column: renamed.get(column, column) for column in source.columns if column not in dropped}

    @cached_property
    def _annotation_names(self) -> dict[str, str]:
        used = set(map(normalize_column_name, self._input_names.values()))
        prefixes = {name: COLLISION_PREFIX if normalize_column_name(name) in used else "" for name in self.annotations}
        return {name: prefix + name for name, prefix in prefixes.items()}

    @cached_property
    def _image_column(self) -> str | None:
        return next(map(self.dataset.input_columns.get, self.dataset.schema.get_columns("image")), None)

    def _iter_input_chunks(self) -> Iterator[Chunk]:
        """Yield the input cells of the rows in their order in the data."""
        row_indices, start, row_count = np.sort(self.row_indices), 0, 0
        for chunk in self.dataset.source.iter_chunks():
            first, end = row_indices.searchsorted([start, start + count_rows(chunk)])
            if indices := (row_indices[first:end] - start).tolist():
                yield {column: [chunk[column][index] for index in indices] for column in self._input_names}
            start, row_count = start + count_rows(chunk), row_count + len(indices)
        if row_count != len(self):
            raise DataError(f"{self.dataset.source.name} changed while it was being read.")

    def _iter_ordered_chunks(self) -> Iterator[Chunk]:
        """Yield the input cells in the order of `row_indices`. Unless that is the data's order, all are in memory."""
        if len(self) and (np.diff(self.row_indices) > 0).all():
            yield from self._iter_input_chunks()
            return
        chunks, ranks = list(self._iter_input_chunks()), self.row_indices.argsort().argsort().tolist()
        columns = {column: [cell for chunk in chunks for cell in chunk[column]] for column in self._input_names}
        yield {column: [cells[rank] for rank in ranks] for column, cells in columns.items()}

    def _iter_chunks(self, output_directory: Path) -> Iterator[Chunk]:
        start, base_directory = 0, self.dataset.source.base_directory
        for chunk in self._iter_ordered_chunks():
            if column := self._image_column:
                chunk[column] = [_convert_image(cell, base_directory, output_directory) for cell in chunk[column]]
            span = slice(start, start := start + count_rows(chunk))
            inputs = convert_chunk({name: chunk[column] for column, name in self._input_names.items()})
            yield inputs | {name: self.annotations[key][span] for key, name in self._annotation_names.items()}

    def _find_embedded_images(self) -> str | None:
        """Return the output name of the image column, if it holds images and not their paths."""
        if not self._image_column:
            return None
        cells = (cell for chunk in self.dataset.source.iter_chunks() for cell in chunk[self._image_column])
        first_image = next(filter(None, (_convert_image(cell, Path(), Path()) for cell in cells)), None)
        return self._input_names[self._image_column] if isinstance(first_image, bytes) else None

    def iter_text_chunks(self, output_directory: Path = Path()) -> Iterator[Chunk]:
        """Yield the rows for a format that cannot hold images.

        Args:
            output_directory: The directory that image paths are relative to.

        Yields:
            The columns of consecutive rows, without any column of embedded images.
        """
        if omitted := self._find_embedded_images():
            progress.logger.warning(f'Omitted the images in "{omitted}". To keep them, write a .parquet `output`.')
        for chunk in self._iter_chunks(output_directory):
            yield convert_chunk({name: cells for name, cells in chunk.items() if name != omitted})

    def columns(self) -> dict[str, list[Any]]:
        """Read the rows into memory.

        Returns:
            The data's columns, followed by the appended ones. `learn` and data frames accept this form.
        """
        table: dict[str, list[Any]] = {}
        for chunk in self._iter_chunks(Path()):
            for name, cells in chunk.items():
                table.setdefault(name, []).extend(cells)
        return table

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the rows atomically. Image paths are rewritten to be relative to the file.

        Args:
            path: A .csv, .tsv, .jsonl, .parquet or .xlsx file. Only Parquet keeps embedded images.

        Raises:
            ConfigError: The suffix is unknown, the directory does not exist, or `path` is the data's own file.
        """
        path = Path(path)
        require_distinct_output(path, self.dataset.source)
        if path.suffix.lower() != ".parquet":
            write_file(self.iter_text_chunks(path.parent), path)
            return
        types = {name: _ARROW_TYPES[key] for key, name in self._annotation_names.items() if key in _ARROW_TYPES}
        if image_name := self._find_embedded_images():
            types[image_name] = "binary"
        write_file(self._iter_chunks(path.parent), path, types)


def create_label_column(dataset: Dataset, row_count: int) -> dict[str, list[None]]:
    """Return an empty column for the user's labels, or no column if the data has one."""
    schema = dataset.schema
    has_column = any(map(dataset.source.find_column, (schema.target, schema.problem_type.keyword)))
    return {} if has_column else {schema.target: [None] * row_count}
