"""Data-parallel training. Every process has the same model and rows, and computes a shard of each batch."""

import atexit
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor, distributed

from lifelong.errors import ConfigError


@dataclass(frozen=True)
class ProcessGroup:
    """The processes that train together. With one process, every collective operation is a no-op."""

    size: int = 1
    rank: int = 0

    def select_shard(self, batch_size: int) -> tuple[slice, float]:
        """Return this process's rows and the loss weight of each. A batch of under `2 * size` rows is replicated."""
        if batch_size >= 2 * self.size:
            return slice(self.rank, None, self.size), 1 / batch_size
        return slice(None), 1 / batch_size / self.size

    def all_reduce_sum(self, *tensors: Tensor) -> None:
        """Replace each tensor by its sum over the processes."""
        if self.size > 1:
            for tensor in tensors:
                distributed.all_reduce(tensor)

    def all_reduce_mean(self, tensors: list[Tensor]) -> None:
        """Replace each tensor by its mean over the processes, in one collective operation."""
        if self.size > 1 and tensors:
            self.all_reduce_sum(flat := torch.cat([tensor.flatten() for tensor in tensors]) / self.size)
            for tensor, mean in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(mean.view(tensor.shape))

    def broadcast[T](self, value: T) -> T:
        """Return the first process's `value`."""
        values = [value]
        if self.size > 1:
            distributed.broadcast_object_list(values)
        return values[0]

    def barrier(self) -> None:
        """Wait until every process has reached this call."""
        self.all_reduce_sum(torch.zeros(1))

    def validate_job(self, job_key: str, device: torch.device) -> None:
        """Raise `ConfigError` unless all processes have the same `job_key`, and no two use the same GPU."""
        if self.size == 1:
            return
        gathered: list[tuple[str, str, torch.device]] = [(job_key, "", device)] * self.size
        distributed.all_gather_object(gathered, (job_key, socket.gethostname(), device))
        if len({key for key, _, _ in gathered}) > 1:
            raise ConfigError("The processes received different models or rows. Give every process all of the data.")
        if device.type == "cuda" and len(set(gathered)) < self.size:
            raise ConfigError(
                f'{self.size} processes need one GPU each, but several use "{device}". '
                "Start one process per GPU, and do not select a device index."
            )


active_process_group: ContextVar[ProcessGroup] = ContextVar("process_group", default=ProcessGroup())  # noqa: B039
"""Set by `data_parallel`. Only the `Learner` reads it, and passes the group on explicitly."""


@contextmanager
def data_parallel() -> Iterator[bool]:
    """Make the processes started by `torchrun` or `accelerate launch` train together inside the block.

    It has no effect in a single process.

    Yields:
        Whether this is the first process, which saves the model.
    """
    group = ProcessGroup()
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        if not distributed.is_initialized():
            has_nccl = torch.cuda.is_available() and distributed.is_nccl_available()
            distributed.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo")  # selected per tensor
            atexit.register(distributed.destroy_process_group)
        group = ProcessGroup(distributed.get_world_size(), distributed.get_rank())
    token = active_process_group.set(group)
    try:
        yield group.rank == 0
    finally:
        active_process_group.reset(token)
