"""The `bench` command."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lifelong.cli import options
from lifelong.cli.console import print_json, print_message, print_table
from lifelong.defaults import DEFAULT_METHOD, DEFAULT_TRAINED_METHOD
from lifelong.errors import ConfigError

_NAME_HELP = (
    "digits, regression, banking77, clinc150, text4, skills, cifar10, cifar100, tinyimagenet, "
    "or a directory with train and test files."
)


def run_benchmark(
    name: Annotated[str, Argument(metavar="NAME", help=_NAME_HELP, show_default=False)],
    method: Annotated[list[str] | None, Option(metavar="NAME", help="A method to run; repeatable.")] = None,
    tasks: Annotated[
        str | None, Option(metavar="N", help="The number of tasks, or the label count of each task, as in 50,10,10.")
    ] = None,
    scenario: Annotated[
        str,
        Option(metavar="class|task", help="Class-incremental, or task-incremental: each test row's task is given."),
    ] = "class",
    budget: Annotated[
        str,
        Option(
            metavar="smoke|cpu|gpu|paper|released",
            help="The training budget. smoke: seconds. cpu: at most two hours on two cores. gpu: minutes on a GPU. "
            "paper: as published. released: as in LRFR's released code.",
        ),
    ] = "cpu",
    seeds: Annotated[int, Option(min=1, metavar="N", help="Repeat with seeds 0 to N - 1.")] = 1,
    rows: Annotated[
        str | None, Option(metavar="TRAIN,TEST", help="Subsample to about this many training and test rows.")
    ] = None,
    sweep: Annotated[
        list[str] | None,
        Option(metavar="KEY=A,B,C", help="Repeat for each value of a setting, of pool, or of noise; repeatable."),
    ] = None,
    ray: options.Ray = False,
    pool: options.Pool = 1,
    routers: Annotated[
        bool, Option("--routers", help="Also evaluate DriftNet with each of the paper's routing rules.")
    ] = False,
    backbone: options.Backbone = None,
    tune: options.Tune = None,
    settings: options.Settings = None,
    data_dir: Annotated[
        Path | None, Option(metavar="DIR", help="A directory with local copies of the datasets.")
    ] = None,
    output: Annotated[
        Path | None, Option(metavar="DIR", help="Save models and results here. An interrupted run resumes from them.")
    ] = None,
    as_json: options.Json = False,
    label: options.LabelColumn = None,
    target: options.TargetColumn = None,
    answer: options.AnswerColumn = None,
) -> None:
    """Compare methods on a benchmark whose tasks are learned sequentially."""
    task_sizes, row_counts = _parse_integers(tasks, "--tasks"), _parse_integers(rows, "--rows")
    from lifelong import on_ray
    from lifelong.bench.compare import compare_methods
    from lifelong.bench.tables import build_tables, describe_conditions

    method_settings = options.parse_settings(settings)
    sweep_values = {key: values.split(",") for key, values in options.parse_settings(sweep, "--sweep").items()}
    is_from_scratch = name in ("regression", "cifar10", "cifar100", "tinyimagenet") and not backbone
    is_generation = name == "skills" or bool(answer)
    is_fine_tuning = tune in ("lora", "all") or (name, budget) == ("text4", "paper")
    default_method = DEFAULT_TRAINED_METHOD if is_from_scratch or is_generation or is_fine_tuning else DEFAULT_METHOD
    with on_ray() if ray else nullcontext():
        results = compare_methods(
            name,
            method or [default_method],
            tasks=task_sizes,
            scenario=scenario,
            budget=budget,
            seeds=seeds,
            pool=pool,
            routers=routers,
            backbone=backbone,
            tune=tune,
            settings=method_settings,
            data_dir=data_dir,
            output=output,
            label=label,
            target=target,
            answer=answer,
            rows=row_counts,
            sweep=sweep_values,
        )
    if as_json:
        print_json(results)
        return
    print_message(describe_conditions(results))
    for header, *table_rows in build_tables(results):
        print_message()
        print_table(header, table_rows)


def _parse_integers(text: str | None, flag: str) -> list[int]:
    parts = text.split(",") if text else []
    if not all(part.strip().isdecimal() for part in parts):
        raise ConfigError(f'{flag} must be an integer or comma-separated integers, got "{text}".')
    return list(map(int, parts))
