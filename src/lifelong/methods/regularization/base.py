"""The hooks that connect a `QuadraticPenalty` to training."""

from abc import abstractmethod
from dataclasses import dataclass

from torch import Tensor

from lifelong.methods.regularization.penalty import QuadraticPenalty
from lifelong.methods.trained import Trained
from lifelong.settings import component


@dataclass(kw_only=True, eq=False)
class RegularizationMethod(Trained):
    tags = Trained.tags.replace(stored_state="importances", supports_streaming=False, supports_cuda_graph=True)

    penalty: QuadraticPenalty = component(QuadraticPenalty)

    def adjust_gradient(self, gradient: Tensor) -> None:
        self.penalty.add_gradient(self.weights)

    def after_task(self) -> None:
        self.penalty.consolidate(self.weights, self.compute_importance())

    @abstractmethod
    def compute_importance(self) -> list[Tensor]:
        """Return the importance of each parameter for the task that just ended."""
