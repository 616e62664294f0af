import logging

from lifelong import progress
from lifelong.cli.console import display_progress, escape_text
from tests.cli.conftest import SMALL_OPTIONS
from tests.support import make_blobs, write_csv


def test_print_table_markup_and_escape_codes_are_printed_literally(cli, tmp_path):
    cli("learn", "model", write_csv(tmp_path / "a.csv", make_blobs("[bold]x[/red]", "\x1b[2Jy")), *SMALL_OPTIONS)
    stdout = cli("info", "model").stdout
    assert "[bold]x[/red]" in stdout
    assert escape_text("\x1b[2Jy").plain == "\\x1b[2Jy"
    assert "\\x1b[2Jy" in stdout


def test_print_error_output_ends_with_one_newline(cli):
    stderr = cli("info", "missing-model", exit_code=2).stderr
    assert stderr.startswith("Error: ") and stderr.endswith("\n") and stderr.count("\n") == 1


def test_display_progress_prints_info_and_restores_logger(capsys):
    initial_state = progress.logger.level, list(progress.logger.handlers)
    with display_progress(str.upper):
        for level in (logging.DEBUG, logging.INFO, logging.WARNING):
            progress.logger.log(level, logging.getLevelName(level).lower())
    assert capsys.readouterr() == ("", "INFO\nWARNING\n")
    assert (progress.logger.level, progress.logger.handlers) == initial_state
