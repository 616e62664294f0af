"""The process of the `lifelong` command, which is also `python -m lifelong`."""

import atexit
import os
import sys


def run_command() -> None:
    """Run the CLI. After a success, skip the interpreter's teardown, which takes most of a second with PyTorch."""
    is_successful = False

    @atexit.register  # before any library does, so that it runs after their handlers
    def exit_without_teardown() -> None:
        if is_successful:
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()
            os._exit(0)

    from lifelong.cli import main

    try:
        main()
    except SystemExit as request:
        is_successful = not request.code
        raise


if __name__ == "__main__":
    run_command()
