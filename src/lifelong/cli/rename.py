"""The `rename` command."""

from typing import Annotated

from typer import Argument

from lifelong.cli import options
from lifelong.cli.console import print_edit_summary


def rename_label(
    model_path: options.ModelPath,
    old: Annotated[str, Argument(metavar="OLD", help="The current label.")],
    new: Annotated[str, Argument(metavar="NEW", help="The new label, or an existing label to merge OLD into.")],
) -> None:
    """Rename a label, or merge it into another."""
    with options.edit_learner(model_path) as learner:
        is_merge = old != new and new in learner.info()["labels"]
        learner.rename(old, new)
    summary = f'Merged "{old}" into "{new}".' if is_merge else f'Renamed "{old}" to "{new}".'
    print_edit_summary(summary, model_path, learner.info())
