"""Replay of a training step from a CUDA graph, which removes the cost of launching each kernel from Python."""

from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

_WARMUP_STEP_COUNT = 2  # eager steps before a capture, in which libraries and methods initialize their lazy state


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return one stream for each device, because cuBLAS never frees the workspace that it allocates for a stream."""
    return torch.cuda.Stream(device)


class _Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    row_indices: Tensor
    loss: Tensor


class GraphedStep:
    """Calls `run_step(row_indices, rate)` through one CUDA graph per batch size.

    `run_step` must launch the same kernels in every call, and must not transfer data between the host and the device.
    The warm-up steps are real steps and a capture executes nothing, so the results equal those of eager execution.
    """

    def __init__(self, run_step: Callable[[Tensor, Tensor], Tensor], device: torch.device) -> None:
        self._run_step = run_step
        self._rate = torch.zeros((), device=device)
        self._stream, self._memory_pool = _get_capture_stream(device), torch.cuda.graph_pool_handle()
        self._warmup_counts: Counter[int] = Counter()
        self._captures: dict[int, _Capture] = {}

    def __call__(self, row_indices: Tensor, rate: float) -> Tensor:
        batch_size = len(row_indices)
        self._rate.fill_(rate)
        if self._warmup_counts[batch_size] < _WARMUP_STEP_COUNT:
            self._warmup_counts[batch_size] += 1
            return self._run_eagerly(row_indices)
        if batch_size not in self._captures:
            self._captures[batch_size] = self._capture(row_indices.clone())
        capture = self._captures[batch_size]
        capture.row_indices.copy_(row_indices)
        capture.graph.replay()
        return capture.loss.clone()  # the graphs share memory, so the next replay may overwrite it

    def _run_eagerly(self, row_indices: Tensor) -> Tensor:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            loss = self._run_step(row_indices, self._rate)
        torch.cuda.current_stream().wait_stream(self._stream)
        return loss

    def _capture(self, row_indices: Tensor) -> _Capture:
        graph = torch.cuda.CUDAGraph()
        # In thread-local mode, other threads such as a server's can continue to use the device during the capture.
        with torch.cuda.graph(graph, self._memory_pool, self._stream, capture_error_mode="thread_local"):
            loss = self._run_step(row_indices, self._rate)
        return _Capture(graph, row_indices, loss)
