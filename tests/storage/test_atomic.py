"""Durable writes on other file systems and platforms, which are simulated."""

import errno
import fcntl
import os
import stat
from pathlib import Path
from types import SimpleNamespace

import pytest

from lifelong import ResourceError
from lifelong.storage import atomic


def fail_directory_sync(monkeypatch, error_number):
    def sync_files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(os, "fsync", sync_files_only)


@pytest.mark.parametrize("error_number", [errno.EINVAL, errno.ENOTSUP, errno.EBADF, errno.EACCES])
def test_write_atomically_without_directory_sync_succeeds(tmp_path, monkeypatch, error_number):
    fail_directory_sync(monkeypatch, error_number)
    atomic.write_atomically(tmp_path / "file", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"new"]


def test_write_atomically_with_failing_device_reports_that_file_was_written(tmp_path, monkeypatch):
    fail_directory_sync(monkeypatch, errno.EIO)
    with pytest.raises(ResourceError, match="file was written, but may not survive"):
        atomic.write_atomically(tmp_path / "file", b"new")


def test_write_atomically_on_macos_requests_full_sync(tmp_path, monkeypatch):
    commands = []
    monkeypatch.setattr(atomic, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, command: commands.append(command))
    atomic.write_atomically(tmp_path / "file", b"new")
    assert commands == [51, 51]  # the file and its directory


def test_write_atomically_on_windows_retries_while_reader_has_file_open(tmp_path, monkeypatch):
    errors, replace = [PermissionError()] * 2, Path.replace

    def replace_once_closed(path, target):
        if errors:
            raise errors.pop()
        replace(path, target)

    monkeypatch.setattr(atomic, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(Path, "replace", replace_once_closed)
    atomic.write_atomically(tmp_path / "file", b"new")
    assert (tmp_path / "file").read_bytes() == b"new"
