from dataclasses import dataclass

import torch
from torch import Tensor

from lifelong.methods.regularization.base import RegularizationMethod
from lifelong.training.per_example import average_example_gradients


@dataclass(kw_only=True, eq=False)
class EWC(RegularizationMethod):
    """Penalize the change of each weight in proportion to its Fisher information.

    It uses the empirical Fisher at the true labels, and one penalty for all earlier tasks.
    """

    tags = RegularizationMethod.tags.replace(paper="Kirkpatrick 2017")
    setting_defaults = {"strength": 1000.0}

    def compute_importance(self) -> list[Tensor]:
        sample, parameters = self.penalty.sample_rows(self.trainer.data), self.weights.parameters
        return average_example_gradients(self.network, parameters, sample, self.compute_output_loss, torch.square)
