"""The `rollback` command."""

from typing import Annotated

from typer import Argument

from lifelong.cli import options
from lifelong.cli.console import print_edit_summary


def restore_version(
    model_path: options.ModelPath,
    version: Annotated[int, Argument(metavar="VERSION", help="A number that `lifelong history` lists.")],
) -> None:
    """Restore a kept version, as a new version. Erased labels and rows stay erased."""
    with options.edit_learner(model_path) as learner:
        learner.rollback(version)
    info = learner.info()
    print_edit_summary(f"Restored version {version} as version {info['version']}.", model_path, info)
