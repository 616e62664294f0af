"""The penalty (strength / 2) · Σ importance · (θ − θ*)²."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lifelong.settings import Component, setting
from lifelong.storage.state import frozen, saved, transient
from lifelong.training.batch import Batch
from lifelong.training.parameters import FlatParameters


@dataclass(kw_only=True, eq=False)
class QuadraticPenalty(Component):
    """Importances are summed over the tasks, with one anchor θ* at the latest weights, so memory is constant."""

    strength: float = setting(1.0, "λ, the weight of the penalty")
    importance_rows: int = setting(1000, "Rows per task on which importance is estimated", minimum=1)

    importance: list[Tensor] = saved(list, training_only=True)
    anchor: list[Tensor] = saved(list, training_only=True)
    _flat_state: tuple[Tensor, Tensor] | None = transient()

    def add_gradient(self, weights: FlatParameters) -> None:
        """Add the penalty's gradient to `weights.gradient`."""
        if self.anchor:
            self._flat_state = self._flat_state or (weights.join(self.importance), weights.join(self.anchor))
            importance, anchor = self._flat_state
            weights.gradient.addcmul_(importance, weights.values - anchor, value=self.strength)

    def sample_rows(self, data: Batch) -> Batch:
        """Return the rows on which to estimate importance."""
        return data.select(torch.randperm(len(data.y))[: self.importance_rows])

    def consolidate(self, weights: FlatParameters, task_importance: list[Tensor]) -> None:
        """Add a task's importance for each parameter, and move the anchor to the current weights."""
        total = weights.join(task_importance)
        if self.importance:
            total += weights.join(self.importance)
        self.importance, self.anchor = frozen(weights.split(total)), frozen(weights.parameters)
