"""The state of a training run that method hooks and callbacks may read."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from lifelong.training.optimizer import FlatOptimizer
from lifelong.training.parameters import FlatParameters
from lifelong.training.sampling import BatchSchedule


@dataclass(kw_only=True)
class TrainingContext:
    """Created by `Trainer.fit`, and valid until the next `fit` or the end of the increment."""

    network: nn.Module  # under training: the method's network, a subnetwork of it, or an auxiliary network
    weights: FlatParameters
    optimizer: FlatOptimizer
    schedule: BatchSchedule
    class_task_ids: Tensor | None  # (classes,) on the device; None if all classes share one softmax
    step: int = 0


type StepCallback = Callable[[TrainingContext, Tensor], None]
"""Called with the context and the loss after each step of a method's main training stage."""
