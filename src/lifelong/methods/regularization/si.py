from dataclasses import dataclass

import torch
from torch import Tensor

from lifelong.methods.regularization.base import RegularizationMethod
from lifelong.settings import setting
from lifelong.storage.state import checkpointed, transient
from lifelong.training.optimizer import LearningRate


@dataclass(kw_only=True, eq=False)
class SI(RegularizationMethod):
    """Penalize the change of each weight in proportion to its contribution to the decrease of the loss.

    A negative contribution is clipped to zero, because it would push the weight away from the anchor.
    """

    tags = RegularizationMethod.tags.replace(paper="Zenke 2017")
    unused_settings = frozenset({"importance_rows"})

    damping: float = setting(0.1, "ξ, added to the squared total change", minimum=1e-12)

    path_integral: Tensor = checkpointed()  # Σ −g·Δθ over this task
    initial_values: Tensor = checkpointed()
    _task_gradient: Tensor = transient()  # without the penalty

    def before_steps(self) -> None:
        if self.path_integral is None:
            self.path_integral, self.initial_values = torch.zeros_like(self.weights.values), self.weights.values.clone()
        self.path_integral, self.initial_values = (
            self.path_integral.to(self.device),
            self.initial_values.to(self.device),
        )

    def adjust_gradient(self, gradient: Tensor) -> None:
        self._task_gradient = gradient.clone()
        super().adjust_gradient(gradient)

    def update(self, rate: LearningRate) -> None:
        previous_values = self.weights.values.clone()
        super().update(rate)
        self.path_integral.addcmul_(self._task_gradient, previous_values - self.weights.values)

    def compute_importance(self) -> list[Tensor]:
        squared_change = (self.weights.values - self.initial_values).square()
        return self.weights.split(self.path_integral.clamp(min=0) / (squared_change + self.damping))
