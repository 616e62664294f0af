"""The report on a benchmark run: its results, and the diagnostics of each method."""

import json
from pathlib import Path
from typing import cast

import numpy as np
from matplotlib.ticker import MaxNLocator

from lifelong.bench import tables
from lifelong.bench.records import (
    RESULTS_FILE,
    STUDIES_FILE,
    DriftStudy,
    GroupUncertainty,
    KnowledgeStudy,
    Result,
    TrainingStudy,
)
from lifelong.bench.tables import METRIC_TITLES, format_result_name
from lifelong.errors import DataError
from lifelong.report.page import COLORS, Page
from lifelong.report.published import get_published_score
from lifelong.report.sweeps import add_sweep_sections

_MAX_DETAILED_RESULTS = 6  # results with a diagnostics section
_MAX_DETAILED_SWEEP_RESULTS = 2
_MAX_ANNOTATED_TASKS = 10  # a larger score matrix gets a color bar instead of numbers
_MAX_PLOTTED_GROUPS = 12
_LINE_STYLES = ("o-", "s--", "^:")
_REGRESSION_OPTIMA = [((1, 0), (1, 1)), ((-1, -1), (0, -2))]  # two points on each task's line of optimal (β₁, β₂)
_COMPONENT_LABELS = ("first principal component", "second principal component")


def _get_score_matrix(result: Result, score_name: str) -> np.ndarray:
    return np.array(result["matrix"], float) * (100 if score_name == "accuracy" else 1)


def _add_results_section(page: Page, results: list[Result], score_name: str) -> None:
    page.start_section("Results")
    method_table, *router_tables = tables.build_tables(results)
    page.add_table("Mean over seeds ± standard error", method_table, is_wide=True)
    rows = [["method", "protocol", "this run", "published"]]
    for result in results:
        name = format_result_name(result)
        variants = [(name, result)] + [
            (f"{name}, variance router", cast(Result, {**result, **entry, "standard_error": {}}))
            for entry in result.get("routers", ())
            if entry["router"] == "variance"
        ]
        rows += [
            [label, tables.format_protocol(variant), tables.format_metric(variant, score_name), f"{score:g}"]
            for label, variant in variants
            if (score := get_published_score(variant)) is not None
        ]
    caption = "Only results with the paper's protocol. The network, training and amount of data may still differ."
    page.add_table(f"Comparison with published results: {METRIC_TITLES[score_name]}", rows, caption)
    for table in router_tables[:_MAX_DETAILED_RESULTS]:
        page.add_table("Results by router and pool size", table)


def _add_learning_curves_section(page: Page, results: list[Result], score_name: str) -> None:
    page.start_section("Learning curves")
    means = {format_result_name(result): np.nanmean(_get_score_matrix(result, score_name), 1) for result in results}
    plots = {"arrival": (f"Mean {score_name} on the tasks learned so far", METRIC_TITLES[score_name], means)}
    if "limits" in means and len(means) > 1:
        gaps = {name: mean - means["limits"] for name, mean in means.items() if name != "limits"}
        plots["gap"] = ("Gap to Limits, which receives the task", f"difference in {METRIC_TITLES[score_name]}", gaps)
    for name, (title, y_label, curves) in plots.items():
        with page.add_plot(name, title, x_label="tasks learned", y_label=y_label) as axes:
            for label, curve in curves.items():
                style_index, color_index = divmod(list(means).index(label), len(COLORS))
                axes.plot(
                    range(1, len(curve) + 1), curve, _LINE_STYLES[style_index], color=COLORS[color_index], label=label
                )
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _add_score_matrix(page: Page, prefix: str, matrix: np.ndarray, score_name: str) -> None:
    task_count, max_score = len(matrix), 100 if score_name == "accuracy" else np.nanmax(matrix)
    title, caption = f"{score_name} matrix", "Each column shows one task's score as later tasks are learned."
    with page.add_plot(f"{prefix}-matrix", title, caption, "evaluated task", "last learned task") as axes:
        extent = (0.5, task_count + 0.5, task_count + 0.5, 0.5)
        image = axes.imshow(matrix, cmap="Blues", vmin=0, vmax=max_score, aspect="auto", extent=extent)
        axes.locator_params(integer=True)
        if task_count > _MAX_ANNOTATED_TASKS:
            axes.figure.colorbar(image)
        else:
            for row, column in np.transpose(np.tril_indices(task_count)).tolist():
                score = matrix[row, column]
                text = f"{score:.0f}" if score_name == "accuracy" else f"{score:.3g}"
                color = "white" if score > 0.6 * max_score else "black"
                axes.text(column + 1, row + 1, text, ha="center", va="center", size=8, color=color)


def _add_drift_plots(page: Page, prefix: str, drift: DriftStudy, task_number: int) -> None:
    if np.shape(drift["paths"])[2] == 2:
        caption = f"Late in task {task_number}. Each trajectory is a test row's features, or a linear model's weights."
        with page.add_plot(f"{prefix}-drift", "Drift", caption, *_COMPONENT_LABELS) as axes:
            for trajectory in drift["paths"]:
                axes.plot(*np.array([[0, 0], *trajectory]).T, ".-", linewidth=0.8)
    caption = (
        f"In task {task_number}, the drift rate is {drift['rate']:.3g} over {drift['dimension']} effective dimensions."
    )
    axis_labels = ("explained variance ratio", "variance over time")
    with page.add_plot(f"{prefix}-components", "Drift by principal component", caption, *axis_labels) as axes:
        axes.scatter(drift["explained"], drift["along"])


def _add_training_plots(page: Page, prefix: str, studies: dict[str, TrainingStudy], benchmark_name: str) -> None:
    if curves := [study["losses"] for study in studies.values() if study["losses"]]:
        with page.add_plot(f"{prefix}-loss", "Training loss", "One color per task.", "epoch", "mean loss") as axes:
            for first_epoch, curve in zip(np.cumsum([1, *map(len, curves)]), curves, strict=False):
                axes.plot(first_epoch + np.arange(len(curve)), curve, ".-" if len(curve) < 15 else "-")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    trajectories = [np.array(study["weights"]) for study in studies.values() if "weights" in study]
    if trajectories and benchmark_name == "regression":
        caption = "Each dashed line is a task's set of optimal weights. Noise moves the weights along it."
        with page.add_plot(f"{prefix}-weights", "Weight trajectory", caption, "β₁", "β₂") as axes:
            for index, (weights, optima) in enumerate(zip(trajectories, _REGRESSION_OPTIMA, strict=False)):
                axes.plot(*weights[:, 1:3].T, ".-", linewidth=0.6, color=COLORS[index], label=f"task {index + 1}")
                axes.axline(*optima, linestyle="--", linewidth=1, color=COLORS[index])
    if task_key := next((key for key, study in studies.items() if "drift" in study), None):
        _add_drift_plots(page, prefix, studies[task_key]["drift"], int(task_key) + 1)


def _add_uncertainty_cards(page: Page, prefix: str, groups: list[GroupUncertainty]) -> None:
    title = "In-distribution and out-of-distribution uncertainty"
    caption = "The variance among a group's minima. The variance router needs it to be lower on the group's task."
    series = [
        ("the group's task", [group["own"] for group in groups], -0.18),
        ("other tasks", [group["others"] for group in groups], 0.18),
    ]
    with page.add_plot(f"{prefix}-uncertainty", title, caption, "group", "log₁₀ variance") as axes:
        for (label, variances, offset), color in zip(series, COLORS, strict=False):
            axes.boxplot(
                [np.log10(np.maximum(values, 1e-14)) for values in variances],
                positions=np.arange(len(groups)) + offset,
                widths=0.3,
                patch_artist=True,
                label=label,
                boxprops={"facecolor": color},
                medianprops={"color": "white"},
                showfliers=False,
            )
        axes.set_xticks(range(len(groups)), [str(group["group"] + 1) for group in groups])
    rows = (
        [group["group"] + 1, *(f"{group[key]:.2g}" for key in ("inside", "outside", "student_t_p", "mann_whitney_p"))]
        for group in groups
    )
    header = ["group", "its task", "other tasks", "t-test p", "U-test p"]
    page.add_table("Mean uncertainty and significance tests", [header, *rows])


def _add_knowledge_cards(page: Page, prefix: str, study: KnowledgeStudy) -> None:
    group_indices, points = np.array(study["minima"])[:, 0], np.array(study["components"])
    if points.shape[1] == 2:
        caption = "Each point is a minimum, evaluated on test rows of every task. One color per group."
        with page.add_plot(f"{prefix}-vectors", "Performance vectors", caption, *_COMPONENT_LABELS) as axes:
            for group_index in np.unique(group_indices):
                axes.scatter(*points[group_indices == group_index].T, alpha=0.7)
    if study["uncertainty"]:
        _add_uncertainty_cards(page, prefix, study["uncertainty"][:_MAX_PLOTTED_GROUPS])


def build_run_page(directory: Path) -> Page:
    """Describe the results and diagnostics in the output directory of a benchmark."""
    try:
        results, studies = (json.loads((directory / name).read_bytes()) for name in (RESULTS_FILE, STUDIES_FILE))
        first = results[0]
        score_name = next(name for name in METRIC_TITLES if name in first)
    except (FileNotFoundError, ValueError, LookupError, TypeError, StopIteration):
        raise DataError(
            f"{directory} is not a finished benchmark run: {RESULTS_FILE} or {STUDIES_FILE} is missing or invalid. "
            "Run the benchmark again with this output directory."
        ) from None
    for result in results:
        result["benchmark"] = Path(result["benchmark"]).resolve().name
    hardware = first["hardware"]["gpu"] or f"{first['hardware']['threads']} threads of {first['hardware']['processor']}"
    page = Page(f"Benchmark {first['benchmark']}", f"{tables.describe_conditions(results)} Run on {hardware}.")
    _add_results_section(page, results, score_name)
    if first["sweep"]:
        add_sweep_sections(page, results, score_name)
    if len(results) <= len(_LINE_STYLES) * len(COLORS):
        _add_learning_curves_section(page, results, score_name)
    detailed_count = _MAX_DETAILED_SWEEP_RESULTS if first["sweep"] else _MAX_DETAILED_RESULTS
    for number, (result, study) in enumerate(list(zip(results, studies, strict=True))[:detailed_count], 1):
        page.start_section(f"Diagnostics: {format_result_name(result)}")
        prefix = f"{number}-{result['method']}"
        _add_score_matrix(page, prefix, _get_score_matrix(result, score_name), score_name)
        _add_training_plots(page, prefix, study["training"], first["benchmark"])
        if study["knowledge"]:
            _add_knowledge_cards(page, prefix, study["knowledge"])
    return page
