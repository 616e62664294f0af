"""Atomic, durable file writes."""

import errno
import os
import sys
import time
from collections.abc import Buffer, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from lifelong.errors import ResourceError

TEMPORARY_SUFFIX = ".lifelong-partial"

# What network, FUSE and container file systems report for a sync that they do not implement.
_UNSUPPORTED_SYNC_ERRORS = {errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.ENOTTY, errno.EBADF}
_RETRY_DELAYS_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3)


def retry_while_open[T](operation: Callable[[], T]) -> T:
    """Call `operation`. Windows denies access to a file that is open or being replaced, so there it is retried."""
    for delay in _RETRY_DELAYS_SECONDS if sys.platform == "win32" else ():
        with suppress(PermissionError):
            return operation()
        time.sleep(delay)
    return operation()


def _sync_descriptor(descriptor: int) -> None:
    """Flush a file or directory to the storage device, as far as its file system can."""
    if sys.platform == "darwin":  # its fsync does not flush the drive's cache
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED_SYNC_ERRORS:
            raise


def _sync_directory(path: Path) -> None:
    with suppress(PermissionError):  # Windows cannot open a directory
        descriptor = os.open(path, os.O_RDONLY)
        try:
            _sync_descriptor(descriptor)
        finally:
            os.close(descriptor)


def write_atomically(path: Path, data: Buffer) -> None:
    """Write a file so that it has either its old content or all of `data`, even after a power failure."""
    temporary_path = path.with_name(path.name + TEMPORARY_SUFFIX)
    outcome = "Nothing was changed."
    try:
        temporary_path.unlink(missing_ok=True)  # it may be a link to another file
        with temporary_path.open("wb") as stream:
            stream.write(data)
            stream.flush()
            _sync_descriptor(stream.fileno())
        retry_while_open(lambda: temporary_path.replace(path))
        outcome = f"{path.name} was written, but may not survive a power failure."
        _sync_directory(path.parent)
    except OSError as error:
        raise ResourceError(f"Cannot write to {path.parent}: {error.strerror}. {outcome}") from None
    finally:
        with suppress(OSError):
            temporary_path.unlink()


@contextmanager
def create_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield an empty directory, and rename it to `path`, which must be absent or empty, if the block succeeds."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".", dir=path.parent) as temporary_directory:
            (staging_directory := Path(temporary_directory, "staging")).mkdir()  # with the default permissions
            yield staging_directory
            staging_directory.replace(path)
    except OSError as error:
        raise ResourceError(f"Cannot write to {path}: {error}. Nothing was changed.") from None
