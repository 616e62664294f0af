"""The report sections that compare the points of a sweep."""

from itertools import combinations

import numpy as np
from matplotlib.axes import Axes
from scipy.stats import linregress, mannwhitneyu

from lifelong.bench.records import Result
from lifelong.bench.tables import METRIC_TITLES, format_result_name
from lifelong.report.page import COLORS, Page

_AXIS_LABELS = METRIC_TITLES | {"drift_rate": "drift rate"}


def _get_display_scale(metric: str) -> int:
    return 100 if _AXIS_LABELS[metric].endswith("%") else 1


def _group_into_series(results: list[Result], key: str) -> dict[str, list[Result]]:
    """Group the results that differ only in the sweep key `key`, by their method and other sweep values."""
    series: dict[str, list[Result]] = {}
    for result in results:
        other_values = {name: value for name, value in result["sweep"].items() if name != key}
        series.setdefault(format_result_name(result | {"sweep": other_values}), []).append(result)
    return series


def _plot_series(axes: Axes, series: dict[str, list[Result]], key: str, metric: str) -> None:
    """Plot `metric` against the values of `key`, which are evenly spaced in their given order even if numeric."""
    scale, ticks = _get_display_scale(metric), [result["sweep"][key] for result in next(iter(series.values()))]
    is_numeric = ticks[0].replace(".", "").replace("e-", "").isdecimal()
    plotted_means: list[float] = []
    for name, results in series.items():
        means = scale * np.array([result.get(metric) for result in results], float)
        errors = scale * np.array([result["standard_error"].get(metric) or 0 for result in results])
        if np.isfinite(means).any():
            label = name if len(series) > 1 else None
            axes.errorbar(range(len(results)), means, errors, fmt="o-" if is_numeric else "o", capsize=3, label=label)
            plotted_means += means[np.isfinite(means)].tolist()
    axes.set_xticks(range(len(ticks)), ticks)
    if min(plotted_means) > 0 and max(plotted_means) > 30 * min(plotted_means) and scale == 1:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")


def _build_pairwise_table(series: dict[str, list[Result]], key: str, score_name: str) -> list[list[str]]:
    rows = [["pair", "difference", "U-test p"]]
    for name, results in series.items():
        prefix = f"{name}: " if len(series) > 1 else ""
        for first, second in combinations(results, 2):
            first_scores, second_scores = first["by_seed"][score_name], second["by_seed"][score_name]
            p_value = np.nan_to_num(mannwhitneyu(first_scores, second_scores).pvalue, nan=1)
            difference = (np.mean(first_scores) - np.mean(second_scores)) * _get_display_scale(score_name)
            pair = f"{prefix}{first['sweep'][key]} against {second['sweep'][key]}"
            rows.append([pair, f"{difference:+.3g}", f"{p_value:.2g}"])
    return rows


def _add_drift_section(page: Page, results: list[Result], score_name: str) -> None:
    page.start_section("Effect of drift")
    points = [
        (rate, score)
        for result in results
        for rate, score in zip(result["by_seed"].get("drift_rate", ()), result["by_seed"][score_name], strict=False)
        if rate > 0
    ]
    if len({rate for rate, _ in points}) <= 2:
        return
    rates, scores = np.array(points).T
    x, y = np.log10(rates), scores * _get_display_scale(score_name)
    fit, title = linregress(x, y), f"{score_name} against the drift rate"
    caption = f"Each point is a run. The fitted slope is {fit.slope:.3g} (r = {fit.rvalue:.2f}, p = {fit.pvalue:.2g})."
    with page.add_plot("drift-fit", title, caption, "log₁₀ drift rate", _AXIS_LABELS[score_name]) as axes:
        axes.scatter(x, y, alpha=0.6)
        axes.axline((x.mean(), y.mean()), slope=fit.slope, color=COLORS[1])


def add_sweep_sections(page: Page, results: list[Result], score_name: str) -> None:
    """Add a section for each sweep key, and one that relates the score to the drift rate."""
    for key in results[0]["sweep"]:
        page.start_section(f"Sweep over {key}")
        series = _group_into_series(results, key)
        for metric in (score_name, "retrieval", "ari", "drift_rate"):
            if any(metric in result for result in results):
                title = f"{_AXIS_LABELS[metric].rstrip(' %')} against {key}"
                with page.add_plot(f"{key}-{metric}", title, x_label=key, y_label=_AXIS_LABELS[metric]) as axes:
                    _plot_series(axes, series, key, metric)
        if results[0]["seeds"] > 1:
            table = _build_pairwise_table(series, key, score_name)
            caption = "Two-sided tests over seeds, with no correction for multiple comparisons."
            page.add_table(f"Pairwise differences in {score_name}", table, caption)
    _add_drift_section(page, results, score_name)
