"""The command-line interface. Commands import PyTorch lazily, so that `--help` and `info` start quickly."""

import gc
import io
import os
import sys
from functools import partial
from typing import Any

import typer

from lifelong.cli import (
    bench,
    chat,
    curation,
    diff,
    evaluate,
    export,
    forget,
    history,
    info,
    learn,
    merge,
    methods,
    predict,
    rename,
    report,
    rollback,
    serve,
    split,
    undo,
)
from lifelong.cli.console import display_progress, print_error
from lifelong.cli.options import render_parameters
from lifelong.errors import CheckFailedError, LifelongError

_COMMANDS_BY_PANEL: dict[str, dict[str, Any]] = {
    "Training and inference": {
        "learn": learn.learn_dataset,
        "predict": predict.predict_rows,
        "evaluate": evaluate.evaluate_model,
        "chat": chat.run_chat,
        "info": info.print_info,
    },
    "Data curation": {
        "discover": curation.discover_labels,
        "select": curation.select_rows,
        "audit": curation.audit_labels,
        "explain": curation.explain_rows,
        "embed": curation.embed_rows,
    },
    "Versions": {
        "history": history.print_history,
        "diff": diff.compare_versions,
        "undo": undo.undo_update,
        "rollback": rollback.restore_version,
    },
    "Model editing": {"rename": rename.rename_label, "split": split.split_label, "forget": forget.forget_labels},
    "Deployment": {"serve": serve.run_server, "export": export.write_export, "merge": merge.merge_models},
    "Benchmarks and reports": {
        "methods": methods.print_methods,
        "bench": bench.run_benchmark,
        "report": report.write_report,
    },
}

app = typer.Typer(
    help="Train a model on new labels without forgetting the old ones, and without storing the old data.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for panel, commands in _COMMANDS_BY_PANEL.items():
    for name, command in commands.items():
        app.command(name, rich_help_panel=panel)(command)


def main() -> None:
    """Run the command in `sys.argv`. An error prints one line, and exits with status 2, or 3 for a failed check."""
    gc.set_threshold(100_000)  # at the default, collections take a tenth of the time of the imports
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # output must not depend on the locale, which cron does not set
    render_message = partial(render_parameters, app=app, arguments=sys.argv[1:])
    try:
        with display_progress(render_message):
            app(prog_name="lifelong")
    except LifelongError as error:
        print_error(render_message(str(error)))
        sys.exit(3 if isinstance(error, CheckFailedError) else 2)
    except OSError as error:
        print_error(f"{error.filename}: {error.strerror}." if error.filename else str(error))
        sys.exit(2)
