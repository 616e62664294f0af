"""An optimizer step that is scaled per weight and projected per layer."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from lifelong.nullspace.layers import Layer, to_matrix, write_matrix
from lifelong.nullspace.projection import LayerProjection
from lifelong.training.optimizer import FlatOptimizer, LearningRate
from lifelong.training.parameters import FlatParameters


@dataclass(eq=False)
class ProjectedOptimizer:
    """Projects the optimizer's whole update, so that neither momentum nor weight decay leaves the null space."""

    weights: FlatParameters
    optimizer: FlatOptimizer
    projections: dict[Layer, LayerProjection] = field(default_factory=dict)
    update_sums: dict[Layer, Tensor] = field(default_factory=dict)  # accumulate these layers' unprojected updates
    unprotected_rows: dict[Layer, Tensor] = field(default_factory=dict)  # masks (outputs, 1) that skip the projection

    def __post_init__(self) -> None:
        weights = self.weights
        self._flat_update, self._flat_scale = torch.zeros_like(weights.values), torch.zeros_like(weights.values)
        self._updates: dict[Tensor, Tensor] = dict(
            zip(weights.parameters, weights.split(self._flat_update), strict=True)
        )
        self.update_scales: dict[Tensor, Tensor] = dict(
            zip(weights.parameters, weights.split(self._flat_scale), strict=True)
        )  # by parameter: the factor for each entry's update, initially 0

    def step(self, rate: LearningRate) -> None:
        values = self.weights.values
        self.optimizer.step(self._flat_update.copy_(values), self.weights.gradient, rate)
        self._flat_update.sub_(values).mul_(self._flat_scale)
        for layer, projection in self.projections.items():
            views = self._updates[layer.weight], None if layer.bias is None else self._updates[layer.bias]
            update = to_matrix(*views)
            if layer in self.update_sums:
                self.update_sums[layer] += update
            projected = projection.project(update)
            if layer in self.unprotected_rows:
                projected = torch.where(self.unprotected_rows[layer], update, projected)
            write_matrix(projected, *views)
        values.add_(self._flat_update)
