"""The model directory: content-addressed state files, and a manifest that is replaced atomically.

A writer adds the new state files, replaces the manifest, and only then deletes the old files. The manifest therefore
references complete versions whenever a process dies, and readers need no lock.
"""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from lifelong import progress
from lifelong.errors import ConfigError, LifelongError, ModelFormatError, ResourceError, format_names
from lifelong.storage.atomic import TEMPORARY_SUFFIX, retry_while_open, write_atomically
from lifelong.storage.card import CARD_NAME, GENERATED_MARKER, render_card
from lifelong.storage.manifest import STATE_NAME_PATTERN, Manifest, ModelSummary, VersionInfo, compute_checksum
from lifelong.storage.migrations import FORMAT_VERSION, migrate_summary

if TYPE_CHECKING:
    from pydantic import TypeAdapter

MANIFEST_NAME = "lifelong.json"
CHECKPOINT_NAME = "checkpoint.safetensors"
BACKBONE_NAME_PATTERN = re.compile(r"backbone-[0-9a-f]{16}")  # the subdirectory of an export with its backbone
_LOCK_NAME = ".lock"
# Besides hidden files, operating systems and new repositories put these in a directory that is otherwise empty.
_IGNORED_NAMES = {CARD_NAME, "LICENSE", "Thumbs.db", "desktop.ini", "Icon\r", "lost+found", "@eaDir", "__MACOSX"}


def _is_collectable(name: str) -> bool:
    return name.endswith(TEMPORARY_SUFFIX) or bool(STATE_NAME_PATTERN.fullmatch(name))


def _is_foreign(name: str) -> bool:
    is_own = name == CHECKPOINT_NAME or _is_collectable(name) or BACKBONE_NAME_PATTERN.fullmatch(name)
    return not (is_own or name.startswith(".") or name in _IGNORED_NAMES)


@cache
def _build_validator(annotation: type) -> "TypeAdapter[Any]":
    from pydantic import TypeAdapter

    return TypeAdapter(annotation)


class ModelDirectory:
    """Reads and writes one model directory. Its files may be symbolic links, which a write replaces."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.checkpoint_path = self.path / CHECKPOINT_NAME

    def has_model(self) -> bool:
        """Return whether the path holds a model. Raise `ConfigError` if it holds anything else."""
        if not self.path.exists(follow_symlinks=False):
            return False
        cause = "is not a directory"
        if self.path.is_dir():
            foreign_names = sorted(entry.name for entry in self.path.iterdir() if _is_foreign(entry.name))
            if MANIFEST_NAME in foreign_names or not foreign_names:
                return bool(foreign_names)
            cause = f"contains {format_names(foreign_names, 3)}"
        raise ConfigError(f"{self.path} exists, but is not a lifelong model: it {cause}. Choose another path.")

    def read_manifest(self) -> Manifest:
        """Read and verify the manifest. Its summary is migrated to the current format."""
        if not self.has_model():
            raise ModelFormatError(f"There is no model at {self.path}. Create one with learn.")
        if not (self.path / MANIFEST_NAME).is_file():
            raise self.create_corruption_error(f"{MANIFEST_NAME} is neither a file nor a link to one")
        try:
            manifest: Manifest = json.loads(retry_while_open((self.path / MANIFEST_NAME).read_bytes))
            is_newer, checksum = manifest["format"] > FORMAT_VERSION, compute_checksum(manifest)
        except (ValueError, KeyError, TypeError, RecursionError):
            raise self.create_corruption_error(f"{MANIFEST_NAME} cannot be parsed") from None
        if is_newer:
            raise ModelFormatError(
                f"{self.path} has format {manifest['format']}, but this release reads up to format {FORMAT_VERSION}. "
                "Upgrade lifelong."
            )
        if manifest.get("checksum") != checksum:
            raise self.create_corruption_error(f"the checksum of {MANIFEST_NAME} does not match")
        self._validate_keys(manifest, Manifest)
        for name in manifest["files"].values():
            if not STATE_NAME_PATTERN.fullmatch(name):
                raise self.create_corruption_error(f'"{name}" is not a state file in this directory')
        summary = migrate_summary(manifest["summary"], manifest["format"])
        self._validate_keys(summary, ModelSummary)
        return manifest | {"summary": summary}

    def _validate_keys(self, node: object, annotation: type) -> None:
        try:
            _build_validator(annotation).validate_python(node, strict=True)
        except ValueError:
            raise self.create_corruption_error(f"{MANIFEST_NAME} has a missing or invalid key") from None

    def create_corruption_error(self, cause: str) -> ModelFormatError:
        return ModelFormatError(f"The model {self.path} is corrupt: {cause}. Restore it from a backup.")

    def read[T](self, open_file: Callable[[Path], T]) -> tuple[Manifest, dict[str, T]]:
        """Return the manifest, and the result of `open_file` for each of its files, which may be missing."""
        manifest = self.read_manifest()
        while True:
            files = {name: open_file(self.path / name) for name in set(manifest["files"].values())}
            previous, manifest = manifest, self.read_manifest()
            if manifest["checksum"] == previous["checksum"]:  # otherwise a writer may have deleted some of the files
                return manifest, {key: files[name] for key, name in manifest["files"].items()}

    def write_manifest(self, summary: Mapping[str, Any], versions: list[VersionInfo], files: dict[str, str]) -> str:
        """Commit state files that have been written, and return the new checksum. The caller must hold `lock`."""
        manifest = Manifest(format=FORMAT_VERSION, files=files, versions=versions, summary=dict(summary), checksum="")
        manifest["checksum"] = compute_checksum(manifest)
        write_atomically(self.path / MANIFEST_NAME, json.dumps(manifest, indent=1).encode())
        self.checkpoint_path.unlink(missing_ok=True)
        card_path = self.path / CARD_NAME
        with suppress(LifelongError, OSError):  # the model is already saved, so this must not report a failure
            card = render_card(summary).encode(errors="replace")
            previous_card = card_path.read_bytes() if card_path.exists() else GENERATED_MARKER.encode()
            if GENERATED_MARKER.encode() in previous_card and card != previous_card:
                write_atomically(card_path, card)
        return manifest["checksum"]

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Hold the write lock, waiting for any other writer. On exit, delete unreferenced state files."""
        self.has_model()
        is_new, lock_path = not self.path.exists(), self.path / _LOCK_NAME
        file_lock = FileLock(lock_path, is_singleton=True)
        try:
            if lock_path.is_symlink():  # in a copy made of links, it points to the lock of the original
                lock_path.unlink(missing_ok=True)
            file_lock.acquire(timeout=0)
        except Timeout:
            progress.logger.info(f"Waiting for another process that is writing {self.path}.")
            file_lock.acquire()
        except OSError as error:
            raise ResourceError(f"Cannot write to {self.path}: {error.strerror}. Nothing was changed.") from None
        try:
            yield
        finally:
            try:
                self._delete_unreferenced_files()
                if is_new and [entry.name for entry in self.path.iterdir()] == [_LOCK_NAME]:
                    with suppress(OSError):
                        lock_path.unlink()
                        self.path.rmdir()
            finally:
                file_lock.release()

    def _delete_unreferenced_files(self) -> None:
        with suppress(LifelongError):  # a corrupt model is left untouched
            referenced_names = set(self.read_manifest()["files"].values()) if self.has_model() else set()
            for entry in self.path.iterdir():
                if _is_collectable(entry.name) and entry.name not in referenced_names:
                    try:
                        retry_while_open(entry.unlink)
                    except OSError as error:
                        progress.logger.warning(
                            f"Cannot delete {entry}, which may hold erased data: {error.strerror}. Delete it manually."
                        )
