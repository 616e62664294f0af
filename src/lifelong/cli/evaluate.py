"""The `evaluate` command."""

import math
from typing import TYPE_CHECKING, Annotated, cast

from typer import Option

from lifelong.cli import options
from lifelong.cli.console import print_json, print_message, print_table
from lifelong.data.options import DataOptions
from lifelong.defaults import DEFAULT_UNKNOWN_RATE
from lifelong.errors import format_count

if TYPE_CHECKING:
    from lifelong.analysis.evaluation import ClassificationMetrics, LabelMetrics, RegressionMetrics
    from lifelong.analysis.generation import GenerationMetrics
    from lifelong.analysis.multi_label import MultiLabelMetrics
    from lifelong.analysis.precision import ConfidenceThreshold

_MAX_PRECISION_SHORTFALL = 0.01


@options.expand_data_options
def evaluate_model(
    model_path: options.ModelPath,
    data: options.DataPath,
    as_json: options.Json = False,
    precision: Annotated[
        float | None, Option(metavar="FRACTION", help="Find the confidence threshold that reaches this precision.")
    ] = None,
    unknown_rate: options.UnknownRate = DEFAULT_UNKNOWN_RATE,
    pool: options.Pool = 1,
    settings: options.Settings = None,
    write: Annotated[
        bool, Option(help="Generate every answer. Exact match and F1 require this; perplexity does not.")
    ] = True,
    *,
    data_options: DataOptions,
) -> None:
    """Compute the metrics of MODEL on labeled DATA."""
    metrics = options.load_learner(model_path, settings).evaluate(
        data,
        precision=precision,
        unknown_rate=unknown_rate,
        pool=pool,
        write=write,
        **data_options,
    )
    if as_json:
        print_json(metrics)
    elif "perplexity" in metrics:
        _print_generation_metrics(cast("GenerationMetrics", metrics), has_answers=write)
    elif "micro_f1" in metrics:
        _print_multi_label_metrics(cast("MultiLabelMetrics", metrics))
    elif "loss" in metrics:
        _print_regression_metrics(cast("RegressionMetrics", metrics))
    else:
        _print_classification_metrics(cast("ClassificationMetrics", metrics))
    if precision is not None and not as_json:
        _print_threshold(cast("ClassificationMetrics", metrics)["threshold"], precision)


def _print_threshold(threshold: "ConfidenceThreshold | None", precision: float) -> None:
    if threshold is None:
        min_row_count = math.ceil(round(precision / (1 - precision), 6))
        print_message(
            f"No confidence threshold reaches a precision of {precision * 100:g}% on these rows. "
            f"Even with no wrong answer, that needs {format_count(min_row_count, 'row')}."
        )
        return
    lower, upper = threshold["precision_interval"]
    print_message(
        f"With --min-confidence {threshold['min_confidence']}, predict answers {threshold['coverage']:.1%} of "
        f"these rows with a precision of {threshold['precision']:.1%} (95% interval {lower:.1%} to {upper:.1%})."
    )
    if precision - lower > _MAX_PRECISION_SHORTFALL:
        print_message(
            "On new rows, the precision can be more than a point lower. More labeled rows narrow the interval."
        )


def _print_generation_metrics(metrics: "GenerationMetrics", has_answers: bool) -> None:
    print_table(["answered by", "rows"], ([name, f"{fraction:.1%}"] for name, fraction in metrics["knowledge"].items()))
    print_message()
    print_message(f"Perplexity {metrics['perplexity']:.3f} on {format_count(metrics['rows'], 'row')}.")
    if has_answers:
        print_message(f"Exact match {metrics['exact_match']:.1%}; token F1 {metrics['f1']:.1%}.")


def _print_regression_metrics(metrics: "RegressionMetrics") -> None:
    print_message(f"Mean squared error {metrics['loss']:.4g} on {format_count(metrics['rows'], 'row')}.")
    print_message(
        f"Mean absolute error {metrics['mean_absolute_error']:.4g}; {metrics['unknown']:.1%} flagged unknown."
    )


def _print_label_table(labels: "dict[str, LabelMetrics]") -> None:
    rows = (
        [label, f"{scores['rows']:,}", f"{scores['recall']:.1%}", f"{scores['precision']:.1%}", f"{scores['f1']:.1%}"]
        for label, scores in sorted(labels.items(), key=lambda item: -item[1]["f1"])
    )
    print_table(["label", "rows", "recall", "precision", "f1"], rows)
    print_message()


def _print_multi_label_metrics(metrics: "MultiLabelMetrics") -> None:
    _print_label_table(metrics["labels"])
    print_message(
        f"Micro-F1 {metrics['micro_f1']:.1%} on {format_count(metrics['rows'], 'row')}, with precision "
        f"{metrics['precision']:.1%} and recall {metrics['recall']:.1%}; macro-F1 {metrics['macro_f1']:.1%}."
    )
    print_message(f"All labels are correct in {metrics['exact_match']:.1%} of the rows.")
    print_message(f"Calibration error {metrics['calibration_error']:.3f}; {metrics['unknown']:.1%} flagged unknown.")


def _print_classification_metrics(metrics: "ClassificationMetrics") -> None:
    _print_label_table(metrics["labels"])
    print_message(
        f"Accuracy {metrics['accuracy']:.1%} on {format_count(metrics['rows'], 'row')}; "
        f"balanced accuracy {metrics['balanced_accuracy']:.1%}."
    )
    print_message(f"Calibration error {metrics['calibration_error']:.3f}; {metrics['unknown']:.1%} flagged unknown.")
