"""Ranking labeled rows by how implausible their label is to a model that has not seen it."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from lifelong import progress
from lifelong.core import learning
from lifelong.core.datasets import ValidatedDataset
from lifelong.core.families import SupportsSplit
from lifelong.core.fingerprints import combine_columns, find_first_equal
from lifelong.core.inference import convert_output, score_rows
from lifelong.core.matching import encode_labels
from lifelong.core.model import Model
from lifelong.core.row_index import LOG_WEIGHT_RESOLUTION
from lifelong.curation.annotated_rows import AnnotatedRows
from lifelong.curation.features import compute_squared_distances
from lifelong.data.annotations import MARKER_COLUMN
from lifelong.data.rows import Rows
from lifelong.data.schema import ColumnSelection, ProblemType
from lifelong.data.source import Source
from lifelong.errors import ConfigError, format_count
from lifelong.methods.protocols import SupportsHeldOut
from lifelong.routing.experts import MethodOutput

# Logits per unit of ridge score, and per typical squared distance from a class's mean. Ridge scores separate similar
# classes, but are only noise around 0 for all the others, which the distances of embeddings still tell apart.
_SCORE_WEIGHT, _DISTANCE_WEIGHT = 5.0, 2.5

type _Predictor = Callable[[Rows, slice], np.ndarray]
"""Maps valid rows and their positions among all valid rows to probabilities (rows, labels)."""


@contextmanager
def _discard_log_messages() -> Iterator[None]:
    rejecting_filter = logging.Filter("no logger has this name")
    progress.logger.addFilter(rejecting_filter)
    try:
        yield
    finally:
        progress.logger.removeFilter(rejecting_filter)


def _learn_on_copy(model: Model, source: Source, selection: ColumnSelection) -> Model:
    """Return a copy of `model` that has every row of `source`, under its label there."""
    copy = Model.from_state_dict(model.state_dict(), model.runtime, model.module)
    if copy.method.get_settings().get("half_life"):  # the file's first rows would decay
        copy.configure({"half_life": None})
    with _discard_log_messages():  # they would report changes that are not kept
        learning.learn(copy, source, selection, learning.LearnOptions(trust_labels=True))
    return copy


def _find_entries(model: Model, data: ValidatedDataset) -> np.ndarray:
    """Return the row index entry of each row. For a label that has been split, that may be a child's entry."""
    keys = data.fingerprints.entries["key"]
    stored = model.row_index.find_entries(keys)[0]
    row_labels, stored_labels = encode_labels(model, data, stored)
    indices = find_first_equal(combine_columns(keys, row_labels), combine_columns(stored["key"], stored_labels))
    return stored[np.where(indices >= 0, indices, find_first_equal(keys, stored["key"]))]


def compute_held_out_distances(
    features: Tensor, class_indices: Tensor, weights: Tensor, counts: Tensor, sums: Tensor
) -> Tensor:
    """Return each row's squared distance to each class's mean without that row, or infinity if no row is left."""
    distances = compute_squared_distances(features, (sums / counts[:, None].clamp(min=1e-9)).float())
    remaining_counts = counts - one_hot(class_indices, len(counts)) * weights[:, None]
    distances = distances * (counts / remaining_counts).square().float()
    return distances.where(remaining_counts > 1e-3 * counts, torch.inf)


def _create_held_out_predictor(model: Model, data: ValidatedDataset) -> _Predictor:
    """Return the leave-one-out predictor of a model that has learned every row of `data`."""
    method, encoder, entries = model.method, model.require_encoder(), _find_entries(model, data)
    assert isinstance(method, SupportsHeldOut) and isinstance(method, SupportsSplit)
    all_classes = torch.from_numpy(entries["class_index"].astype(np.int64))
    all_weights = torch.from_numpy(np.exp2(entries["log_weight"] / LOG_WEIGHT_RESOLUTION - model.row_index.decay))
    states = map(method.get_class_state, range(len(model.registry.classes)))
    counts, sums = (torch.stack(parts).double() for parts in zip(*states, strict=True))
    with progress.open_bar("Solving"):
        score_held_out = method.create_held_out_predictor()

    def predict_rows(rows: Rows, positions: slice) -> np.ndarray:
        x, class_indices, weights = encoder.encode(rows), all_classes[positions], all_weights[positions]
        logits = _SCORE_WEIGHT * score_held_out(x, class_indices, weights).nan_to_num()
        if encoder.layout.embedding_size:  # the classes of a table often have several modes
            distances = compute_held_out_distances(method.compute_features(x), class_indices, weights, counts, sums)
            typical_distance = distances.amin(1).median().clamp(1, 1e30)
            logits = logits - _DISTANCE_WEIGHT * (distances / typical_distance).clamp(max=10)
        output = MethodOutput(logits.masked_fill(counts == 0, -torch.inf).softmax(1).float())
        return convert_output(model, x, output, None)[0].numpy()

    return predict_rows


def _require_unlearned_rows(model: Model, data: ValidatedDataset) -> None:
    keys = data.fingerprints.entries["key"]
    if learned_count := int(np.isin(keys, model.row_index.find_entries(keys)[0]["key"]).sum()):
        raise ConfigError(
            f"The {model.method_name} method has learned {format_count(learned_count, 'row')} of "
            f"{data.dataset.source.name}, and cannot predict them as if it had not. To audit them, learn the file into "
            'a new model with `method="analytic"`.'
        )


def audit_labels(model: Model, source: Source, selection: ColumnSelection, count: int | None) -> AnnotatedRows:
    """Rank the labeled rows of `source` by one minus the held-out probability of their label."""
    schema = model.require_encoder().schema
    if schema.problem_type is not ProblemType.CLASSIFICATION:
        raise ConfigError(f"audit requires one label for each row, but this is a {schema.problem_type} model.")
    if model.is_inference_only:
        raise ConfigError("An inference-only model does not record its rows, so audit requires the original model.")
    if count is not None and count < 1:
        raise ConfigError(f"`count` must be at least 1, got {count}.")
    data = ValidatedDataset.scan(model, source, schema, selection)
    if isinstance(model.method, SupportsHeldOut):
        model = _learn_on_copy(model, source, selection)
        predict_rows = _create_held_out_predictor(model, data)
    else:
        _require_unlearned_rows(model, data)

        def predict_rows(rows: Rows, positions: slice) -> np.ndarray:
            return score_rows(model, rows, 0.0).predictions.values

    registry, scores, suggestions = model.registry, list[float](), list[int]()
    label_indices = {text: index for index, text in enumerate(registry.labels)}
    given_indices = {text: [index] for text, index in label_indices.items()} | {
        text: [label_indices[str(registry.classes[child]["label"])] for child in registry.get_child_indices(index)]
        for text, index in registry.split_labels.items()
    }
    with progress.open_bar("Auditing", data.statistics.row_count) as advance:
        for rows in data.read_chunks():
            probabilities = predict_rows(rows, slice(len(scores), len(scores) + len(rows))).astype(float)
            pairs = zip(probabilities, registry.canonicalize_labels(rows.targets or []), strict=True)
            scores += [1 - row[given_indices.get(str(label), [])].sum() for row, label in pairs]
            suggestions += probabilities.argmax(1).tolist()
            advance(len(rows))
    if skipped_count := data.statistics.missing_label_count + data.statistics.missing_input_count:
        progress.logger.warning(f"Skipped {format_count(skipped_count, 'row')} with no label or no input.")
    ranking, labels = np.argsort(np.negative(scores), kind="stable")[:count], list(registry.labels.values())
    row_numbers = data.fingerprints.row_numbers[ranking]
    annotations = {
        MARKER_COLUMN: [labels[suggestions[index]] for index in ranking.tolist()],
        "score": np.take(scores, ranking).clip(0, 1).round(4).tolist(),
        "row": row_numbers.tolist(),
    }
    return AnnotatedRows(row_indices=row_numbers - 1, annotations=annotations, dataset=data.dataset)
