"""The `diff` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from lifelong.cli import options
from lifelong.cli.console import print_json, print_message, print_table
from lifelong.data.options import DataOptions
from lifelong.errors import format_answer, format_count

if TYPE_CHECKING:
    from lifelong.core.results import Comparison

_MAX_ROW_COUNT = 20
_MAX_INPUT_LENGTH = 60


@options.expand_data_options
def compare_versions(
    model_path: options.ModelPath,
    data: Annotated[Path, Option(metavar="FILE", help="The rows to compare on, with or without labels.")],
    old_version: Annotated[
        int | None, Option("--from", metavar="VERSION", help="Default: the version before the last update.")
    ] = None,
    new_version: Annotated[int | None, Option("--to", metavar="VERSION", help="Default: the current version.")] = None,
    as_json: options.Json = False,
    *,
    data_options: DataOptions,
) -> None:
    """Compare two versions of MODEL: the accuracy by label, and the rows whose answers changed."""
    learner = options.load_learner(model_path, None)
    comparison = learner.diff(data, old_version=old_version, new_version=new_version, **data_options)
    if as_json:
        print_json(comparison)
        return
    versions = [f"version {comparison['old_version']}", f"version {comparison['new_version']}"]
    label_rows = [
        [
            label,
            f"{entry['rows']:,}",
            f"{entry['old']:.1%}",
            f"{entry['new']:.1%}",
            f"{entry['new'] - entry['old']:+.1%}",
        ]
        for label, entry in comparison["labels"].items()
    ]
    if label_rows:
        print_table(["label", "rows", *versions, "change"], label_rows)
        print_message()
    if changed := comparison["changed"]:
        changed_rows = (
            [
                row["row"],
                row["input"][:_MAX_INPUT_LENGTH],
                *(format_answer(row[key]) for key in ("label", "old", "new")),
            ]
            for row in changed[:_MAX_ROW_COUNT]
        )
        print_table(["row", "input", "label", *versions], changed_rows)
        if len(changed) > _MAX_ROW_COUNT:
            print_message(f"and {len(changed) - _MAX_ROW_COUNT:,} more; --json lists all.")
        print_message()
    print_message(describe_scores(comparison))


def describe_scores(comparison: "Comparison") -> str:
    """Summarize `comparison` in one line."""
    from lifelong.core.results import METRIC_NAMES

    summary = f"The answer changed for {len(comparison['changed']):,} of {format_count(comparison['rows'], 'row')}."
    if comparison["old"] is None or comparison["new"] is None:
        return summary
    name, format_spec = METRIC_NAMES[comparison["metric"]], ".3f" if comparison["metric"] == "r2" else ".1%"
    return f"{name} went from {comparison['old']:{format_spec}} to {comparison['new']:{format_spec}}. {summary}"
