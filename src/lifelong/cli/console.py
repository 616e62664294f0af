"""Terminal output. Text from users is printed literally, and never interpreted as markup or escape sequences."""

import json
import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from lifelong import progress
from lifelong.errors import format_count

if TYPE_CHECKING:
    from lifelong.core.results import ModelInfo
    from lifelong.data.source import Chunk

# Control characters, bidirectional overrides, and the surrogates that stand for undecodable bytes.
_CONTROL_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_NUMERIC_PATTERN = re.compile(r"[-+\d.,%±e s]*")

stdout_console, stderr_console = Console(highlight=False), Console(stderr=True, highlight=False)


def escape_text(value: object, style: str = "") -> Text:
    """Convert `value` to literal text, with control characters written as escapes."""
    return Text(_CONTROL_PATTERN.sub(lambda match: ascii(match[0])[1:-1], str(value)), style=style)


def print_fragment(text: str) -> None:
    """Print and flush part of a generated answer, preserving its newlines and tabs."""
    parts = re.split(r"([\n\t])", text)
    sys.stdout.write("".join(part if part in ("\n", "\t") else escape_text(part).plain for part in parts))
    sys.stdout.flush()


def print_message(message: str = "") -> None:
    """Print one line to standard output."""
    stdout_console.print(escape_text(message), soft_wrap=True)


def print_note(message: str) -> None:
    """Print one line to standard error, so that it stays out of piped rows."""
    stderr_console.print(escape_text(message), soft_wrap=True)


def print_error(message: str) -> None:
    """Print an error as one line to standard error."""
    stderr_console.print(Text("Error: ", "bold red") + escape_text(" ".join(message.splitlines())), soft_wrap=True)


def print_edit_summary(summary: str, model_path: Path, info: "ModelInfo") -> None:
    """Print what an editing command did and, except for a regression, the number of labels that remain."""
    if not info["regression"]:
        summary += f" {model_path} now has {format_count(len(info['labels']), 'label')}."
    print_message(summary)


def print_json(value: object) -> None:
    """Print indented JSON to standard output."""
    print(json.dumps(value, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table with right-aligned numeric columns. A header of empty strings is hidden."""
    body = [[escape_text(cell) for cell in row] for row in rows]
    table = Table(box=box.SIMPLE_HEAD, show_header=any(header), show_edge=False, pad_edge=False)
    for index, name in enumerate(header):
        is_numeric = index > 0 and all(_NUMERIC_PATTERN.fullmatch(row[index].plain) for row in body)
        table.add_column(escape_text(name), justify="right" if is_numeric else "left", overflow="fold")
    for row in body:
        table.add_row(*row)
    stdout_console.print(table)


def print_chunks(chunks: Iterable["Chunk"]) -> None:
    """Print rows as tables on a terminal, and as CSV otherwise."""
    from lifelong.data.output import format_cell, iter_records, write_csv

    if not sys.stdout.isatty():
        write_csv(chunks, sys.stdout)
        return
    for chunk in chunks:
        header, *rows = iter_records([chunk])
        print_table(header, ([format_cell(cell) for cell in row] for row in rows))


class _ConsoleLogHandler(logging.Handler):
    def __init__(self, render_message: Callable[[str], str]) -> None:
        super().__init__()
        self.render_message = render_message

    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno >= logging.WARNING else ""
        stderr_console.print(escape_text(self.render_message(record.getMessage()), style), soft_wrap=True)


@contextmanager
def display_progress(render_message: Callable[[str], str]) -> Iterator[None]:
    """Print the library's log messages from INFO up to standard error, and its progress bars if that is a terminal."""
    bars = Progress(console=stderr_console, transient=True, redirect_stdout=False, refresh_per_second=4)

    @contextmanager
    def open_bar(description: str, total: int | None) -> Iterator[progress.Advance]:
        bars.start()
        bar_id = bars.add_task(description, total=total)
        try:
            yield lambda amount: bars.advance(bar_id, amount)
        finally:
            bars.remove_task(bar_id)
            if not bars.tasks:
                bars.stop()

    logger, handler = progress.logger, _ConsoleLogHandler(render_message)
    with ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        stack.callback(logger.removeHandler, handler)
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        if sys.stderr.isatty():
            stack.callback(progress.bar_factory.reset, progress.bar_factory.set(open_bar))
        yield
