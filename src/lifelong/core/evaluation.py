"""Metrics of a model on labeled data."""

from typing import cast

from lifelong import progress
from lifelong.analysis.evaluation import ClassificationEvaluator, ClassificationMetrics, RegressionEvaluator
from lifelong.analysis.generation import GenerationEvaluator
from lifelong.analysis.multi_label import MultiLabelEvaluator
from lifelong.analysis.precision import select_threshold
from lifelong.core import generation
from lifelong.core.inference import InferenceOptions, score_source
from lifelong.core.model import Model
from lifelong.core.results import Metrics
from lifelong.data.label_sets import flatten_labels, replace_labels
from lifelong.data.schema import ColumnSelection, ProblemType
from lifelong.data.source import Source
from lifelong.errors import ConfigError, DataError, format_count, format_names

type _Evaluator = ClassificationEvaluator | MultiLabelEvaluator | RegressionEvaluator | GenerationEvaluator

_EVALUATORS: dict[ProblemType, type[_Evaluator]] = {
    ProblemType.MULTI_LABEL: MultiLabelEvaluator,
    ProblemType.CLASSIFICATION: ClassificationEvaluator,
    ProblemType.REGRESSION: RegressionEvaluator,
    ProblemType.GENERATION: GenerationEvaluator,
}


def evaluate(
    model: Model,
    source: Source,
    selection: ColumnSelection,
    options: InferenceOptions,
    generate_answers: bool,
    precision: float | None = None,
) -> Metrics:
    """Evaluate the rows that have a target. Without `generate_answers`, generation is scored by perplexity only.

    With `precision`, the result includes the confidence threshold that reaches it.
    """
    problem_type = model.require_encoder().schema.problem_type
    if precision is not None and not problem_type.has_labels:
        raise ConfigError(f"`precision` applies only to labels, but this is a {problem_type} model.")
    if precision is not None and not 0 < precision < 1:
        raise ConfigError(f"`precision` must be a fraction above 0 and below 1, such as 0.98, got {precision}.")
    evaluator, skipped_count, unknown_count = _EVALUATORS[problem_type](), 0, 0
    unlearned_labels: set[str] = set()
    for full_chunk in score_source(model, source, selection, options, is_labeled=True):
        row_indices = [index for index, target in enumerate(full_chunk.rows.targets or []) if target is not None]
        skipped_count += len(full_chunk.rows) - len(row_indices)
        if not row_indices:
            continue
        rows, _, predictions = chunk = full_chunk.select(row_indices)
        unknown_count += int(predictions.unknown.sum())
        match evaluator:
            case ClassificationEvaluator():
                labels = model.registry.canonicalize_labels(rows.targets or [])
                unlearned_labels |= set(map(str, labels)) - model.registry.labels.keys()
                evaluator.add_predictions(labels, predictions.labels, predictions.confidence)
            case MultiLabelEvaluator():
                written = {str(label): label for label in flatten_labels(rows.targets or [])}
                labels = model.registry.canonicalize_labels(list(written.values()))
                unlearned_labels |= set(map(str, labels)) - model.registry.labels.keys()
                label_sets = replace_labels(rows.targets or [], dict(zip(written, labels, strict=True)))
                evaluator.add_predictions(label_sets, predictions.labels)
                evaluator.add_probabilities(label_sets, predictions.values, predictions.classes or [])
            case RegressionEvaluator():
                evaluator.add_predictions(rows.targets or [], predictions.values[:, 0].tolist())
            case GenerationEvaluator():
                evaluator.add_losses(*generation.compute_answer_losses(model, chunk), predictions.knowledge)
                if generate_answers:
                    evaluator.add_answers(generation.generate_answers(model, chunk), rows.answers or [])
    if not evaluator.row_count:
        raise DataError(f"{source.name} has no row with a non-empty {problem_type.keyword}.")
    if skipped_count:
        progress.logger.warning(f"Skipped {format_count(skipped_count, 'row')} with no {problem_type.keyword}.")
    if unlearned_labels:
        names = format_names(sorted(unlearned_labels), 5)
        progress.logger.warning(f"The model has not learned {names}; those rows count as errors.")
    metrics = evaluator.compute_metrics()
    metrics["unknown"] = unknown_count / evaluator.row_count
    if precision is not None and isinstance(evaluator, ClassificationEvaluator | MultiLabelEvaluator):
        threshold = select_threshold(evaluator.compute_precision_curve(), precision)
        cast(ClassificationMetrics, metrics)["threshold"] = threshold
    return metrics
