"""Updates of the served model. Those that arrive together are saved together, and a burst makes one version."""

import asyncio
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

from lifelong.learner import Learner
from lifelong.serve.served_model import ServedModel

_MAX_BURST_GAP_SECONDS = 30
_MAX_BURST_SECONDS = 600  # steady traffic must still leave versions to roll back to
_MAX_UPDATES_PER_SAVE = 256

type Operation = Callable[[Learner, bool], Any]
"""Changes the learner. Its second argument says whether a `learn` call should amend the current version."""


@dataclass
class _Update:
    operation: Operation
    future: Future[Any] = field(default_factory=Future)


@dataclass(frozen=True)
class _Burst:
    """The version that this server's latest requests created."""

    version: int = -1
    start_time: float = 0
    end_time: float = 0

    def is_open(self, version: int) -> bool:
        now = time.monotonic()
        is_recent = now - self.end_time < _MAX_BURST_GAP_SECONDS and now - self.start_time < _MAX_BURST_SECONDS
        return version == self.version and is_recent


class ModelWriter:
    """Applies updates in order on one thread. A response means that its update is saved, and is being served."""

    def __init__(self, served: ServedModel) -> None:
        self._served, self._burst = served, _Burst()
        self._updates: queue.SimpleQueue[_Update] = queue.SimpleQueue()
        threading.Thread(target=self._process_updates, daemon=True).start()

    async def apply_update(self, operation: Operation) -> Any:
        """Return the result of `operation` once it is saved."""
        self._updates.put(update := _Update(operation))
        return await asyncio.wrap_future(update.future)

    def _process_updates(self) -> None:
        while True:
            updates = [self._updates.get()]
            while len(updates) < _MAX_UPDATES_PER_SAVE and not self._updates.empty():
                updates.append(self._updates.get())
            updates = [update for update in updates if update.future.set_running_or_notify_cancel()]
            try:
                for update, result in self._save_updates(updates):
                    update.future.set_result(result)
            except Exception as error:
                for update in updates:
                    if not update.future.done():
                        update.future.set_exception(error)

    def _save_updates(self, updates: list[_Update]) -> list[tuple[_Update, Any]]:
        """Return the updates that succeeded, with their results. Each of the others gets its own error."""
        burst, results = self._burst, []
        with self._served.edit_model() as learner:
            for update in updates:
                previous_version = learner.get_history()[-1]["version"]
                try:
                    results.append((update, update.operation(learner, burst.is_open(previous_version))))
                except Exception as error:
                    if not results and update is updates[-1]:  # there is nothing to save
                        raise
                    update.future.set_exception(error)
                if (version := learner.get_history()[-1]["version"]) != previous_version:
                    burst = _Burst(version, time.monotonic(), time.monotonic())
        self._burst = replace(burst, end_time=time.monotonic())
        return results
