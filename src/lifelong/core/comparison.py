"""Comparing the answers of two versions of a model, and the gate that an update must pass."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from lifelong.analysis.evaluation import RegressionEvaluator
from lifelong.analysis.multi_label import MultiLabelEvaluator
from lifelong.core.datasets import ValidatedDataset, has_target_column
from lifelong.core.editing import restore_model
from lifelong.core.history import History
from lifelong.core.inference import InferenceOptions, score_source
from lifelong.core.model import Model
from lifelong.core.results import METRIC_NAMES, ChangedRow, Comparison, LabelComparison
from lifelong.data.label_sets import LabelSet, flatten_labels, replace_labels
from lifelong.data.opening import open_labeled
from lifelong.data.options import DataOptions, Values
from lifelong.data.rows import Label, Rows
from lifelong.data.schema import ColumnSelection
from lifelong.data.source import Source
from lifelong.encoders.cache import reuse_embeddings
from lifelong.errors import CheckFailedError, ConfigError, DataError

_MAX_INPUT_LENGTH = 200  # characters
_MIN_RELATIVE_CHANGE = 0.1  # of a regression's answer, in standard deviations of all answers
_MAX_LISTED_LABEL_COUNT = 12


class _Answers(NamedTuple):
    predictions: list[Any]
    targets: list[Any]
    inputs: list[str]


def _describe_inputs(rows: Rows) -> list[str]:
    if rows.texts:
        return [text[:_MAX_INPUT_LENGTH] for text in rows.texts]
    if rows.images:
        return [image.name if isinstance(image, Path) else "" for image in rows.images]
    return rows.ids or [""] * len(rows)


def _collect_answers(model: Model, source: Source, selection: ColumnSelection) -> _Answers:
    schema, answers = model.require_encoder().schema, _Answers([], [], [])
    if schema.is_generation:
        raise ConfigError("Versions are compared by their labels or numbers, but this model generates text.")
    is_labeled = has_target_column(source, schema, selection)
    for chunk in score_source(model, source, selection, InferenceOptions(unknown_rate=0), is_labeled):
        labels = chunk.predictions.labels
        answers.predictions.extend(map(LabelSet, labels) if schema.is_multi_label else labels)
        answers.targets.extend(chunk.rows.targets or [None] * len(chunk.rows))
        answers.inputs.extend(_describe_inputs(chunk.rows))
    return answers


def _compute_r2(targets: list[Any], predictions: list[Any]) -> float | None:
    evaluator, pairs = (
        RegressionEvaluator(),
        [pair for pair in zip(targets, predictions, strict=True) if None not in pair],
    )
    if not pairs:
        return None
    evaluator.add_predictions(*zip(*pairs, strict=True))
    return evaluator.compute_metrics()["r2"]


class _Scores(NamedTuple):
    overall: float | None  # None if no row has a target
    labels: dict[str, tuple[int, float]]  # the row count and the score of each true label


def _compute_accuracies(targets: list[Any], predictions: list[Any]) -> _Scores:
    pairs = [(str(target), answer) for target, answer in zip(targets, predictions, strict=True) if target is not None]
    counts = Counter(target for target, _ in pairs)
    correct = Counter(target for target, answer in pairs if answer is not None and target == str(answer))
    labels = {label: (count, correct[label] / count) for label, count in counts.items()}
    return _Scores(correct.total() / counts.total() if counts else None, labels)


def _compute_f1_scores(targets: list[Any], predictions: list[Any]) -> _Scores:
    pairs = [(target, answer or ()) for target, answer in zip(targets, predictions, strict=True) if target is not None]
    if not any(target for target, _ in pairs):
        return _Scores(None, {})
    evaluator = MultiLabelEvaluator()
    evaluator.add_predictions(*zip(*pairs, strict=True))
    metrics = evaluator.compute_metrics()
    labels = {label: (entry["rows"], entry["f1"]) for label, entry in metrics["labels"].items() if entry["rows"]}
    return _Scores(metrics["micro_f1"], labels)


def _translate_targets(targets: list[Any], new_names: dict[str, Label], new: Model) -> list[Any]:
    """Return `targets` with the labels of `new`. After a rollback of a rename, the data may use one of `new_names`."""
    known_labels = new.registry.labels
    written = {str(label): label for label in flatten_labels(targets) if label is not None}
    translated = [label if text in known_labels else new_names.get(text, label) for text, label in written.items()]
    return replace_labels(targets, dict(zip(written, new.registry.canonicalize_labels(translated), strict=True)))


@reuse_embeddings()
def compare_models(
    old: Model, new: Model, source: Source, selection: ColumnSelection, version_numbers: tuple[int, int]
) -> Comparison:
    """Compare two versions on `source`, with labels named as in `new`. `old` may have learned nothing."""
    schema = new.require_encoder().schema
    if old.encoder and old.is_multi_label != new.is_multi_label:
        raise ConfigError("One version is multi-label and the other is not, so they cannot be compared.")
    answers, targets, inputs = _collect_answers(new, source, selection)
    old_answers = _collect_answers(old, source, selection).predictions if old.registry.labels else [None] * len(answers)
    if schema.is_regression:
        metric = "r2"
        old_scores, new_scores = (_Scores(_compute_r2(targets, values), {}) for values in (old_answers, answers))
        tolerance = _MIN_RELATIVE_CHANGE * float(np.std(answers or [0]))
        is_changed = (~(np.abs(np.array(old_answers, float) - answers) <= tolerance)).tolist()
    else:
        metric, compute_scores = (
            ("micro_f1", _compute_f1_scores) if schema.is_multi_label else ("accuracy", _compute_accuracies)
        )
        new_names = old.registry.translate_labels(new.registry)
        old_answers, targets = replace_labels(old_answers, new_names), _translate_targets(targets, new_names, new)
        old_scores, new_scores = compute_scores(targets, old_answers), compute_scores(targets, answers)
        is_changed = [str(before) != str(after) for before, after in zip(old_answers, answers, strict=True)]
    labels = {
        label: LabelComparison(rows=row_count, old=old_scores.labels[label][1], new=score)
        for label, (row_count, score) in sorted(new_scores.labels.items())
    }

    def create_changed_row(index: int) -> ChangedRow:
        label, old_answer, answer = (
            str(schema.label_separator).join(map(str, value)) if isinstance(value, LabelSet) else value
            for value in (targets[index], old_answers[index], answers[index])
        )
        return ChangedRow(row=index + 1, input=inputs[index], label=label, old=old_answer, new=answer)

    return Comparison(
        old_version=version_numbers[0],
        new_version=version_numbers[1],
        rows=len(answers),
        metric=metric,
        old=old_scores.overall,
        new=new_scores.overall,
        labels=dict(sorted(labels.items(), key=lambda item: round(item[1]["new"] - item[1]["old"], 12))),
        changed=list(map(create_changed_row, np.flatnonzero(is_changed).tolist())),
    )


def compare_versions(
    history: History,
    current: Model,
    source: Source,
    selection: ColumnSelection,
    old_number: int | None,
    new_number: int | None,
) -> Comparison:
    """Compare two kept versions. By default they are the current one, and the latest before it with other weights."""
    new = history.current if new_number is None else history.require_version(new_number)
    if old_number is None:
        earlier = [version.info for version in history.versions if version.number < new.number and version.info["rows"]]
        different = [info for info in earlier if info["weights_version"] != new.info["weights_version"]]
        if not earlier:
            raise ConfigError(f"The model keeps no version before {new.number} that has learned rows to compare with.")
        old_number = (different or earlier)[-1]["version"]
    numbers = old_number, new.number
    old_model, new_model = (
        current if number == history.current.number else restore_model(history, number, current) for number in numbers
    )
    return compare_models(old_model, new_model, source, selection, numbers)


@dataclass(frozen=True)
class Gate:
    """Labeled rows on which an update must not lower the accuracy by more than `max_drop`."""

    source: Source
    selection: ColumnSelection
    max_drop: float

    @classmethod
    def open(cls, model: Model, data: object, labels: Values, options: DataOptions, max_drop: float) -> Self:
        """Open the rows with the `options` of the data to learn, and validate them before any training."""
        if not 0 <= max_drop <= 1:
            raise ConfigError(f"`max_drop` must be a fraction between 0 and 1, got {max_drop}.")
        if options.get("answer") is not None or (model.encoder and model.encoder.schema.is_generation):
            raise ConfigError("`check` compares labels or numbers, but this model generates text.")
        options, schema = options.copy(), model.encoder.schema if model.encoder else None
        options.pop("id_column", None)
        options.pop("weight", None)
        if labels is not None:
            options.pop("label", None)
        if labels is not None and options.get("target") is not None:
            options["target"], labels = labels, None
        elif not isinstance(options.get("target"), str):  # values belong to the data to learn
            options.pop("target", None)
        source, selection = open_labeled(data, labels, options, schema)
        if schema:
            ValidatedDataset.scan(model, source, schema, selection, is_prediction=True)
        return cls(source, selection, max_drop)

    def check_update(self, old: Model, new: Model, version_numbers: tuple[int, int]) -> Comparison:
        """Return the comparison of two versions, or raise `CheckFailedError`."""
        comparison = compare_models(old, new, self.source, self.selection, version_numbers)
        _enforce_max_drop(comparison, self.max_drop, self.source.name)
        return comparison


def _enforce_max_drop(comparison: Comparison, max_drop: float, source_name: str) -> None:
    old, new = comparison["old"], comparison["new"]
    if new is None:
        raise DataError(f"`check` needs rows with labels, or with targets that vary, but {source_name} has none.")
    if old is None or round(old - new, 12) <= max_drop:
        return
    fallen = [
        f'"{label}" ({entry["old"]:.1%} to {entry["new"]:.1%})'
        for label, entry in comparison["labels"].items()
        if entry["new"] < entry["old"]
    ]
    if len(fallen) > _MAX_LISTED_LABEL_COUNT:
        fallen[_MAX_LISTED_LABEL_COUNT:] = [f"and {len(fallen) - _MAX_LISTED_LABEL_COUNT:,} more"]
    change = f"{METRIC_NAMES[comparison['metric']]} on {source_name} fell from {old:.1%} to {new:.1%}"
    if comparison["metric"] == "r2":
        change = f"R² on {source_name} fell from {old:.3f} to {new:.3f}"
    raise CheckFailedError(
        f"{change}, by more than `max_drop={max_drop:g}`, so the update was discarded."
        + (f" These labels fell: {', '.join(fallen)}." if fallen else "")
    )
