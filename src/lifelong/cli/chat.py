"""The `chat` command."""

import sys
from collections.abc import Iterator
from contextlib import suppress

from lifelong.cli import options
from lifelong.cli.console import escape_text, print_fragment, stderr_console
from lifelong.defaults import DEFAULT_UNKNOWN_RATE


def run_chat(
    model_path: options.ModelPath,
    unknown_rate: options.UnknownRate = DEFAULT_UNKNOWN_RATE,
    settings: options.Settings = None,
    task: options.TaskName = None,
) -> None:
    """Prompt a model that was trained with --answer. Each line is an independent prompt; Ctrl-D exits."""
    learner = options.load_learner(model_path, settings)
    learner.get_model().require_generation()
    for prompt in filter(str.strip, _read_prompts()):
        knowledge = learner.reply(prompt, print_fragment, unknown_rate=unknown_rate, task=task)
        print_fragment("\n")
        stderr_console.print(escape_text(f"knowledge: {knowledge}", "dim"))


def _read_prompts() -> Iterator[str]:
    with suppress(EOFError):
        while True:
            yield stderr_console.input("[bold]> [/]" if sys.stdin.isatty() else "")
