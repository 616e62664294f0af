"""The `learn` command."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from lifelong.cli import options
from lifelong.cli.console import print_message
from lifelong.cli.diff import describe_scores
from lifelong.cli.history import KeepVersions
from lifelong.data.options import DataOptions
from lifelong.defaults import DEFAULT_METHOD
from lifelong.errors import ConfigError, format_count, format_names
from lifelong.storage.directory import ModelDirectory
from lifelong.storage.manifest import DEFAULT_MAX_DROP

if TYPE_CHECKING:
    from lifelong.core.results import LearnResult
    from lifelong.learner import Learner


@options.expand_data_options
def learn_dataset(
    model_path: options.ModelPath,
    data: options.DataPath,
    method: Annotated[
        str | None,
        Option(metavar="NAME", help=f"The learning method. Default: {DEFAULT_METHOD}. See `lifelong methods`."),
    ] = None,
    backbone: options.Backbone = None,
    tune: options.Tune = None,
    fast: Annotated[
        bool, Option("--fast", help="Create a text model on static embeddings: far faster, and less accurate.")
    ] = False,
    settings: options.Settings = None,
    seed: Annotated[int | None, Option(help="The random seed of a new model.")] = None,
    features_from: Annotated[
        Path | None, Option(metavar="MODEL", help="Copy another model's encoder, so that the two can be merged.")
    ] = None,
    stream: Annotated[bool, Option("--stream", help="The rows are ordered, and may span several tasks.")] = False,
    again: Annotated[bool, Option("--again", help="Learn the rows even if the model already has them.")] = False,
    trust_labels: Annotated[bool, Option("--trust-labels", help="Accept labels that look like a mistake.")] = False,
    add_inputs: Annotated[
        list[str] | None,
        Option("--add-input", metavar="COLUMN", help="Add a table column to an existing model; repeatable."),
    ] = None,
    check: Annotated[
        Path | None,
        Option(metavar="FILE", help="Save only if the accuracy on these labeled rows holds; otherwise exit with 3."),
    ] = None,
    max_drop: Annotated[
        float | None,
        Option(
            min=0, max=1, help=f"The largest decrease in accuracy that --check accepts. Default: {DEFAULT_MAX_DROP}."
        ),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Report what would change, and save nothing.")] = False,
    keep_versions: KeepVersions = None,
    ray: options.Ray = False,
    *,
    data_options: DataOptions,
) -> None:
    """Train MODEL on DATA with new labels, known labels, or both. Creates MODEL if it does not exist."""
    if max_drop is not None and check is None:
        raise ConfigError("--max-drop applies only with --check.")
    from lifelong import Learner, data_parallel, on_ray

    method_settings: dict[str, Any] = options.parse_settings(settings) | (
        {"keep_versions": keep_versions} if keep_versions else {}
    )

    if fast:
        method_settings["fast"] = True

    def create_learner() -> Learner:
        tune_mode = tune or ("lora" if "answer" in data_options else None)
        return Learner(
            method, backbone=backbone, tune=tune_mode, seed=seed or 0, features_from=features_from, **method_settings
        )

    def open_learner() -> AbstractContextManager[Learner]:
        if not dry_run:
            return Learner.editing(model_path, new=create_learner)
        directory = ModelDirectory(model_path)
        is_trained = directory.has_model() and directory.read_manifest()["summary"]["inputs"]
        return nullcontext(Learner.load(model_path) if is_trained else create_learner())

    with (
        on_ray() if ray else nullcontext(),
        data_parallel() as is_main_process,
        open_learner() as learner,
    ):
        _validate_fixed_options(learner, method=method, backbone=backbone, tune=tune, seed=seed)
        if features_from and learner.classes_:
            raise ConfigError(f"--features-from applies only to a new model, but {model_path} is already trained.")
        learner.configure(**method_settings)
        result = learner.learn(
            data,
            stream=stream,
            again=again,
            trust_labels=trust_labels,
            add_inputs=add_inputs or (),
            check=check,
            max_drop=DEFAULT_MAX_DROP if max_drop is None else max_drop,
            dry_run=dry_run,
            **data_options,
        )
    if not is_main_process:
        return
    info, is_changed = learner.info(), result.is_changed
    label_term = "skill" if info["generation"] or "answer" in data_options else "label"
    if is_changed:
        _print_changes(result, data, label_term, dry_run)
    if result.check:
        print_message(f"{check} passed the check. {describe_scores(result.check)}")
    if not is_changed:
        print_message(f"Nothing to learn; {model_path} is unchanged.")
    elif dry_run:
        print_message(f"This was a dry run; {model_path} is unchanged.")
    elif info["labels"]:
        print_message(f"{model_path} now has {format_count(len(info['labels']), label_term)}.")


def _print_changes(result: "LearnResult", data: Path, label_term: str, is_dry_run: bool) -> None:
    counts = {
        "already known": result.skipped,
        "corrected": result.corrected,
        "updated": result.updated,
        "in conflict": result.conflicts,
    }
    details = "".join(f"; {count:,} {description}" for description, count in counts.items() if count)
    verbs = ("Would learn", "Would add") if is_dry_run else ("Learned", "Added")
    print_message(f"{verbs[0]} {format_count(result.rows, 'row')} from {data}{details}.")
    if result.new_inputs:
        print_message(f"{verbs[1]} {format_count(len(result.new_inputs), 'input')}: {format_names(result.new_inputs)}.")
    for prefix, labels in ((verbs[1], result.new_labels), ("More rows for", result.extended_labels)):
        if labels:
            print_message(f"{prefix} {format_count(len(labels), label_term)}: {format_names(labels)}.")


def _validate_fixed_options(learner: "Learner", **requested: str | int | None) -> None:
    """Raise `ConfigError` if an option differs from the value that a trained model was created with."""
    info = dict(learner.info())
    if not info["inputs"]:
        return
    for name, value in requested.items():
        # `info` has the resolved path of a local backbone, and the model has the name as it was first given.
        is_same_backbone = name == "backbone" and (
            value == learner.get_model().backbone or str(Path(str(value)).resolve()) == info[name]
        )
        if value is not None and value != info[name] and not is_same_backbone:
            current = "none" if info[name] is None else info[name]
            raise ConfigError(f'This model\'s {name} is {current}, but --{name} is "{value}". Create a new model.')
