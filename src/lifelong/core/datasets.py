"""The path of labeled data: a source is parsed by the model's schema, validated, and encoded into batches."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np
from torch import Tensor

from lifelong import progress
from lifelong.core.fingerprints import FingerprintCollector, Fingerprints, drop_last_columns
from lifelong.core.model import Model
from lifelong.data.dataset import Dataset
from lifelong.data.label_sets import flatten_labels, replace_labels, validate_label_names
from lifelong.data.rows import Label, Rows, concatenate_rows
from lifelong.data.schema import ColumnSelection, Schema
from lifelong.data.source import CHUNK_SIZE, Chunk, Source, count_rows
from lifelong.data.statistics import ClassKey, DatasetStatistics, filter_valid_rows, get_class_keys, scan_dataset
from lifelong.encoders.encoder import Encoder
from lifelong.errors import ConfigError, DataError, format_names
from lifelong.methods.base import TaskUsage
from lifelong.training.batch import Batch
from lifelong.training.increment import Increment

type LabeledChunk = tuple[Rows, Tensor]
"""Valid rows, and the result of `ClassRegistry.encode_targets` for them."""


def _append_empty_columns(source: Source, names: list[str]) -> Source:
    def iter_chunks() -> Iterator[Chunk]:
        return (chunk | {name: [None] * count_rows(chunk) for name in names} for chunk in source.iter_chunks())

    shards = [_append_empty_columns(shard, names) for shard in source.shards]
    return replace(source, columns=[*source.columns, *names], iter_chunks=iter_chunks, shards=shards)


def _fill_added_columns(model: Model, source: Source) -> Source:
    """Return `source` with empty cells for the added columns that it lacks."""
    if not (names := [name for name in model.added_columns if not source.find_column(name)]):
        return source
    if source.modality or not source.has_header:  # the columns are matched by position
        return source
    return _append_empty_columns(source, names)


def open_dataset(
    model: Model,
    source: Source,
    schema: Schema,
    selection: ColumnSelection,
    is_labeled: bool,
    is_prediction: bool = True,
) -> Dataset:
    """Open `source` for `model`. The rows have task names if and only if the model uses them.

    For a prediction, added columns that `source` lacks are empty. Learning and erasure require them, because a row
    without those cells has another fingerprint.
    """
    if is_prediction:
        source = _fill_added_columns(model, source)
    if model.added_columns and len(selection.inputs) == len(schema.inputs) - model.added_column_count:
        selection = replace(selection, inputs=[*selection.inputs, *model.added_columns])
    usage, registry, skill = model.method.tags.task_usage, model.registry, ""
    if schema.is_generation:
        path = Path(source.name)
        skill = selection.task or (path.stem if path.is_file() else f"skill {registry.increment_count + 1}")
    use_tasks = usage is TaskUsage.REQUIRED if schema.is_generation else usage is not TaskUsage.UNUSED
    known_labels = registry.labels.values() if is_labeled else ()
    dataset = Dataset(
        source, schema, selection, is_labeled=is_labeled, use_tasks=use_tasks, skill=skill, known_labels=known_labels
    )
    if not use_tasks and not schema.is_generation and (selection.task_column or selection.task):
        progress.logger.warning(f"The {model.method_name} method does not use task names, and ignores them.")
    if not use_tasks or usage is TaskUsage.ROUTED:
        return dataset
    if not dataset.has_tasks and (usage is TaskUsage.REQUIRED or registry.task_names):
        known_tasks = f" Its tasks are {format_names(registry.task_names)}." if registry.task_names else ""
        raise ConfigError(f"This model requires task names: pass `task` or `task_column`.{known_tasks}")
    if dataset.has_tasks and schema.is_regression and usage is TaskUsage.OPTIONAL:
        raise ConfigError(f"For a regression, {model.method_name} has one head and does not accept `task` names.")
    if dataset.has_tasks and registry.classes and not registry.task_names:
        raise ConfigError("This model has learned without `task` names, so it cannot use them now.")
    return dataset


def encode_chunk(encoder: Encoder, chunk: LabeledChunk) -> Batch:
    rows, class_indices = chunk
    return Batch(encoder.encode(rows), encoder.scale_targets(rows) if encoder.schema.is_regression else class_indices)


def get_dataset_name(source: Source) -> str:
    """Return the name that the history records. A file's name need not be valid Unicode."""
    return Path(source.name).name.encode(errors="replace").decode()


def has_target_column(source: Source, schema: Schema, selection: ColumnSelection) -> bool:
    return bool(selection.target_column or any(map(source.find_column, schema.target_names)))


def _select_rows(chunks: Iterable[Rows], row_indices: np.ndarray) -> Iterator[tuple[Rows, slice]]:
    """Yield the rows at the sorted `row_indices`, which may repeat, with their positions in `row_indices`."""
    start = 0
    for rows in chunks:
        first, end = row_indices.searchsorted([start, start + len(rows)]).tolist()
        # `Rows.select` needs distinct indices, so each repeated one starts another part.
        repeats = (first + 1 + np.flatnonzero(np.diff(row_indices[first:end]) == 0)).tolist()
        if parts := [
            rows.select((row_indices[a:b] - start).tolist()) for a, b in pairwise([first, *repeats, end]) if a < b
        ]:
            yield concatenate_rows(parts) if repeats else parts[0], slice(first, end)
        start += len(rows)
        if start > row_indices[-1]:
            return
    raise DataError("The data changed while it was being read. Nothing was changed.")


@dataclass(frozen=True)
class ValidatedDataset:
    """Labeled data that has been scanned once without errors, and has at least one valid row."""

    dataset: Dataset
    read_chunks: Callable[[], Iterator[Rows]]  # the valid rows, with former labels replaced by the current ones
    statistics: DatasetStatistics
    fingerprints: Fingerprints
    renamed_labels: dict[str, Label]  # the replacements that were made

    @classmethod
    def scan(
        cls,
        model: Model,
        source: Source,
        schema: Schema,
        selection: ColumnSelection,
        require_labels: bool = True,
        is_prediction: bool = False,
    ) -> Self:
        """Read all rows. Without `require_labels`, a row that has no label gets the label ""."""
        is_labeled = require_labels or has_target_column(source, schema, selection)
        dataset, renamed_labels = open_dataset(model, source, schema, selection, is_labeled, is_prediction), {}
        if not is_labeled and (id_column := selection.id_column or schema.id_column):  # read only with labels
            dataset.id_column = source.find_column(id_column)

        def resolve_labels(rows: Rows) -> Rows:
            targets = rows.targets or [None] * len(rows)
            if require_labels and rows.weights is not None:
                targets = [target if weight else None for target, weight in zip(targets, rows.weights, strict=True)]
            if not schema.is_regression:
                renamed_labels.update(model.registry.find_renamed_labels(flatten_labels(targets)))
                targets = replace_labels(targets, renamed_labels)
            return replace(rows, targets=targets if require_labels else ["" if t is None else t for t in targets])

        collector = FingerprintCollector(schema, model.added_column_count)
        statistics = scan_dataset(collector.observe_chunks(map(resolve_labels, dataset)), schema.is_regression)
        if not statistics.row_count:
            raise DataError(f'{source.name} has no row with both an input and a value in "{dataset.target_column}".')
        if schema.label_separator:
            validate_label_names(statistics.labels, schema.label_separator)
        return cls(
            dataset,
            lambda: filter_valid_rows(map(resolve_labels, dataset)),
            statistics,
            collector.get_fingerprints(),
            renamed_labels,
        )

    @property
    def may_coincide(self) -> bool:
        """Whether separate observations may have equal inputs."""
        return bool(self.dataset.schema.table_columns) or self.statistics.short_arrays is not None

    def select(self, row_indices: np.ndarray) -> "ValidatedDataset":
        """Return the valid rows at the sorted, non-empty `row_indices`."""
        if len(row_indices) == self.statistics.row_count:
            return self

        def read_selected() -> Iterator[Rows]:
            return (rows for rows, _ in _select_rows(self.read_chunks(), row_indices))

        # A few rows of a long file are kept in memory, so that it is not parsed again.
        chunks = [concatenate_rows(list(read_selected()))] if len(row_indices) <= CHUNK_SIZE else None
        read_chunks = partial(iter, chunks) if chunks else read_selected
        statistics = scan_dataset(read_chunks(), self.dataset.schema.is_regression)
        fingerprints = self.fingerprints.select(row_indices)
        return replace(self, read_chunks=read_chunks, statistics=statistics, fingerprints=fingerprints)

    def clear_added_columns(self, added_count: int, kept_count: int) -> "ValidatedDataset":
        """Return these rows with empty cells in all but the first `kept_count` of the `added_count` last columns."""

        def clear_cells(rows: Rows) -> Rows:
            kept = drop_last_columns(rows, added_count - kept_count)
            assert kept.numbers is not None
            return replace(
                kept, numbers=np.pad(kept.numbers, [(0, 0), (0, added_count - kept_count)], constant_values=np.nan)
            )

        collector = FingerprintCollector(self.dataset.schema, added_count)
        deque(collector.observe_chunks(map(clear_cells, self.read_chunks())), maxlen=0)
        fingerprints = replace(collector.get_fingerprints(), row_numbers=self.fingerprints.row_numbers)
        return replace(self, read_chunks=lambda: map(clear_cells, self.read_chunks()), fingerprints=fingerprints)

    def create_removal(self, model: Model, row_indices: np.ndarray, class_indices: np.ndarray) -> Increment:
        """Return an increment with the valid rows at the sorted `row_indices`, under these classes."""
        encoder, registry = model.encoder, model.registry
        assert encoder

        def iterate_batches(first_chunk: int) -> Iterator[Batch]:
            with progress.open_bar("Removing", len(row_indices)) as advance:
                for rows, positions in _select_rows(self.read_chunks(), row_indices):
                    yield encode_chunk(encoder, (rows, registry.encode_targets(class_indices[positions])))
                    advance(len(rows))

        return Increment(
            iterate_batches=iterate_batches,
            row_count=len(row_indices),
            index=registry.increment_count,
            task_id=registry.get_target_task_ids()[class_indices[0]],
            class_task_ids=registry.class_task_ids,
        )

    def count_rows(self, class_mapping: dict[ClassKey, int]) -> int:
        return sum(self.statistics.class_counts[key] for key in class_mapping)

    def iterate_chunks(
        self, model: Model, class_mapping: dict[ClassKey, int], first_chunk: int = 0
    ) -> Iterator[LabeledChunk]:
        """Yield the rows of the classes in `class_mapping`, skipping the non-empty chunks before `first_chunk`."""
        expected_count, row_count, chunk_count = self.count_rows(class_mapping), 0, 0
        with progress.open_bar("Learning", expected_count) as advance:
            for valid_rows in self.read_chunks():
                keys = get_class_keys(valid_rows, self.dataset.schema.is_regression)
                rows = valid_rows.select([index for index, key in enumerate(keys) if key in class_mapping])
                chunk_count += bool(len(rows))
                if len(rows) and chunk_count > first_chunk:
                    target_indices = np.array([class_mapping[key] for key in keys if key in class_mapping])
                    yield rows, model.registry.encode_targets(target_indices)
                row_count += len(rows)
                advance(len(rows))
        if row_count != expected_count:
            raise DataError(f"{self.dataset.source.name} changed while it was being read. Nothing was learned.")

    def create_increment(self, model: Model, class_mapping: dict[ClassKey, int]) -> Increment:
        """Return the next increment of `model`, with the rows of these classes, which must belong to one task."""
        encode, registry = partial(encode_chunk, model.require_encoder()), model.registry
        return Increment(
            iterate_batches=lambda first_chunk: map(encode, self.iterate_chunks(model, class_mapping, first_chunk)),
            row_count=self.count_rows(class_mapping),
            index=registry.increment_count,
            task_id=registry.get_target_task_ids()[next(iter(class_mapping.values()))],
            class_task_ids=registry.class_task_ids,
        )
