"""Benchmark results as text, for the terminal and for reports."""

from collections.abc import Mapping, Sequence
from typing import Any

from lifelong.bench.records import Result, RouterResult
from lifelong.errors import format_count

type Table = list[list[str]]
"""A header row, followed by the data rows."""

METRIC_TITLES = {
    "accuracy": "accuracy %",
    "loss": "loss",
    "perplexity": "perplexity",
    "first_task_rise": "first task's rise %",
    "bwt": "BWT",
    "ari": "ARI",
    "retrieval": "retrieval %",
    "without_task_names": "unnamed %",
    "seconds": "seconds",
}


def format_result_name(result: Result) -> str:
    return " ".join([result["method"], *(f"{key}={value}" for key, value in result["sweep"].items())])


def format_protocol(result: Result | RouterResult) -> str:
    return f"pooled over {result['pool']}" if result["pool"] > 1 else str(result.get("protocol", "per-example"))


def format_metric(result: Mapping[str, Any], name: str) -> str:
    """Format a metric of `result` with its standard error, or return "" if it is absent."""
    value, error = result.get(name), result.get("standard_error", {}).get(name)
    if value is None:
        return ""
    if name == "seconds":
        return f"{value:.0f}"
    is_percentage = METRIC_TITLES[name].endswith("%") or (name == "bwt" and "accuracy" in result)
    scale = 100 if is_percentage else 1
    precision = 4 if "loss" in result and name in ("loss", "bwt") else 2
    return f"{scale * value:.{precision}f}" + ("" if error is None else f" ± {scale * error:.{precision}f}")


def describe_conditions(results: Sequence[Result]) -> str:
    """Describe the benchmark, budget, seed count and backbones of a comparison."""
    first = results[0]
    train_count, test_count = map(sum, zip(*first["rows"], strict=True))
    backbones = ", ".join(dict.fromkeys(result["backbone"] or "none" for result in results))
    return (
        f"{first['benchmark']}: {format_count(len(first['rows']), 'task')}, "
        f"{train_count:,} training and {test_count:,} test rows. "
        f"Budget {first['budget']}, {format_count(first['seeds'], 'seed')}, backbone {backbones}."
    )


def _build_table(heading: str, entries: Sequence[tuple[str, Result | RouterResult]]) -> Table:
    metrics = [metric for metric in METRIC_TITLES if any(result.get(metric) is not None for _, result in entries)]
    rows = (
        [name, format_protocol(result), *(format_metric(result, metric) for metric in metrics)]
        for name, result in entries
    )
    return [[heading, "protocol", *(METRIC_TITLES[metric] for metric in metrics)], *rows]


def build_tables(results: Sequence[Result]) -> list[Table]:
    """Return a table of the methods, followed by one for each method whose routers were compared."""
    return [_build_table("method", [(format_result_name(result), result) for result in results])] + [
        _build_table(f"{format_result_name(result)} router", [(entry["router"], entry) for entry in result["routers"]])
        for result in results
        if "routers" in result
    ]
