"""The served model, which is reloaded when a new version is saved."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

from lifelong import progress
from lifelong.core.model import Model
from lifelong.core.results import ModelInfo
from lifelong.learner import Learner
from lifelong.storage.directory import ModelDirectory
from lifelong.storage.manifest import VersionInfo

_POLL_INTERVAL_SECONDS = 0.25


class LoadedVersion(NamedTuple):
    model: Model  # it has no labels if all of its rows have been undone or erased
    info: ModelInfo
    history: list[VersionInfo]
    checksum: str


def _prepare_version(learner: Learner, checksum: str) -> LoadedVersion:
    model = learner.get_model()
    if (encoder := model.encoder) and encoder.pretrained and not encoder.network:
        with model.runtime.activate():
            _ = encoder.embedder.approximate.model  # loads the backbone now, instead of during the first request
    return LoadedVersion(model, learner.info(), learner.get_history(), checksum)


class ServedModel:
    """The latest version of a model directory. A thread polls for new ones."""

    def __init__(self, path: Path) -> None:
        self.directory = ModelDirectory(path)
        self._reload_lock, self._stop_event = threading.Lock(), threading.Event()
        self._saved_learner: Learner | None = None  # the one that saved `current`; it still has its factorization
        checksum = self.directory.read_manifest()["checksum"]
        self.current = _prepare_version(Learner.load(path), checksum)
        self.current.model.require_encoder()
        self._polling_thread = threading.Thread(target=self._poll_directory, daemon=True)
        self._polling_thread.start()

    @contextmanager
    def edit_model(self) -> Iterator[Learner]:
        """Yield the latest version under the write lock. Unless the block raises, save it and serve it."""
        with self.directory.lock():
            with self._reload_lock:
                is_current = self.directory.read_manifest()["checksum"] == self.current.checksum
                learner, self._saved_learner = self._saved_learner if is_current else None, None
            learner = learner or Learner.load(self.directory.path)
            yield learner
            with self._reload_lock:  # polling would otherwise load what is already in memory
                learner.save(self.directory.path, overwrite=True)
                self.current = _prepare_version(deepcopy(learner), self.directory.read_manifest()["checksum"])
                self._saved_learner = learner

    def reload(self) -> None:
        """Load the saved version if it has changed. The previous version serves requests until the new one is ready."""
        with self._reload_lock:
            if (checksum := self.directory.read_manifest()["checksum"]) != self.current.checksum:
                self._saved_learner = None  # it may hold rows that have been erased
                self.current = _prepare_version(Learner.load(self.directory.path), checksum)

    def _poll_directory(self) -> None:
        last_error_message = ""
        while not self._stop_event.wait(_POLL_INTERVAL_SECONDS):
            try:
                self.reload()
                last_error_message = ""
            except Exception as error:  # polling must continue, or a later erasure would never take effect
                if str(error) != last_error_message:
                    progress.logger.warning(f"Reloading failed, so the previous version is still served. {error}")
                last_error_message = str(error)

    def stop_polling(self) -> None:
        """Stop checking for new versions, and wait for any reload in progress."""
        self._stop_event.set()
        self._polling_thread.join()
