"""The `forget` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lifelong.cli import options
from lifelong.cli.console import print_edit_summary
from lifelong.data.options import DataOptions
from lifelong.errors import ConfigError, format_count, format_names


@options.expand_data_options
def forget_labels(
    model_path: options.ModelPath,
    labels: Annotated[list[str] | None, Argument(metavar="[LABEL]...", help="The labels to remove.")] = None,
    data: Annotated[Path | None, Option(metavar="FILE", help="Learned rows to erase exactly, from any files.")] = None,
    *,
    data_options: DataOptions,
) -> None:
    """Erase labels or rows permanently, from every version of MODEL."""
    if (data is None) == (not labels):
        raise ConfigError("Pass exactly one of LABEL and --data.")
    with options.edit_learner(model_path) as learner:
        if labels:
            learner.forget(*labels)
            summary = f"Removed {format_names(labels)}."
        else:
            row_count = learner.forget_data(data, **data_options)
            summary = f"Removed {format_count(row_count, 'row')} of {data}."
    print_edit_summary(summary, model_path, learner.info())
