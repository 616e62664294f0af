"""Predictions in the user's labels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from lifelong.core.datasets import open_dataset
from lifelong.core.families import distribute_split_classes
from lifelong.core.model import Model
from lifelong.core.registry import ClassRegistry
from lifelong.core.results import Predictions, validate_thresholds
from lifelong.core.windows import select_windows
from lifelong.data.rows import Rows
from lifelong.data.schema import ColumnSelection
from lifelong.data.source import Source, align_chunks
from lifelong.errors import ConfigError
from lifelong.methods.protocols import SupportsWindows
from lifelong.routing.experts import MethodOutput

_MAX_SCORES_PER_CHUNK = 1 << 22  # rows times classes
_CONFIDENCE_EXPONENT = 4.3  # makes the default unknown rate flag a confidence below 0.5


@dataclass(frozen=True)
class InferenceOptions:
    unknown_rate: float
    pool_size: int = 1
    kept_columns: Sequence[str] = ()
    min_confidence: float | None = None

    def __post_init__(self) -> None:
        validate_thresholds(self.unknown_rate, self.min_confidence)
        if self.pool_size < 1:
            raise ConfigError(f"`pool` must be at least 1, got {self.pool_size}.")

    def validate_for_model(self, model: Model) -> None:
        """Raise `ConfigError` if an option does not apply to `model`."""
        problem_type = model.require_encoder().schema.problem_type
        if self.pool_size > 1 and not model.method.tags.supports_pooling:
            raise ConfigError(f"The {model.method_name} method selects no group, so `pool` must be 1.")
        if self.min_confidence is not None and not problem_type.has_labels:
            raise ConfigError(f"`min_confidence` applies only to labels, but this is a {problem_type} model.")


class ScoredChunk(NamedTuple):
    rows: Rows
    x: Tensor  # the encoded rows
    predictions: Predictions  # for a generation model, the skills; `generation.add_answers` adds the texts

    def select(self, row_indices: list[int]) -> "ScoredChunk":
        return ScoredChunk(self.rows.select(row_indices), self.x[row_indices], self.predictions.select(row_indices))


def score_source(
    model: Model, source: Source, selection: ColumnSelection, options: InferenceOptions, is_labeled: bool = False
) -> Iterator[ScoredChunk]:
    """Parse, encode and predict `source`, one chunk at a time."""
    options.validate_for_model(model)
    dataset = open_dataset(model, source, model.require_encoder().schema, selection, is_labeled)
    kept_names = [dataset.source.require_column(name, "keep") for name in options.kept_columns]
    max_size = _MAX_SCORES_PER_CHUNK // len(model.registry.classes)
    for chunk in align_chunks(dataset.iter_chunks(), options.pool_size, max_size):
        rows, x, predictions = score_rows(model, dataset.parse_chunk(chunk), options.unknown_rate, options.pool_size)
        kept_columns = {name: chunk[name] for name in kept_names}
        yield ScoredChunk(
            rows, x, replace(predictions, kept_columns=kept_columns, min_confidence=options.min_confidence)
        )


def score_rows(
    model: Model, rows: Rows, unknown_rate: float | np.ndarray, pool_size: int = 1, x: Tensor | None = None
) -> ScoredChunk:
    """Encode parsed rows, unless `x` holds their encoding, and predict. `unknown_rate` can have one value per row."""
    encoder, registry = model.require_encoder(), model.registry
    x = inputs = encoder.encode(rows, is_exact=False) if x is None else x
    if encoder.uses_windows and isinstance(model.method, SupportsWindows):
        inputs = select_windows(encoder, model.method, rows, x)
    labels = list(registry.labels.values())
    values = torch.zeros(len(x), len(labels), dtype=torch.float64 if encoder.schema.is_regression else None)
    scores, group_indices = torch.ones(len(x)), torch.full((len(x),), -1)
    for task_name in dict.fromkeys(rows.tasks) if rows.tasks else [None]:
        task_rows = torch.tensor([name == task_name for name in rows.tasks]) if rows.tasks else slice(None)
        task_id = None if task_name is None and registry.task_names else registry.get_task_id(task_name)
        output = model.method.predict(inputs[task_rows], task_id, pool_size)
        values[task_rows], scores[task_rows] = convert_output(model, inputs[task_rows], output, task_id)
        if output.group_indices is not None:
            group_indices[task_rows] = output.group_indices
    classes = None if encoder.schema.is_regression else labels
    is_unknown = (scores.numpy() < unknown_rate) | rows.is_blank
    predictions = Predictions(
        classes,
        values.numpy(),
        is_unknown,
        group_indices.numpy(),
        label_threshold=model.get_label_threshold(),
        label_separator=encoder.schema.label_separator,
        in_distribution_scores=scores.numpy(),
    )
    return ScoredChunk(rows, x, predictions)


def convert_output(model: Model, x: Tensor, output: MethodOutput, task_id: int | None) -> tuple[Tensor, Tensor]:
    """Return probabilities by label or unscaled regression values, and in-distribution scores.

    If the method has no in-distribution scores, they are derived from the confidence.
    """
    encoder, scores = model.require_encoder(), output.in_distribution_scores
    if encoder.schema.is_regression:
        scores = torch.ones_like(output.values[:, 0]) if scores is None else scores
        return encoder.unscale_targets(output.values), scores
    if encoder.schema.is_multi_label:  # each label has one class, and the probabilities are independent
        assert scores is not None
        return output.values[:, list(model.registry.active_classes)], scores
    probabilities = _sum_by_label(model.registry, distribute_split_classes(model, x, output.values), task_id)
    return probabilities, probabilities.amax(1) ** _CONFIDENCE_EXPONENT if scores is None else scores


def _sum_by_label(registry: ClassRegistry, values: Tensor, task_id: int | None) -> Tensor:
    """Convert probabilities by class to probabilities by label, renormalized over the task's active classes."""
    label_indices = {text: index for index, text in enumerate(registry.labels)}
    if len(label_indices) == len(registry.classes) == values.shape[1] and not registry.task_names:
        return normalize(values + 1e-30, p=1, eps=1e-36)  # each class is active, and has its own label
    classes = {index: entry for index, entry in registry.active_classes.items() if task_id in (entry["task_id"], None)}
    if not classes:
        raise ConfigError(f'Every label of the task "{registry.task_names[task_id or 0]}" has been forgotten.')
    active_values = pad(values, (0, len(registry.classes) - values.shape[1]))[:, list(classes)] + 1e-30
    columns = torch.tensor([label_indices[str(entry["label"])] for entry in classes.values()])
    totals = active_values.new_zeros(values.shape[0], len(label_indices)).index_add(1, columns, active_values)
    return normalize(totals, p=1, eps=1e-36)
