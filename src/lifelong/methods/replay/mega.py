from dataclasses import dataclass

import torch
from torch import Tensor

from lifelong.methods.replay.base import ReplayMethod
from lifelong.methods.trained import SGD_DEFAULTS
from lifelong.settings import setting
from lifelong.training.batch import Batch

_MAX_LOSS_RATIO = 5.0


def rotate_gradient(gradient: Tensor, reference: Tensor, loss: Tensor, replay_loss: Tensor) -> Tensor:
    """Rotate `gradient` toward `reference` by the θ that maximizes loss·cos θ + replay_loss·cos(angle − θ).

    The maximum is in the direction of the two unit vectors, added with those weights. The norm is preserved.
    """
    direction = loss * gradient / gradient.norm().clamp(min=1e-30)
    direction += replay_loss * reference / reference.norm().clamp(min=1e-30)
    return direction * gradient.norm() / direction.norm().clamp(min=1e-30)


@dataclass(kw_only=True, eq=False)
class MEGA(ReplayMethod):
    """Mix the gradients of the new rows and a replay batch according to their losses.

    MEGA-I's loss ratio is clipped, because it is unbounded as the new loss approaches the threshold.
    """

    tags = ReplayMethod.tags.replace(paper="Guo 2020")
    setting_defaults = SGD_DEFAULTS | {"rate": 0.03}

    variant: int = setting(2, "MEGA-I adds the gradients; MEGA-II rotates one toward the other", minimum=1, maximum=2)
    threshold: float = setting(1e-3, "ε: below this loss, MEGA-I uses only the replay gradient")

    def backward(self, batch: Batch) -> Tensor:
        loss, gradient = self.trainer.compute_gradient(self.loss, batch), self.weights.gradient
        if len(self.buffer):
            reference, replay_loss = self.compute_reference_gradient(self.sample_replay_batch())
            if self.variant == 2:
                gradient.copy_(rotate_gradient(gradient, reference, loss, replay_loss))
            else:
                mixed = gradient.addcmul((replay_loss / loss).clamp(max=_MAX_LOSS_RATIO), reference)
                gradient.copy_(torch.where(loss <= self.threshold, reference, mixed))
        return loss
