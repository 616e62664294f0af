"""The loss and the output transform of each problem type.

An *expert* is trained on, and has outputs for, a subset of the classes. A regression has a single class, and in
generation a class is a skill.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss, normalize, pad

from lifelong.data.schema import ProblemType
from lifelong.training.augmentation import rotate_images_randomly
from lifelong.training.batch import Batch

_CONTRASTIVE_TEMPERATURE = 0.1


class ExpertLossOptions(NamedTuple):
    rotate: bool  # each (rotation, class) pair is a class of its own
    label_smoothing: float
    contrastive_weight: float


def compute_contrastive_loss(features: Tensor, y: Tensor) -> Tensor:
    """Return the supervised contrastive loss (Khosla et al., 2020) of the centered `features` (rows, features)."""
    directions = normalize(features - features.mean(0))
    is_self = torch.eye(len(y), dtype=torch.bool, device=y.device)
    log_probabilities = (directions @ directions.T / _CONTRASTIVE_TEMPERATURE).masked_fill(is_self, -1e4).log_softmax(1)
    is_positive = (y[:, None] == y) & ~is_self
    return -((log_probabilities * is_positive).sum(1) / is_positive.sum(1).clamp(min=1)).mean()


class Objective(ABC):
    def compute_loss(self, network: nn.Module, batch: Batch, class_task_ids: Tensor | None) -> Tensor:
        """Return the mean loss of `network` on `batch`."""
        return self.compute_output_loss(network(batch.x)[:, 0], batch.y, class_task_ids)

    def compute_output_loss(self, outputs: Tensor, y: Tensor, class_task_ids: Tensor | None) -> Tensor:
        """Return the mean loss of the head's outputs (rows, classes)."""
        raise NotImplementedError

    def compute_expert_loss(
        self, network: nn.Module, batch: Batch, class_indices: Tensor, options: ExpertLossOptions
    ) -> Tensor:
        """Return the mean loss of an expert for the sorted `class_indices`, which are on the device."""
        return self.compute_loss(network, batch, None)

    def get_class_indices(self, y: Tensor) -> Tensor:
        """Return the class of each row, on the CPU."""
        return y.cpu()

    @abstractmethod
    def predict_values(self, run: Callable[[], Tensor], row_count: int, is_task_class: Tensor) -> Tensor:
        """Return values (rows, classes). `run` computes the head's outputs, and `is_task_class` is (classes,)."""

    @abstractmethod
    def transform_expert_outputs(self, outputs: Tensor, features: Tensor) -> Tensor:
        """Return an expert's values from its outputs (rows, rotations, its classes) and its features."""


class Classification(Objective):
    """Cross-entropy over the classes of each row's task. Values are probabilities."""

    def compute_output_loss(self, outputs: Tensor, y: Tensor, class_task_ids: Tensor | None) -> Tensor:
        if class_task_ids is not None:
            outputs = outputs.masked_fill(class_task_ids[y, None] != class_task_ids, -math.inf)
        return cross_entropy(outputs, y)

    def compute_expert_loss(
        self, network: nn.Module, batch: Batch, class_indices: Tensor, options: ExpertLossOptions
    ) -> Tensor:
        x, y = batch.x, torch.searchsorted(class_indices, batch.y)
        if options.rotate:
            x, quarter_turns = rotate_images_randomly(x)
            y = quarter_turns * len(class_indices) + y
        outputs, features = network(x, True)
        logits = outputs.index_select(2, class_indices).flatten(1)
        loss = cross_entropy(logits, y, label_smoothing=options.label_smoothing)
        if options.contrastive_weight:
            return loss + options.contrastive_weight * compute_contrastive_loss(features, y)
        return loss

    def predict_values(self, run: Callable[[], Tensor], row_count: int, is_task_class: Tensor) -> Tensor:
        outputs = run()
        outputs = pad(outputs, (0, len(is_task_class) - outputs.shape[1]), value=-math.inf)  # for an older snapshot
        return outputs.masked_fill(~is_task_class, -math.inf).softmax(1).nan_to_num()

    def transform_expert_outputs(self, outputs: Tensor, features: Tensor) -> Tensor:
        return outputs[:, 0].softmax(1)


class Regression(Objective):
    """Mean squared error. Values are scaled targets."""

    def compute_output_loss(self, outputs: Tensor, y: Tensor, class_task_ids: Tensor | None) -> Tensor:
        return mse_loss(outputs[:, 0], y)

    def get_class_indices(self, y: Tensor) -> Tensor:
        return torch.zeros(len(y), dtype=torch.int64)

    def predict_values(self, run: Callable[[], Tensor], row_count: int, is_task_class: Tensor) -> Tensor:
        return run()[:, :1]

    def transform_expert_outputs(self, outputs: Tensor, features: Tensor) -> Tensor:
        return outputs[:, 0]


class Generation(Objective):
    """The token loss of each row's answer, which the network's body returns as its only feature."""

    def compute_loss(self, network: nn.Module, batch: Batch, class_task_ids: Tensor | None) -> Tensor:
        return network(batch.x, True)[1].mean()

    def predict_values(self, run: Callable[[], Tensor], row_count: int, is_task_class: Tensor) -> Tensor:
        """A single adapter answers every prompt, and is reported as the task's latest skill."""
        return torch.zeros(row_count, len(is_task_class)).index_fill(1, is_task_class.nonzero()[-1:, 0], 1)

    def transform_expert_outputs(self, outputs: Tensor, features: Tensor) -> Tensor:
        return features


OBJECTIVES: dict[ProblemType, Objective] = {
    ProblemType.CLASSIFICATION: Classification(),
    ProblemType.REGRESSION: Regression(),
    ProblemType.GENERATION: Generation(),
}
