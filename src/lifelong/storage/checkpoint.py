"""Periodic checkpoints, from which an interrupted `learn` resumes."""

import os
import time
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError

from lifelong import progress
from lifelong.storage.archive import deserialize_tree, serialize_tree
from lifelong.storage.atomic import write_atomically
from lifelong.storage.state import Tree


class CheckpointFile:
    """The checkpoint of one job. A file with a different `job_key` is ignored; a `path` of None disables it."""

    def __init__(self, path: Path | None, job_key: str) -> None:
        self.path, self.job_key = path, job_key
        self.interval_seconds = float(os.environ.get("LIFELONG_CHECKPOINT_SECONDS", 60))
        self.last_save_time = time.monotonic()

    def load(self) -> Tree | None:
        """Return the state that this job last saved, if any."""
        if self.path:
            with suppress(FileNotFoundError, SafetensorError, ValueError):
                stored = deserialize_tree(self.path.read_bytes())
                if stored["key"] == self.job_key:
                    progress.logger.info("Resuming from the last checkpoint.")
                    return stored["state"]
                progress.logger.info("Ignoring a checkpoint of other data, settings, device or release.")
        return None

    def is_due(self) -> bool:
        """Return whether the interval has elapsed since the last save."""
        return self.path is not None and time.monotonic() - self.last_save_time >= self.interval_seconds

    def save(self, state: Tree) -> None:
        """Replace the checkpoint."""
        assert self.path
        write_atomically(self.path, serialize_tree({"key": self.job_key, "state": state}))
        self.last_save_time = time.monotonic()
