from dataclasses import dataclass

from torch import Tensor

from lifelong.methods.replay.base import ReplayMethod
from lifelong.methods.trained import SGD_DEFAULTS


@dataclass(kw_only=True, eq=False)
class AGEM(ReplayMethod):
    """Remove the component of the gradient that conflicts with the gradient of a replay batch."""

    tags = ReplayMethod.tags.replace(paper="Chaudhry 2019", forgets_without_task_names=True)
    setting_defaults = SGD_DEFAULTS | {"rate": 0.03}

    def adjust_gradient(self, gradient: Tensor) -> None:
        if len(self.buffer):
            reference, _ = self.compute_reference_gradient(self.sample_replay_batch())
            conflict = (gradient @ reference).clamp(max=0)
            gradient -= conflict / (reference @ reference).clamp(min=1e-30) * reference
