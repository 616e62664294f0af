"""AdamW, Muon and SGD on one vector. The classes in `torch.optim` cost more per step than a small network does."""

import math

import torch
from torch import Tensor
from torch.optim.adam import adam

from lifelong.training.parameters import FlatParameters

OPTIMIZERS = ("adamw", "muon", "sgd")

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # of the odd quintic in Muon (Jordan et al., 2024)
_NEWTON_SCHULZ_STEP_COUNT = 5
_MUON_UPDATE_RMS = 0.2  # typical of AdamW, so that both optimizers can share `rate` and `weight_decay`
_MIN_MUON_ROW_COUNT = 8  # excludes the head, whose first dimension is the rotation

type LearningRate = float | Tensor
"""A scalar tensor on the device when the step is captured in a CUDA graph, and a float otherwise."""


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Return `matrix` with its singular values mapped to about 1 by Newton-Schulz iteration, and the same vectors."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    x = (matrix / matrix.norm().clamp(min=1e-20)).to(torch.bfloat16 if matrix.is_cuda else matrix.dtype)
    for _ in range(_NEWTON_SCHULZ_STEP_COUNT):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x.to(matrix.dtype)


class FlatOptimizer:
    """Updates a vector in the layout of `weights`. Muon updates the weight matrices, and leaves the rest to AdamW."""

    def __init__(self, name: str, weights: FlatParameters, momentum: float, weight_decay: float) -> None:
        self.name, self.weights, self.momentum, self.weight_decay = name, weights, momentum, weight_decay
        values = weights.values
        self.state = [torch.zeros_like(values), torch.zeros_like(values), torch.zeros((), device=values.device)]

    def step(self, values: Tensor, gradient: Tensor, rate: LearningRate) -> None:
        """Update `values` in place."""
        {"adamw": self._step_adamw, "muon": self._step_muon, "sgd": self._step_sgd}[self.name](values, gradient, rate)

    def _step_adamw(self, values: Tensor, gradient: Tensor, rate: LearningRate) -> None:
        first_moment, second_moment, step_count = self.state
        adam(
            [values], [gradient], [first_moment], [second_moment], [], [step_count],
            fused=True, decoupled_weight_decay=True, amsgrad=False, maximize=False,
            beta1=self.momentum, beta2=0.999, lr=rate, weight_decay=self.weight_decay, eps=1e-8,
        )  # fmt: skip

    def _step_muon(self, values: Tensor, gradient: Tensor, rate: LearningRate) -> None:
        decayed = values * (1 - rate * self.weight_decay)
        self._step_adamw(values, gradient, rate)
        nesterov = gradient.lerp(self.state[0], self.momentum)
        for weight, start, direction in zip(*map(self.weights.split, (values, decayed, nesterov)), strict=True):
            if weight.ndim > 1 and len(weight) >= _MIN_MUON_ROW_COUNT:
                channels_last = direction.movedim(1, -1)  # flattens without a copy
                matrix = orthogonalize_matrix(channels_last.flatten(1))
                update = matrix.reshape(channels_last.shape).movedim(-1, 1)
                torch.add(start, update * rate, alpha=-_MUON_UPDATE_RMS * math.sqrt(max(matrix.shape)), out=weight)

    def _step_sgd(self, values: Tensor, gradient: Tensor, rate: LearningRate) -> None:
        if self.weight_decay:
            gradient = gradient.add(values, alpha=self.weight_decay)
        direction = self.state[0].mul_(self.momentum).add_(gradient) if self.momentum else gradient
        if isinstance(rate, Tensor):
            values.addcmul_(direction, rate, value=-1)
        else:
            values.sub_(direction, alpha=rate)
