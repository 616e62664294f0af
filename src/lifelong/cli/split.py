"""The `split` command."""

from typing import Annotated

from typer import Argument

from lifelong.cli import options
from lifelong.cli.console import print_edit_summary
from lifelong.data.options import DataOptions
from lifelong.errors import format_names


@options.expand_data_options
def split_label(
    model_path: options.ModelPath,
    parent: Annotated[str, Argument(metavar="LABEL", help="The label to replace.")],
    data: options.DataPath,
    *,
    data_options: DataOptions,
) -> None:
    """Replace LABEL by the finer labels in DATA. About 15 rows of each are enough."""
    with options.edit_learner(model_path) as learner:
        learner.split(parent, data, **data_options)
    children = learner.get_history()[-1]["change"]["labels"]
    print_edit_summary(f'Split "{parent}" into {format_names(children)}.', model_path, learner.info())
