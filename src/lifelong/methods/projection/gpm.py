from dataclasses import dataclass

from torch import Tensor

from lifelong.methods.projection.base import ProjectionMethod
from lifelong.methods.trained import SGD_DEFAULTS
from lifelong.nullspace.bases import extend_basis

_RELEASED_LEAK_DECREMENT = 0.003  # per task


@dataclass(kw_only=True, eq=False)
class GPM(ProjectionMethod):
    """Extend a basis of each layer's inputs after every task, and remove the gradient's component in its span.

    The basis comes from the covariance of all of a task's rows, where the paper takes the SVD of a sample.
    """

    tags = ProjectionMethod.tags.replace(paper="Saha 2021", stored_state="bases")
    setting_defaults = SGD_DEFAULTS | {"rate": 0.05}
    unused_settings = frozenset({"smallest"})

    def compute_basis(self, name: str, covariance: Tensor) -> Tensor:
        tightening = _RELEASED_LEAK_DECREMENT * len(self.projector.ranks) if self.released else 0
        previous_basis = self.projector.bases.get(name, covariance[:, :0])
        return extend_basis(previous_basis, covariance, max(0, self.projector.leak - tightening))
