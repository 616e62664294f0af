"""Dynamic batching of predictions. A request is predicted in slices, so that a large one cannot delay the others."""

import asyncio
import io
import math
import queue
import threading
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import accumulate, groupby, pairwise

import numpy as np
import torch
from PIL import Image

from lifelong.core import generation, inference
from lifelong.core.datasets import open_dataset
from lifelong.core.model import Model
from lifelong.core.results import Predictions
from lifelong.data.images import ImageInput
from lifelong.data.rows import Rows, concatenate_rows
from lifelong.data.schema import ColumnSelection
from lifelong.data.source import Source
from lifelong.runtime.threads import get_thread_count

# The unit of cost is roughly the time to encode one short text.
_MAX_TINY_COST = 4
_MAX_SLICE_COST = 64
_MAX_BATCH_COST = 256
_MAX_LARGE_SLICE_COST = 512  # of a large request, which delays no smaller one
_TABLE_ROW_COST = 1 / 16
_IMAGE_COST = 16
_CHARACTERS_PER_COST = 100
_PIXELS_PER_COST = 1_000_000


class _WorkerPool(Enum):
    """Each pool has its own queue."""

    TINY = auto()  # several single-threaded workers, because such batches are too short to divide among threads
    DEFAULT = auto()
    LARGE = auto()


@dataclass
class PredictionJob:
    """Consecutive rows of one request."""

    model: Model
    rows: Rows
    unknown_rate: float
    cost: float
    pool: _WorkerPool  # chosen by the cost of the whole request
    future: Future[Predictions] = field(default_factory=Future)


def _count_pixels(image: ImageInput) -> int:
    """Read the size from the image's header. Return 0 for an invalid image, which its job then reports."""
    try:
        return math.prod(Image.open(io.BytesIO(image)).size) if isinstance(image, bytes) else 0
    except (OSError, ValueError, Image.DecompressionBombError):
        return 0


def _estimate_costs(model: Model, rows: Rows) -> np.ndarray:
    if model.require_encoder().schema.is_generation:
        return np.full(len(rows), _MAX_BATCH_COST)
    if rows.texts:
        return np.array([1 + len(text) / _CHARACTERS_PER_COST for text in rows.texts])
    if rows.images:
        return np.array([_IMAGE_COST + _count_pixels(image) / _PIXELS_PER_COST for image in rows.images])
    return np.full(len(rows), _TABLE_ROW_COST)


def _select_pool(model: Model, request_cost: float) -> _WorkerPool:
    is_thread_safe = not model.method.tags.is_trainable  # other methods swap weights while they predict
    if not is_thread_safe or _MAX_TINY_COST < request_cost <= _MAX_BATCH_COST:
        return _WorkerPool.DEFAULT
    return _WorkerPool.TINY if request_cost <= _MAX_TINY_COST else _WorkerPool.LARGE


def create_jobs(model: Model, source: Source, selection: ColumnSelection, unknown_rate: float) -> list[PredictionJob]:
    """Parse one request by itself, so that others cannot affect its inferred cell formats, and slice its rows."""
    schema = model.require_encoder().schema
    rows = concatenate_rows(list(open_dataset(model, source, schema, selection, is_labeled=False)))
    costs = _estimate_costs(model, rows)
    pool = _select_pool(model, costs.sum())
    slice_cost = _MAX_LARGE_SLICE_COST if pool is _WorkerPool.LARGE else _MAX_SLICE_COST
    starts = np.unique((costs.cumsum() - costs) // slice_cost, return_index=True)[1]
    return [
        PredictionJob(model, rows.select(range(start, end)), unknown_rate, costs[start:end].sum(), pool)
        for start, end in pairwise([*starts, len(rows)])
    ]


def run_batch(jobs: list[PredictionJob]) -> None:
    """Resolve `jobs`, which have one model. A failing batch is bisected, so that only the faulty jobs get an error."""
    model, row_counts = jobs[0].model, [len(job.rows) for job in jobs]
    try:
        with model.runtime.activate():
            unknown_rates = np.repeat([job.unknown_rate for job in jobs], row_counts)
            chunk = inference.score_rows(model, concatenate_rows([job.rows for job in jobs]), unknown_rates)
            predictions = generation.add_answers(model, chunk)
    except Exception as error:
        if len(jobs) == 1:
            jobs[0].future.set_exception(error)
        else:
            run_batch(jobs[: len(jobs) // 2])
            run_batch(jobs[len(jobs) // 2 :])
        return
    for job, (start, end) in zip(jobs, pairwise([0, *accumulate(row_counts)]), strict=True):
        job.future.set_result(predictions.select(list(range(start, end))))


def _process_jobs(job_queue: queue.SimpleQueue[PredictionJob]) -> None:
    """Run batches of the jobs that were queued during the previous batch. No job waits for a batch to fill."""
    while True:
        jobs = [job_queue.get()]
        cost = jobs[0].cost
        with suppress(queue.Empty):
            while cost < _MAX_BATCH_COST:
                jobs.append(job_queue.get_nowait())
                cost += jobs[-1].cost
        active_jobs = [job for job in jobs if job.future.set_running_or_notify_cancel()]
        for _, model_jobs in groupby(active_jobs, lambda job: job.model):
            run_batch(list(model_jobs))


def _start_worker(job_queue: queue.SimpleQueue[PredictionJob], thread_count: int) -> None:
    """Start a thread that processes `job_queue` with `thread_count` PyTorch threads. Other threads keep their count."""
    default_count, is_configured = torch.get_num_threads(), threading.Event()

    def run_worker() -> None:
        torch.get_num_threads()  # a thread's first call applies the default count, so it must come first
        torch.set_num_threads(thread_count)  # sets this thread's count, and the default of later threads
        is_configured.set()
        _process_jobs(job_queue)

    threading.Thread(target=run_worker, daemon=True).start()
    is_configured.wait()
    torch.set_num_threads(default_count)


class Predictor:
    """Predicts each request on a worker pool that suits its cost. Requests in one pool take turns, slice by slice."""

    def __init__(self) -> None:
        self._pending_request_count = 0
        self._queues = {pool: queue.SimpleQueue[PredictionJob]() for pool in _WorkerPool}
        for pool in (_WorkerPool.DEFAULT, _WorkerPool.LARGE):
            _start_worker(self._queues[pool], torch.get_num_threads())
        for _ in range(min(torch.get_num_threads(), get_thread_count())):
            _start_worker(self._queues[_WorkerPool.TINY], 1)

    async def run_jobs(self, jobs: list[PredictionJob]) -> list[Predictions]:
        """Return the predictions for the slices of one request."""
        pool, results = jobs[0].pool, []
        if pool is _WorkerPool.TINY and not self._pending_request_count:  # it can have all cores
            pool = _WorkerPool.DEFAULT
        self._pending_request_count += 1
        try:
            for job in jobs:
                self._queues[pool].put(job)
                results.append(await asyncio.wrap_future(job.future))
        finally:
            self._pending_request_count -= 1
        return results
