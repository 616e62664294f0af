from dataclasses import dataclass

import torch
from torch import Tensor

from lifelong.methods.projection.base import ProjectionMethod
from lifelong.methods.regularization.penalty import QuadraticPenalty
from lifelong.nullspace.layers import Norm
from lifelong.settings import component
from lifelong.training.per_example import average_example_gradients


@dataclass(kw_only=True, eq=False)
class NSCL(ProjectionMethod):
    """Project Adam's update onto the null space of all earlier inputs, with every neuron active.

    All tasks share the normalization parameters, under an EWC penalty. The running statistics are frozen after the
    first task, because no penalty applies to them.
    """

    tags = ProjectionMethod.tags.replace(paper="Wang 2021")
    setting_defaults = {"strength": 1000.0}
    trains_norm_parameters = True

    penalty: QuadraticPenalty = component(QuadraticPenalty)

    def adjust_gradient(self, gradient: Tensor) -> None:
        self.penalty.add_gradient(self.weights)

    def after_task(self) -> None:
        super().after_task()
        norms = [module for module in self.network.modules() if isinstance(module, Norm)]
        penalized = [parameter for norm in norms for parameter in norm.parameters() if parameter.requires_grad]
        fisher = {}
        if penalized:
            sample = self.penalty.sample_rows(self.trainer.data)
            values = average_example_gradients(self.network, penalized, sample, self.compute_output_loss, torch.square)
            fisher = dict(zip(penalized, values, strict=True))
        importance = [fisher.get(parameter, torch.zeros(parameter.shape)) for parameter in self.weights.parameters]
        self.penalty.consolidate(self.weights, importance)
