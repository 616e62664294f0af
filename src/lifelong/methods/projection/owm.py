from dataclasses import dataclass

from torch import Tensor

from lifelong.methods.projection.base import ProjectionMethod
from lifelong.methods.trained import SGD_DEFAULTS
from lifelong.nullspace.bases import compute_soft_basis
from lifelong.settings import setting


@dataclass(kw_only=True, eq=False)
class OWM(ProjectionMethod):
    """Scale down each direction of the gradient according to its energy in earlier batch-mean inputs.

    The projector is computed in closed form after each task, where the paper updates it after each batch.
    """

    tags = ProjectionMethod.tags.replace(paper="Zeng 2019")
    setting_defaults = SGD_DEFAULTS | {"rate": 0.05, "batch_means": True}
    unused_settings = frozenset({"leak", "smallest"})

    alpha: float = setting(0.01, "α: directions with less energy than this remain mostly trainable", minimum=1e-12)

    def compute_basis(self, name: str, covariance: Tensor) -> Tensor:
        return compute_soft_basis(self.projector.accumulate_covariance(name, covariance), self.alpha)
