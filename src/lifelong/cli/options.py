"""Arguments and options that several commands share, and their correspondence to the keywords of the Python API."""

import inspect
import re
import shlex
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

from typer import Argument, Option, Typer
from typer.core import TyperGroup, TyperOption
from typer.main import get_command

from lifelong.data.options import DataOptions, InputOptions
from lifelong.errors import PARAMETER_PATTERN, ConfigError, DataError
from lifelong.storage.directory import ModelDirectory

if TYPE_CHECKING:
    from lifelong.data.source import Source
    from lifelong.learner import Learner

_DATA_HELP = (
    "A CSV, TSV, JSON, Parquet or Excel file, which may be compressed; - for standard input; "
    "a directory of such files; or a directory of images with one subdirectory per label."
)


def require_data_path(path: Path | None) -> Path | None:
    """Report a missing DATA while the arguments are parsed, before the slow import of PyTorch."""
    if path is not None and str(path) != "-" and not path.exists():
        raise DataError(f'No such file or directory: "{path}".')
    return path


ModelPath = Annotated[Path, Argument(metavar="MODEL", help="The model directory.", show_default=False)]
DataPath = Annotated[Path, Argument(metavar="DATA", help=_DATA_HELP, show_default=False, callback=require_data_path)]
OptionalDataPath = Annotated[
    Path | None, Argument(metavar="[DATA]", help=_DATA_HELP, show_default=False, callback=require_data_path)
]
Texts = Annotated[list[str] | None, Option(help="An input text, instead of DATA; repeatable.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Backbone = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="A hub model, a local directory, or a built-in architecture: linear, mlp, cnn, resnet18, preact18.",
    ),
]
Tune = Annotated[
    str | None,
    Option(metavar="head|lora|all", help="What to train: a head on a frozen backbone, LoRA adapters, or all weights."),
]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="A setting of the method; repeatable. See `lifelong methods NAME`."),
]
UnknownRate = Annotated[
    float,
    Option(
        min=0,
        max=1,
        help="The approximate fraction of in-distribution rows that are flagged as unknown. "
        "A higher value detects more out-of-distribution rows.",
    ),
]
Pool = Annotated[int, Option(min=1, metavar="N", help="Declare that each N consecutive rows belong to one task.")]
Ray = Annotated[
    bool, Option("--ray", help="Distribute the work with Ray, on the cluster at RAY_ADDRESS or else on this machine.")
]


def _create_column_option(flag: str, description: str, metavar: str | None = "COLUMN") -> object:
    return Option(flag, metavar=metavar, help=description, rich_help_panel="Columns")


LabelColumn = Annotated[str | None, _create_column_option("--label", 'The label column, if it is not named "label".')]
TargetColumn = Annotated[
    str | None, _create_column_option("--target", "A column of numbers to predict (regression), instead of labels.")
]
AnswerColumn = Annotated[
    str | None, _create_column_option("--answer", "A column of texts to generate, instead of labels.")
]
InputColumns = Annotated[
    list[str] | None,
    _create_column_option("--input", 'An input column; repeatable. Default: "text", "image", or all other columns.'),
]
CategoryColumns = Annotated[
    list[str] | None,
    _create_column_option("--category", "An input column to treat as categorical even if it is numeric; repeatable."),
]
TaskName = Annotated[
    str | None,
    _create_column_option("--task", "The task of all rows, for methods that use one; or the name of a skill.", "NAME"),
]
TaskColumn = Annotated[str | None, _create_column_option("--task-column", "The column that names each row's task.")]


def _create_file_option(flag: str, description: str, metavar: str | None = None) -> object:
    return Option(flag, metavar=metavar, help=description, rich_help_panel="File parsing", show_default=False)


_DATA_OPTIONS: dict[str, Any] = {
    "label": LabelColumn,
    "multi_label": Annotated[
        bool | None,
        _create_column_option("--multi-label", "Create a model whose rows have any number of labels.", None),
    ],
    "label_separator": Annotated[
        str | None,
        _create_column_option("--label-separator", 'What joins several labels in a cell. Default: ";".', "TEXT"),
    ],
    "target": TargetColumn,
    "answer": AnswerColumn,
    "inputs": InputColumns,
    "categories": CategoryColumns,
    "task": TaskName,
    "task_column": TaskColumn,
    "id_column": Annotated[str | None, _create_column_option("--id", "The column that identifies each row.")],
    "weight": Annotated[str | None, _create_column_option("--weight", "The column of each row's weight.")],
    "encoding": Annotated[
        str | None, _create_file_option("--encoding", "The encoding, if not Unicode: cp1252, gbk and so on.", "NAME")
    ],
    "header": Annotated[
        bool | None,
        _create_file_option("--header/--no-header", "Whether there is a header row. Otherwise, columns are 1, 2, ..."),
    ],
    "delimiter": Annotated[str | None, _create_file_option("--delimiter", "The cell delimiter, or tab.", "CHARACTER")],
    "sheet": Annotated[str | None, _create_file_option("--sheet", "The sheet of a workbook.", "NAME")],
    "decimal": Annotated[str | None, _create_file_option("--decimal", "The decimal mark.", ".|,")],
    "date_order": Annotated[
        str | None, _create_file_option("--date-order", "The order of the fields in 01/02/03.", "dmy|mdy|ymd")
    ],
}


def expand_data_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the parameter `data_options` of `command` by an option for each key of its annotated type.

    The type is `DataOptions` or `InputOptions`. The command receives the options that the user passed.
    """
    signature = inspect.signature(command)
    options_type = signature.parameters["data_options"].annotation
    assert options_type in (DataOptions, InputOptions)
    parameters = [parameter for name, parameter in signature.parameters.items() if name != "data_options"]
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in _DATA_OPTIONS.items()
        if name in options_type.__annotations__
    ]

    @wraps(command)
    def run_command(**arguments: Any) -> None:
        values = {parameter.name: arguments.pop(parameter.name) for parameter in added}
        command(**arguments, data_options={name: value for name, value in values.items() if value is not None})

    run_command.__signature__ = signature.replace(parameters=parameters + added)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters + added}
    return run_command


def parse_settings(assignments: list[str] | None, flag: str = "--set") -> dict[str, Any]:
    """Parse the KEY=VALUE arguments of `flag`. The values stay strings, which the method converts."""
    from lifelong.learner import Learner

    learner_parameters = inspect.getfullargspec(Learner.__init__)
    settings = {}
    for assignment in assignments or []:
        key, separator, value = assignment.partition("=")
        key = key.strip().replace("-", "_")
        if not separator:
            raise ConfigError(f'{flag} must have the form KEY=VALUE, got "{assignment}".')
        if key in learner_parameters.args + learner_parameters.kwonlyargs:
            raise ConfigError(f'{flag} accepts only settings of the method, got "{key}". See --help for the options.')
        settings[key] = value.strip()
    return settings


def get_data_or_texts(path: Path | None, texts: list[str] | None) -> "Path | Source":
    """Return DATA, or a source of the `--text` arguments."""
    from lifelong.data.source import Source

    if (path is None) == (not texts):
        raise ConfigError("Pass exactly one of DATA and --text.")
    return path or Source.from_columns("--text", {"text": texts or []}, "text")


def load_learner(model_path: Path, settings: list[str] | None) -> "Learner":
    """Load MODEL, and apply the `--set` arguments to it in memory."""
    from lifelong.learner import Learner

    learner = Learner.load(model_path)
    learner.configure(**parse_settings(settings))
    return learner


def edit_learner(model_path: Path) -> "AbstractContextManager[Learner]":
    """Open MODEL with `Learner.editing`."""
    ModelDirectory(model_path).read_manifest()  # reports an invalid path before the slow import of PyTorch
    from lifelong.learner import Learner

    return Learner.editing(model_path)


@cache
def collect_options(app: Typer) -> dict[str | None, TyperOption]:
    """Return the options of all commands by parameter name, which is also the keyword in the Python API."""
    commands = cast(TyperGroup, get_command(app)).commands.values()
    return {option.name: option for command in commands for option in command.params if isinstance(option, TyperOption)}


def render_parameters(message: str, app: Typer, arguments: Sequence[str] = ()) -> str:
    """Replace each parameter reference in a library message by the option of `app`, or else by a `--set` argument.

    A name that the command line `arguments` assign as a setting is not an option: `keep` can be either.

    >>> from lifelong.cli import app
    >>> render_parameters('Pass `inputs`, `tune="lora"`, `again=True` or `rank=8`.', app)
    'Pass --input, --tune lora, --again or --set rank=8.'
    """
    assigned_names = re.findall(r"--(?:set|sweep)[ =]+(\w+)", " ".join(arguments))

    def render_reference(match: re.Match[str]) -> str:
        name, value = match["name"], match["value"]
        if name is None:
            return match[0]
        option = None if name in assigned_names else collect_options(app).get(name)
        if value is None:
            return option.opts[0] if option else f"--set {name}"
        if option and option.is_flag:
            return option.opts[0] if value == "True" else next(iter(option.secondary_opts), f"no {option.opts[0]}")
        argument = value.lower() if value in ("True", "False", "None") else shlex.quote(value.strip('"'))
        return f"{option.opts[0]} {argument}" if option else f"--set {name}={argument}"

    return PARAMETER_PATTERN.sub(render_reference, message)
