"""Generate docs/results.md from results.json and results.md.jinja."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from lifelong.bench.tables import METRIC_TITLES, format_metric, format_protocol, format_result_name
from lifelong.report.published import get_published_score

BENCHMARKS_DIRECTORY = Path(__file__).parent
PAGE_PATH = BENCHMARKS_DIRECTORY.parent / "docs" / "results.md"
_INTERFACE_TITLES = {"cli": "CLI", "python": "Python", "http": "HTTP", "baseline": "Baseline"}


def format_table(header: list[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in [header, *rows]]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def format_methods_table(run: dict[str, Any], task_count: int) -> str:
    """Format the results of a `lifelong bench` run, with any published scores for `task_count` tasks."""
    results = [{"sweep": {}, "rows": range(task_count)} | result for result in run["results"]]
    columns = {"method": map(format_result_name, results), "protocol": map(format_protocol, results)}
    for metric, title in METRIC_TITLES.items():
        if metric != "seconds" and any(result.get(metric) is not None for result in results):
            columns[title] = [format_metric(result, metric) for result in results]
    if any(published_scores := [get_published_score(result) or "" for result in results]):
        columns["published, at full scale"] = published_scores
    return format_table(list(columns), zip(*columns.values(), strict=True))


def format_timings_table(metrics: dict[str, Any]) -> str:
    """Format the metrics of command_timing.py, which has two row counts."""
    (small_count, small), (large_count, large) = metrics.items()

    def format_cell(interface: str, command: str) -> str:
        if command not in small[interface]:
            return ""
        results = small[interface][command], large[interface][command]
        durations = " / ".join(f"{result.get('warm', result['seconds']):.2f}" for result in results)
        return f"{durations} ({results[1]['megabytes']:,.0f})"

    header = [f"{int(small_count):,} / {int(large_count):,} rows", *_INTERFACE_TITLES.values()]
    rows = ([name, *(format_cell(interface, name) for interface in _INTERFACE_TITLES)] for name in small["cli"])
    return format_table(header, rows)


def describe_record(record: dict[str, Any]) -> str:
    """Return the command and hardware of a record, and for a `lifelong bench` run its budget and seed count."""
    metrics, hardware = record["metrics"], record["hardware"]
    machine = hardware["gpu"] or hardware["processor"]
    if not hardware["gpu"] and hardware.get("extensions"):
        machine += f" with {hardware['extensions']}"
    if "bench" not in metrics:
        return f"`{record['command']}` ({machine})"
    result = metrics["results"][0]
    seeds = f"{result['seeds']} seeds" if result["seeds"] > 1 else "1 seed"
    return f"`lifelong bench {metrics['bench']}` (budget `{result['budget']}`, {seeds}, {machine})"


def render_page() -> str:
    records = json.loads((BENCHMARKS_DIRECTORY / "results.json").read_text())

    def format_sources(*names: str) -> str:
        return "<sub>" + "; ".join(describe_record(records[name]) for name in names) + "</sub>"

    def get_method_results(name: str) -> dict[str, Any]:
        return {result["method"]: result for result in records[name]["metrics"]["results"]}

    jinja = Environment(loader=FileSystemLoader(BENCHMARKS_DIRECTORY), undefined=StrictUndefined, trim_blocks=True)
    jinja.filters |= {
        "percent": lambda fraction: f"{100 * fraction:.1f}%",
        "points": lambda fraction: f"{100 * fraction:.1f}",
        "fixed": lambda number, precision=1: f"{number:,.{precision}f}",
    }
    functions = format_sources, get_method_results, format_methods_table, format_timings_table
    jinja.globals |= {function.__name__: function for function in functions}
    metrics = {name: record["metrics"] for name, record in records.items()}
    return jinja.get_template("results.md.jinja").render(metrics) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
