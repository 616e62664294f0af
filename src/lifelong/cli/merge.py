"""The `merge` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lifelong.cli.console import print_message
from lifelong.errors import ConfigError, LifelongError, format_count
from lifelong.storage.directory import ModelDirectory


def merge_models(
    model_paths: Annotated[list[Path], Argument(metavar="MODEL...", help="Analytic models with the same features.")],
    output: Annotated[Path, Option(metavar="MODEL", help="The directory of the merged model.")],
) -> None:
    """Merge separately trained models into the model that training on all their files would give."""
    if len(model_paths) < 2:
        raise ConfigError(f"merge requires at least two models, got {len(model_paths)}.")
    if ModelDirectory(output).has_model():
        raise ConfigError(f"{output} already contains a model. Choose another path for --output.")
    from lifelong.learner import Learner

    merged = Learner.load(model_paths[0])
    for path in model_paths[1:]:
        try:
            merged.merge(Learner.load(path))
        except LifelongError as error:
            raise type(error)(f"Cannot merge {path}. {error}") from None
    merged.save(output)
    row_count = merged.info()["rows"]
    print_message(
        f"Merged {format_count(len(model_paths), 'model')} and {format_count(row_count, 'row')} into {output}."
    )
