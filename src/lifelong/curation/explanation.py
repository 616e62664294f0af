"""The parts of a row that decide its answer, found by removing each in turn. It works with every method."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lifelong import progress
from lifelong.core.datasets import open_dataset
from lifelong.core.inference import score_rows
from lifelong.core.model import Model
from lifelong.core.results import Predictions
from lifelong.curation.annotated_rows import AnnotatedRows
from lifelong.curation.occlusion import Occlusions, has_named_columns, occlude_row, remove_columns
from lifelong.curation.scanning import iter_rows, validate_rows
from lifelong.data.annotations import MARKER_COLUMN
from lifelong.data.rows import Rows, concatenate_rows
from lifelong.data.schema import ColumnSelection
from lifelong.data.source import Source
from lifelong.errors import ConfigError

_BATCH_SIZE = 256  # occluded rows, after which a batch ends
_MIN_PROBABILITY = float(np.finfo(np.float32).tiny)
_MAX_CALIBRATED_LOG_ODDS = 12.0  # any excess is compressed logarithmically, so that a certain answer still has evidence


class Attribution(NamedTuple):
    """The effect of one part of a row.

    Attributes:
        part: A word, a run of words in a long text, "COLUMN=VALUE", or an image region as ranges of pixels.
        effect: How much the log-odds of the answer, or a predicted number, fall when the part is removed.
        runner_up_effect: The same for the second most probable label, or 0 if there is none.
    """

    part: str
    effect: float
    runner_up_effect: float


@dataclass(frozen=True, kw_only=True)
class Explanations(AnnotatedRows):
    """`AnnotatedRows` for all rows of the data, with the effect of each of their parts.

    Attributes:
        attributions: For each row, all of its parts by decreasing effect; for a regression, by its magnitude.
    """

    attributions: list[list[Attribution]]


def _compute_log_odds(predictions: Predictions, span: slice, label_index: int) -> np.ndarray:
    """Return the log-odds of one label in some rows, or the values of a regression."""
    values = predictions.values[span].astype(float)
    if predictions.classes is None:
        return values[:, 0]
    # The sum of the others keeps its precision where the label's probability rounds to 1.
    others = 1 - values[:, label_index] if predictions.label_separator else np.delete(values, label_index, 1).sum(1)
    log_odds = np.log(values[:, label_index] + _MIN_PROBABILITY) - np.log(others + _MIN_PROBABILITY)
    clipped = log_odds.clip(-_MAX_CALIBRATED_LOG_ODDS, _MAX_CALIBRATED_LOG_ODDS)
    return clipped + np.sign(log_odds) * np.log1p(np.abs(log_odds - clipped))


def _iter_batches(model: Model, rows: Rows) -> Iterator[list[Occlusions]]:
    batch, size = [], 0
    for index in range(len(rows)):
        batch.append(occlude_row(model.require_encoder(), rows.select([index])))
        if (size := size + len(batch[-1].rows)) >= _BATCH_SIZE or index == len(rows) - 1:
            yield batch
            batch, size = [], 0


def _compute_attributions(model: Model, rows: Rows, rankings: np.ndarray) -> Iterator[list[Attribution]]:
    """Yield the attributions of each row. `rankings` (rows, 1 or 2) holds the indices of its most probable labels."""
    encoder, label_pairs = model.require_encoder(), iter(rankings.tolist())
    for batch in _iter_batches(model, rows):
        occluded, start = concatenate_rows([occlusions.rows for occlusions in batch]), 0
        removed_columns = [column for occlusions in batch for column in occlusions.removed_columns]
        x = remove_columns(encoder, encoder.encode(occluded, is_exact=False), removed_columns)
        predictions = score_rows(model, occluded, 0.0, x=x).predictions
        for occlusions in batch:
            span, effects = slice(start, start := start + len(occlusions.rows)), np.zeros((2, len(occlusions.rows) - 1))
            for rank, label_index in enumerate(next(label_pairs)):
                scores = _compute_log_odds(predictions, span, label_index)
                effects[rank] = scores[0] - scores[1:]
            order = np.argsort(-np.abs(effects[0]) if predictions.classes is None else -effects[0], kind="stable")
            yield [Attribution(occlusions.part_names[index], *effects[:, index].tolist()) for index in order]


def _format_evidence(effects: list[tuple[str, float]], top: int) -> str:
    return "; ".join(f"{part} ({effect:+.3g})" for part, effect in effects[:top])


def _format_support(effects: list[tuple[str, float]], top: int) -> str:
    """Format the parts that raise the log-odds most."""
    ranked = sorted(effects, key=lambda pair: -pair[1])
    return _format_evidence([(part, rounded) for part, effect in ranked if (rounded := round(effect, 2)) > 0], top)


def _build_columns(
    predictions: Predictions, rankings: np.ndarray, attributions: list[list[Attribution]], top: int
) -> dict[str, list[Any]]:
    effects = [[(item.part, item.effect) for item in row] for row in attributions]
    if (labels := predictions.classes) is None:
        return {MARKER_COLUMN: predictions.labels, "evidence": [_format_evidence(row, top) for row in effects]}
    return {
        MARKER_COLUMN: [labels[index] for index in rankings[:, 0]],
        "confidence": predictions.confidence.astype(float).round(4).tolist(),
        "evidence": [_format_support(row, top) for row in effects],
        "runner_up": [labels[ranking[1]] if len(ranking) > 1 else None for ranking in rankings],
        "counterevidence": [
            _format_support([(item.part, item.runner_up_effect) for item in row], top) for row in attributions
        ],
    }


def explain_rows(model: Model, source: Source, selection: ColumnSelection, top: int) -> Explanations:
    """Explain the answer for each row of `source`. The appended columns name its `top` parts."""
    encoder, schema = model.require_encoder(), model.require_encoder().schema
    if schema.is_generation:
        raise ConfigError("explain requires a label or a number as the answer, but this is a generation model.")
    if not schema.get_columns("text", "image") and not has_named_columns(encoder):
        raise ConfigError("explain removes words, image regions or table columns, but this model reads vectors.")
    if top < 1:
        raise ConfigError(f"`top` must be at least 1, got {top}.")
    dataset = open_dataset(model, source, schema, selection, is_labeled=False)
    annotations, attributions = dict[str, list[Any]](), list[list[Attribution]]()
    for rows in iter_rows(dataset, "Explaining", validate_rows(dataset)):
        predictions, row_attributions = score_rows(model, rows, 0.0).predictions, []
        rankings = np.argsort(-predictions.values, 1, kind="stable")[:, :2]
        with progress.open_bar("Occluding", len(rows)) as advance:
            for parts, is_blank in zip(_compute_attributions(model, rows, rankings), rows.is_blank, strict=True):
                row_attributions.append([] if is_blank else parts)
                advance(1)
        for name, cells in _build_columns(predictions, rankings, row_attributions, top).items():
            annotations.setdefault(name, []).extend(cells)
        attributions += row_attributions
    row_indices = np.arange(len(attributions))
    return Explanations(row_indices=row_indices, annotations=annotations, dataset=dataset, attributions=attributions)
