from dataclasses import dataclass

import torch
from torch import Tensor

from lifelong.methods.regularization.base import RegularizationMethod
from lifelong.training.per_example import average_example_gradients


@dataclass(kw_only=True, eq=False)
class MAS(RegularizationMethod):
    """Penalize the change of each weight in proportion to the sensitivity of the output's squared norm to it."""

    tags = RegularizationMethod.tags.replace(paper="Aljundi 2018")

    def compute_importance(self) -> list[Tensor]:
        is_task_class = (self.class_task_ids == self.increment.task_id).to(self.device)

        def compute_squared_norm(outputs: Tensor, y: Tensor) -> Tensor:
            return (outputs * is_task_class).square().sum()

        sample = self.penalty.sample_rows(self.trainer.data)
        return average_example_gradients(self.network, self.weights.parameters, sample, compute_squared_norm, torch.abs)
