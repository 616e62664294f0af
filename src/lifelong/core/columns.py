"""Table columns that are added to a model after it has learned.

An added column has features of its own, which are zero where its cell is empty, so the sums of earlier rows stay valid.
Empty cells at the end of a row are not part of its fingerprint. When an export fills them in, the row is replaced.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lifelong.core.datasets import ValidatedDataset, has_target_column
from lifelong.core.erasure import erase_forgotten_rows, erase_rows, unlearn_rows
from lifelong.core.matching import LearnPlan, create_matcher, find_comparable_rows
from lifelong.core.model import Model
from lifelong.core.row_index import concatenate_entries
from lifelong.data.inference import infer_schema
from lifelong.data.schema import ColumnSelection
from lifelong.data.source import Source
from lifelong.errors import ConfigError, DataError
from lifelong.methods.protocols import SupportsNewColumns


class Backfill(NamedTuple):
    """Learned rows for which a dataset has values in added columns."""

    entries: np.ndarray = concatenate_entries([])  # those that were subtracted
    corrected_count: int = 0  # of the rows that also have another label


def add_input_columns(model: Model, source: Source, selection: ColumnSelection, names: Sequence[str]) -> list[str]:
    """Add the columns `names` of `source` to the model's inputs, and return those that it did not have."""
    encoder = model.encoder
    if encoder is None:
        raise ConfigError("`add_inputs` applies only to a model that has learned. Select the columns with `inputs`.")
    if not isinstance(model.method, SupportsNewColumns) or not encoder.layout.feature_columns:
        raise ConfigError('`add_inputs` requires a table model with `method="analytic"`. Create a new model.')
    schema = encoder.schema
    known_columns = set(map(source.find_column, schema.inputs))
    selected_columns = dict.fromkeys(source.require_column(name, "add_inputs") for name in names)
    columns = [column for column in selected_columns if column not in known_columns]
    if not columns:
        return []
    if not has_target_column(source, schema, selection):
        source.require_column(schema.target, schema.problem_type.keyword)
    target = selection.target_column or source.find_column(schema.target) or schema.problem_type.keyword
    roles = (target, selection.id_column or schema.id_column, selection.weight or schema.weight_column)
    if conflicts := [column for column in columns if column in map(source.find_column, filter(None, roles))]:
        raise ConfigError(f'"{conflicts[0]}" is the label, ID or weight column, so it cannot be in `add_inputs`.')
    # Beside another input, a column of short words is inferred as a category, and not as text.
    inputs = [*columns, source.require_column(schema.table_columns[0], "inputs")]
    inferred = infer_schema(source, replace(selection, inputs=inputs, label=target, target=None))
    for column in columns:
        if column not in inferred.table_columns:
            raise DataError(
                f'`add_inputs` accepts numbers and categories, but "{column}" holds {inferred.inputs[column]} values. '
                "If they are categories, list the column in `categories`."
            )
    formats = {column: inferred.column_formats[column] for column in columns if column in inferred.column_formats}
    kinds = {column: inferred.inputs[column] for column in columns}
    encoder.add_columns(replace(schema, inputs=schema.inputs | kinds, column_formats=schema.column_formats | formats))
    model.method.extend_layout(encoder.layout)
    return columns


def iterate_earlier_forms(model: Model, data: ValidatedDataset) -> Iterator[ValidatedDataset]:
    """Yield `data` as it was before each added column, latest first."""
    for added_count in reversed(range(model.added_column_count)):
        yield data.clear_added_columns(model.added_column_count, added_count)


def subtract_backfilled_rows(model: Model, data: ValidatedDataset, plan: LearnPlan) -> Backfill:
    """Subtract the learned rows that the new rows of `plan` repeat with more cells. The registry is not updated."""
    is_used, keys = ~plan.is_new, data.fingerprints.entries["key"]
    parts, corrected_count = [], 0
    for earlier in iterate_earlier_forms(model, data) if plan.is_new.any() else ():
        is_shorter = earlier.fingerprints.entries["key"] != keys
        erase_forgotten_rows(model, earlier, is_used | ~is_shorter)
        stored, positions = model.row_index.find_entries(earlier.fingerprints.entries["key"][is_shorter & ~is_used])
        matcher = create_matcher(model, earlier, stored)
        is_comparable = find_comparable_rows(model, earlier, matcher)
        matcher.is_row_paired = is_shorter.copy()  # a row that is still that short keeps its own entry
        matcher.pair_once(True, is_comparable)
        is_kept, matcher.is_row_paired = matcher.partner_indices >= 0, is_used | ~is_shorter
        matcher.pair_once(True, is_comparable)
        is_unchanged = matcher.partner_indices >= 0
        if data.dataset.schema.problem_type.has_labels:
            matcher.pair_once(False, is_comparable)
        is_stale = (matcher.partner_indices >= 0) & ~is_kept
        unlearn_rows(model, earlier, matcher.partner_indices[is_stale], stored[is_stale])
        model.row_index.remove_entries(positions[is_stale])
        is_used[matcher.partner_indices[is_stale]] = True
        parts.append(stored[is_stale])
        corrected_count += int((is_stale & ~is_unchanged).sum())
    return Backfill(concatenate_entries(parts), corrected_count)


def erase_rows_in_any_form(model: Model, data: ValidatedDataset, current: Model | None) -> np.ndarray:
    """Call `erase_rows`, and again for remaining or identified rows without their added cells."""
    row_indices = erase_rows(model, data, current)
    for earlier in iterate_earlier_forms(model, data):
        is_remaining = ~np.isin(np.arange(data.statistics.row_count), row_indices)
        if len(remaining := np.flatnonzero(is_remaining | (data.fingerprints.entries["identifier"] != 0))):
            row_indices = np.concatenate(
                [row_indices, remaining[erase_rows(model, earlier.select(remaining), current)]]
            )
    return row_indices
