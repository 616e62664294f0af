"""The report on a model."""

from collections import Counter
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from lifelong.analysis.evaluation import ClassificationMetrics
from lifelong.analysis.precision import PrecisionPoint
from lifelong.core.model import Model
from lifelong.core.results import METRIC_NAMES, Comparison, Metrics, ModelInfo
from lifelong.errors import format_answer, format_count
from lifelong.learner import Learner
from lifelong.methods.projection.projector import LayerRank, compute_free_fraction
from lifelong.report.page import COLORS, Page, truncate_text
from lifelong.storage.manifest import VersionInfo, describe_change

_MAX_BAR_COUNT = 16
_MAX_PAIR_COUNT = 12
_MAX_CONFUSION_LABEL_COUNT = 16
_MAX_TABLE_ROW_COUNT = 500
_MIN_SIMILARITY = 0.005  # anything lower would be displayed as 0%
_HEADLINE_FORMATS = {
    "accuracy": ".1%",
    "micro_f1": ".1%",
    "macro_f1": ".1%",
    "loss": ".4g",
    "r2": ".3f",
    "perplexity": ".2f",
    "exact_match": ".1%",
    "f1": ".1%",
    "calibration_error": ".3f",
    "unknown": ".1%",
}


class SimilarPair(NamedTuple):
    label: str
    other_label: str
    similarity: float  # the label's score for the other label, divided by its score for itself


def find_similar_labels(model: Model) -> list[SimilarPair]:
    """Pair each label with its most similar label, in order of decreasing similarity."""
    if model.require_encoder().schema.is_regression or model.is_inference_only:  # an export has no sums
        return []
    if not (factors := model.method.compute_class_similarity()):
        return []
    entries = [model.registry.classes[index] for index in factors.class_indices.tolist()]
    labels = [entry["label"] for entry in entries]
    ids_by_text = {text: label_id for label_id, text in enumerate(model.registry.labels)}
    label_ids = torch.tensor(
        [
            ids_by_text[str(entry["label"])] if entry["label"] is not None and not entry["children"] else -1
            for entry in entries
        ]
    )
    pairs: dict[frozenset[str], SimilarPair] = {}
    for row_indices in (label_ids >= 0).nonzero()[:, 0].split(1024):
        scores = factors.left[row_indices] @ factors.right.T
        similarities = scores / scores.gather(1, row_indices[:, None]).clamp(min=1e-6)
        is_excluded = (label_ids[row_indices, None] == label_ids) | (label_ids < 0)
        maxima, other_indices = similarities.masked_fill(is_excluded, 0).max(1)
        for index, other_index, value in zip(
            row_indices.tolist(), other_indices.tolist(), maxima.tolist(), strict=True
        ):
            pair = SimilarPair(str(labels[index]), str(labels[other_index]), value)
            key = frozenset((pair.label, pair.other_label))
            if value > (pairs[key].similarity if key in pairs else _MIN_SIMILARITY):
                pairs[key] = pair
    return sorted(pairs.values(), key=lambda pair: -pair.similarity)


def _add_training_data_section(page: Page, model: Model, info: ModelInfo, label_term: str) -> None:
    page.start_section("Training data")
    history = info["history"]
    if len(history) > 1:
        with page.add_plot("history", "Cumulative rows by dataset", x_label="dataset", y_label="total rows") as axes:
            axes.bar(range(1, len(history) + 1), list(accumulate(entry["rows"] for entry in history)))
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    latest_entries = history[::-1][:_MAX_TABLE_ROW_COUNT]
    rows = ([truncate_text(entry["name"], 32), entry["date"], f"{entry['rows']:,}"] for entry in latest_entries)
    page.add_table("Datasets", [["dataset", "date", "rows"], *rows])
    if counts := Counter(info["counts"]).most_common():
        caption = ""
        if len(counts) > _MAX_BAR_COUNT:
            caption = f"The most and least frequent of {format_count(len(counts), label_term)}."
            counts = counts[: _MAX_BAR_COUNT // 2] + counts[-_MAX_BAR_COUNT // 2 :]
        with page.add_plot("labels", f"Rows by {label_term}", caption, "rows", height=0.8 + 0.2 * len(counts)) as axes:
            axes.bar_label(axes.barh(range(len(counts)), [count for _, count in counts]), padding=3, fmt="{:,.0f}")
            axes.set_yticks(range(len(counts)), [truncate_text(label) for label, _ in counts])
            axes.set_ylim(len(counts) - 0.4, -0.6)
            axes.margins(x=0.12)
    with model.runtime.activate():
        pairs = find_similar_labels(model)[:_MAX_PAIR_COUNT]
    rows = (
        [f"{truncate_text(label, 24)} ≈ {truncate_text(other, 24)}", f"{value:.0%}"] for label, other, value in pairs
    )
    caption = f"Computed from the model's state: a {label_term}'s score for the other, divided by its score for itself."
    page.add_table(f"Most similar {label_term}s", [["pair", "similarity"], *rows], caption)


def _add_null_space_cards(page: Page, task_ranks: list[dict[str, LayerRank]]) -> None:
    caption = "The fraction of each layer's input dimensions that later tasks can still update."
    with page.add_plot("room", "Remaining null space", caption, "tasks learned", "free dimensions") as axes:
        fractions = np.array([[layer["null"] / layer["inputs"] for layer in ranks.values()] for ranks in task_ranks])
        lines = axes.plot(np.vstack([np.ones(fractions.shape[1]), fractions]), color=COLORS[0], alpha=0.3)
        lines[0].set_label("each layer")
        axes.plot([1, *map(compute_free_fraction, task_ranks)], "o-", color=COLORS[1], label="all layers")
        axes.set_ylim(0, 1.02)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    rows = (
        [name, *(f"{layer[key]:,}" for key in ("inputs", "rank", "null", "neurons"))]
        for name, layer in task_ranks[-1].items()
    )
    page.add_table("Layers after the last task", [["layer", "inputs", "rank", "null space", "active neurons"], *rows])


def _add_capacity_section(page: Page, info: ModelInfo) -> None:
    page.start_section("Model capacity")
    if group_sizes := info.get("groups"):
        with page.add_plot("groups", "Minima per group", "Each group is one inferred task.", "group", "minima") as axes:
            axes.bar(range(1, len(group_sizes) + 1), group_sizes)
            axes.locator_params(integer=True)
    if task_ranks := [ranks for ranks in info.get("layers", ()) if ranks]:
        _add_null_space_cards(page, task_ranks)


def _add_confusion_matrix(page: Page, metrics: ClassificationMetrics) -> None:
    label_metrics, confusions = metrics["labels"], metrics["confusions"]
    confused_labels = [label for confusion in confusions for label in (confusion["label"], confusion["guess"])]
    labels, caption = list(dict.fromkeys([*label_metrics, *confused_labels])), "Row counts by true and predicted label."
    if len(labels) > _MAX_CONFUSION_LABEL_COUNT:
        labels = list(dict.fromkeys(confused_labels + labels))[:_MAX_CONFUSION_LABEL_COUNT]
        caption = f"The {_MAX_CONFUSION_LABEL_COUNT} labels in the most frequent errors."
    counts = {(confusion["label"], confusion["guess"]): confusion["rows"] for confusion in confusions}
    counts |= {(label, label): round(entry["recall"] * entry["rows"]) for label, entry in label_metrics.items()}
    matrix = np.array([[counts.get((actual, predicted), 0) for predicted in labels] for actual in labels])
    row_totals = np.array([label_metrics[label]["rows"] if label in label_metrics else 1 for label in labels])
    fractions, rotation = matrix / row_totals[:, None], 90 if any(len(label) > 3 for label in labels) else 0
    with page.add_plot("confusion", "Confusion matrix", caption, "predicted", "true", height=4.4) as axes:
        axes.imshow(fractions**0.5, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        axes.set_xticks(range(len(labels)), [truncate_text(label, 18) for label in labels], rotation=rotation, size=8)
        axes.set_yticks(range(len(labels)), [truncate_text(label, 22) for label in labels], size=8)
        for row, column in np.argwhere(matrix).tolist():
            color = "white" if fractions[row, column] > 0.4 else "black"
            axes.text(column, row, str(matrix[row, column]), ha="center", va="center", size=7, color=color)


def _add_precision_curve(page: Page, points: list[PrecisionPoint]) -> None:
    if not points:
        return
    caption = "The result of answering only from a minimum confidence, which is shown beside three points."
    with page.add_plot(
        "precision", "Precision and coverage", caption, "rows answered", "precision", height=4.4
    ) as axes:
        axes.plot([point["coverage"] for point in points], [point["precision"] for point in points])
        nearest = (min(points, key=lambda point: abs(point["min_confidence"] - x)) for x in (0.5, 0.9, 0.99))
        for (x, y), threshold in {(p["coverage"], p["precision"]): p["min_confidence"] for p in nearest}.items():
            axes.plot(x, y, "o", color=COLORS[0])
            axes.annotate(f"{threshold:.3f}", (x, y), (-5, -11), textcoords="offset points", ha="right", size=8)
        axes.set_xlim(0, 1.02)
        axes.set_ylim(min(point["precision"] for point in points) - 0.01, 1.002)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def _add_classification_cards(page: Page, metrics: ClassificationMetrics) -> None:
    if "confusions" in metrics:  # a multi-label model has none
        _add_confusion_matrix(page, metrics)
    caption = "On the dashed line, confidence equals accuracy. Larger markers are bins with more rows."
    with page.add_plot("calibration", "Calibration", caption, "confidence", "accuracy", height=4.4) as axes:
        row_counts, confidence, accuracy = np.reshape(
            [list(entry.values()) for entry in metrics["calibration"]], (-1, 3)
        ).T
        axes.plot([0, 1], [0, 1], "--", color="#9aa1ab")
        axes.scatter(
            confidence, accuracy, 12 + 260 * (row_counts / row_counts.max(initial=1)) ** 0.5, alpha=0.8, clip_on=False
        )
        axes.set(xlim=(0, 1.03), ylim=(0, 1.03))
    _add_precision_curve(page, metrics["precision_curve"])
    rows = (
        [
            truncate_text(label, 48),
            f"{entry['rows']:,}",
            *(f"{entry[key]:.1%}" for key in ("recall", "precision", "f1")),
        ]
        for label, entry in sorted(metrics["labels"].items(), key=lambda item: item[1]["f1"])[:_MAX_TABLE_ROW_COUNT]
    )
    header = ["label", "rows", "recall", "precision", "F1"]
    page.add_table("Metrics by label, lowest F1 first", [header, *rows])


def add_evaluation_section(page: Page, metrics: Metrics) -> None:
    """Add the result of `Learner.evaluate` to a model's page."""
    page.start_section(f"Evaluation on {format_count(metrics['rows'], 'labeled row')}")
    page.key_metrics |= {
        name.replace("_", " "): format(value, format_spec)
        for name, format_spec in _HEADLINE_FORMATS.items()
        if (value := metrics.get(name)) is not None
    }
    if "labels" in metrics:
        _add_classification_cards(page, cast(ClassificationMetrics, metrics))


def add_comparison_section(page: Page, comparison: Comparison) -> None:
    """Add the result of `Learner.diff` to a model's page."""
    old_name, new_name = f"version {comparison['old_version']}", f"version {comparison['new_version']}"
    page.start_section(f"Changes from {old_name} to {new_name}")
    changed, labels = comparison["changed"], list(comparison["labels"].items())[:_MAX_TABLE_ROW_COUNT]
    counts = f"{len(changed):,} of {format_count(comparison['rows'], 'row')}"
    format_spec = _HEADLINE_FORMATS[comparison["metric"]]
    scores = ["–" if score is None else format(score, format_spec) for score in (comparison["old"], comparison["new"])]
    label_rows = (
        [truncate_text(label, 48), f"{entry['rows']:,}", f"{entry['old']:.1%}", f"{entry['new']:.1%}"]
        for label, entry in labels
    )
    table = [["label", "rows", old_name, new_name], ["(all rows)", f"{comparison['rows']:,}", *scores], *label_rows]
    title = METRIC_NAMES[comparison["metric"]] + (" by label, largest decrease first" if labels else "")
    page.add_table(title, table, f"The answer changed for {counts}.", is_wide=True)
    rows = (
        [
            f"{row['row']:,}. {truncate_text(row['input'], 56)}",
            *(truncate_text(format_answer(row[key]), 28) for key in ("label", "old", "new")),
        ]
        for row in changed[:_MAX_TABLE_ROW_COUNT]
    )
    caption = f"The first {_MAX_TABLE_ROW_COUNT} of {len(changed):,}." if len(changed) > _MAX_TABLE_ROW_COUNT else ""
    page.add_table("Rows whose answer changed", [["row", "label", old_name, new_name], *rows], caption, is_wide=True)


def _add_versions_section(page: Page, versions: list[VersionInfo]) -> None:
    page.start_section("Versions")
    rows = (
        [
            f"{info['version']}. {truncate_text(describe_change(info['change']), 96)}",
            info["time"][:10],
            f"{info['rows']:,}",
        ]
        for info in reversed(versions)
    )
    page.add_table("Kept versions, latest first", [["change", "date", "rows"], *rows], is_wide=True)


def build_model_page(title: str, learner: Learner) -> Page:
    """Describe a model's training data and capacity."""
    model, info = learner.get_model(), learner.info()
    schema = model.require_encoder().schema
    method = f"{info['method']} on {Path(info['backbone']).name}" if info["backbone"] else info["method"]
    privacy_note = "It stores raw rows for replay." if info["keeps_rows"] else "It stores no raw rows."
    page = Page(title, f"Predicts “{info['target']}” from {schema.input_description}, with {method}. {privacy_note}")
    label_term = "skill" if schema.is_generation else "label"
    page.key_metrics = {f"{label_term}s": f"{len(info['labels']):,}"} if info["labels"] else {}
    page.key_metrics |= {"rows learned": f"{info['rows']:,}", "datasets": f"{len(info['history']):,}"}
    _add_training_data_section(page, model, info, label_term)
    _add_capacity_section(page, info)
    _add_versions_section(page, learner.get_history())
    return page
