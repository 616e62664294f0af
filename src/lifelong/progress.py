"""The package logger and progress reporting. Progress bars are disabled unless a front end installs a factory."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

type Advance = Callable[[int], None]
type BarFactory = Callable[[str, int | None], AbstractContextManager[Advance]]

logger = logging.getLogger("lifelong")


@contextmanager
def open_null_bar(description: str, total: int | None) -> Iterator[Advance]:
    """Open a progress bar that displays nothing."""
    yield lambda amount: None


bar_factory: ContextVar[BarFactory] = ContextVar("bar_factory", default=open_null_bar)


def open_bar(description: str, total: int | None = None) -> AbstractContextManager[Advance]:
    """Open a progress bar. The context manager yields the function that advances it."""
    return bar_factory.get()(description, total)
