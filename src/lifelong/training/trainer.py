"""The training loop, which every trained method shares."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Protocol

import torch
from torch import Tensor, nn

from lifelong import progress
from lifelong.errors import TrainingDivergedError
from lifelong.runtime.device import fits_on_device, get_generators, seed_generators
from lifelong.storage.state import frozen
from lifelong.training.batch import Batch
from lifelong.training.context import TrainingContext
from lifelong.training.cuda_graph import GraphedStep
from lifelong.training.increment import Increment
from lifelong.training.optimizer import FlatOptimizer, LearningRate
from lifelong.training.parameters import FlatParameters
from lifelong.training.sampling import BatchSchedule
from lifelong.training.schedules import SCHEDULES

_SYNC_INTERVAL = 20  # steps between reads of the loss, each of which synchronizes with a GPU
_BATCH_ORDER_SEED_OFFSET, _SHARD_SEED_OFFSET = 50, 60  # stage i uses the offset i

type LossFunction = Callable[[Batch], Tensor]


class StepHooks(Protocol):
    """The parts of a training step that a method supplies. `Trained` documents them."""

    def before_steps(self) -> None: ...
    def prepare_batch(self, batch: Batch) -> Batch: ...
    def backward(self, batch: Batch) -> Tensor: ...
    def update(self, rate: LearningRate) -> None: ...
    def after_step(self) -> None: ...


@dataclass(frozen=True, kw_only=True)
class TrainerConfig:
    device: torch.device
    seed: int
    epoch_count: int
    batch_size: int
    window_size: int
    optimizer: str
    learning_rate: float
    momentum: float
    weight_decay: float
    schedule: str
    cycles_per_epoch: int
    use_cuda_graph: bool = False
    split_batch: Callable[[Tensor], list[Tensor]] | None = None  # row indices of micro-batches, for LoRA


class Trainer:
    """Trains on one increment: owns the loop, the optimizer, the gradient reduction and the checkpoints."""

    def __init__(self, config: TrainerConfig, increment: Increment, data: Batch) -> None:
        self.config, self.increment = config, increment
        # Otherwise the rows stay on the CPU, and each batch is uploaded.
        self._is_data_resident = not config.split_batch and fits_on_device(data.x.nbytes, config.device)
        self.data = data.upload(config.device) if self._is_data_resident else data
        self._stage_index = 0
        self._trained_networks: set[nn.Module] = set()
        self._context: TrainingContext | None = None

    @property
    def context(self) -> TrainingContext:
        """The context of the current or latest `fit`."""
        if self._context is None:
            raise AttributeError("There is no training context before the first call of fit.")
        return self._context

    def run_stages(self, stages: Sequence[Callable[[], None]]) -> None:
        """Run each stage with its own seed. A resumed increment starts at the stage of its checkpoint."""
        position = self.increment.resume_position
        for index in range(position["stage"] if position else 0, len(stages)):
            self._stage_index = index
            with seed_generators(self._derive_seed(index), self.config.device):
                stages[index]()
        for network in self._trained_networks:
            network.zero_grad()  # frees the flat gradients

    def _derive_seed(self, offset: int) -> int:
        return (self.config.seed * 1_000_003 + self.increment.index * 101 + offset + 1) % 2**32

    def fit(
        self, network: nn.Module, hooks: StepHooks, auxiliary_loss: LossFunction | None = None, fraction: float = 1.0
    ) -> None:
        """Train `network` for a `fraction` of the epochs. An `auxiliary_loss` replaces `hooks.backward`."""
        config, position = self.config, self.increment.resume_position
        is_resuming = bool(position) and position["stage"] == self._stage_index
        if is_resuming:
            network.load_state_dict(position["network"])
        self._context = context = self._create_context(network.train(), fraction)
        self._trained_networks.add(network)
        hooks.before_steps()
        if is_resuming:
            for tensor, stored in zip(context.optimizer.state, position["optimizer"], strict=True):
                tensor.copy_(stored)
            for generator, state in zip(get_generators(config.device), position["generators"], strict=True):
                generator.set_state(state)
        backward = partial(self.compute_gradient, auxiliary_loss) if auxiliary_loss else hooks.backward

        def run_step(row_indices: Tensor, rate: LearningRate) -> Tensor:
            context.weights.gradient.zero_()
            if len(row_indices) == 1:  # batch normalization needs two rows
                row_indices = row_indices.repeat(2)
            loss = backward(hooks.prepare_batch(self.data.select(row_indices).upload(config.device)))
            hooks.update(rate)
            return loss

        step_function = GraphedStep(run_step, config.device) if self._can_capture() else run_step
        first_step, step_count = position["step"] if is_resuming else 0, context.schedule.step_count
        batches = islice(context.schedule.iterate_batches(self.data.x.device), first_step, None)
        total_loss = torch.zeros((), device=config.device)
        with progress.open_bar("Training", step_count) as advance:
            advance(first_step)
            for context.step, row_indices in enumerate(batches, first_step):
                loss = step_function(row_indices, self._compute_rate())
                total_loss += loss.detach()
                hooks.after_step()
                for callback in () if auxiliary_loss else self.increment.callbacks:
                    callback(context, loss)
                if (context.step + 1) % _SYNC_INTERVAL == 0:
                    self._check_finite(total_loss)
                    advance(_SYNC_INTERVAL)
                    if self.increment.is_checkpoint_due():
                        self._save_checkpoint()
        self._check_finite(total_loss + context.weights.values.sum())

    def _can_capture(self) -> bool:
        """Return whether every step launches the same kernels. Across windows, the classes and the buffer change."""
        config, schedule = self.config, self.context.schedule
        is_static = self._is_data_resident and self.increment.process_group.size == 1 and len(schedule.windows) == 1
        return config.use_cuda_graph and config.device.type == "cuda" and is_static

    def _create_context(self, network: nn.Module, fraction: float) -> TrainingContext:
        config, weights = self.config, FlatParameters(network.parameters())
        schedule = BatchSchedule(
            row_count=len(self.data.y),
            window_size=config.window_size,
            epoch_count=max(1, round(fraction * config.epoch_count)),
            batch_size=config.batch_size,
            seed=self._derive_seed(_BATCH_ORDER_SEED_OFFSET),
        )
        task_ids = self.increment.class_task_ids
        return TrainingContext(
            network=network,
            weights=weights,
            optimizer=FlatOptimizer(config.optimizer, weights, config.momentum, config.weight_decay),
            schedule=schedule,
            class_task_ids=torch.tensor(task_ids, device=config.device) if any(task_ids) else None,
        )

    def _compute_rate(self) -> float:
        config, context = self.config, self.context
        if self.increment.is_stream:
            return config.learning_rate
        cycle_count = config.cycles_per_epoch * context.schedule.epoch_count if config.schedule == "cyclic" else 1
        return config.learning_rate * SCHEDULES[config.schedule](
            cycle_count * context.step / context.schedule.step_count
        )

    def compute_gradient(self, loss_function: LossFunction, batch: Batch) -> Tensor:
        """Return the mean loss over `batch`, and leave its gradient in the context's weights, which must be zeroed.

        The batch is sharded over the processes, and for LoRA split into micro-batches.
        """
        group, context, split_batch = self.increment.process_group, self.context, self.config.split_batch
        if group.size == 1 and not split_batch:
            (loss := loss_function(batch)).backward()
            return loss.detach()
        shard_rows, row_weight = group.select_shard(len(batch.y))
        shard, total_loss = batch.select(shard_rows), torch.zeros((), device=self.config.device)
        # Each shard draws from its own seed, so that the processes' default generators stay synchronized.
        shard_seed = self._derive_seed(_SHARD_SEED_OFFSET) + context.step * group.size + group.rank
        with seed_generators(shard_seed, self.config.device) if group.size > 1 else nullcontext():
            for micro_batch in map(shard.select, split_batch(shard.x)) if split_batch else [shard]:
                (loss := loss_function(micro_batch) * row_weight * len(micro_batch.y)).backward()
                total_loss += loss.detach()
        if group.size > 1:
            group.all_reduce_sum(context.weights.gradient, total_loss)
            group.all_reduce_mean([buffer for name, buffer in context.network.named_buffers() if ".running_" in name])
        return total_loss

    def _check_finite(self, total: Tensor) -> None:
        if not math.isfinite(value := float(total)):
            raise TrainingDivergedError(
                f"Training diverged: the loss or a weight was {value} by step {self.context.step + 1}, "
                "and nothing was saved. Lower `rate` or the noise."
            )

    def _save_checkpoint(self) -> None:
        position = {
            "stage": self._stage_index,
            "step": self.context.step + 1,
            "network": self.context.network.state_dict(),
            "optimizer": self.context.optimizer.state,
            "generators": [generator.get_state() for generator in get_generators(self.config.device)],
        }
        self.increment.save_checkpoint(frozen(position))
