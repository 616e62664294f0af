from dataclasses import dataclass

import torch
from torch import Tensor

from lifelong.methods.replay.base import ReplayMethod
from lifelong.methods.trained import SGD_DEFAULTS
from lifelong.settings import setting
from lifelong.storage.state import transient
from lifelong.training.batch import Batch

_GRAM_BLOCK_SIZE = 1 << 20  # weights per float64 copy of the reference gradients


def project_gradient(gradient: Tensor, references: Tensor, margin: float) -> Tensor:
    """Return the vector nearest to `gradient` with no negative inner product with `references` (tasks, weights).

    The dual problem, min ½‖Rᵀv + g‖² with v ≥ margin, is non-negative least squares. A small ridge term allows
    references that are equal, opposite or zero.
    """
    from scipy.optimize import nnls

    inner_products = (references @ gradient).double().cpu()
    if not (inner_products < 0).any() or not inner_products.isfinite().all():
        return gradient
    blocks = map(Tensor.double, references.split(_GRAM_BLOCK_SIZE, 1))
    gram = torch.stack([block @ block.T for block in blocks]).sum(0).cpu()
    gram += 1e-9 * gram.trace() * torch.eye(len(gram))
    factor = torch.linalg.cholesky(gram)
    target = torch.linalg.solve_triangular(factor, -(inner_products + margin * gram.sum(1))[:, None], upper=False)
    multipliers = margin + torch.from_numpy(nnls(factor.T.numpy(), target[:, 0].numpy())[0])
    return gradient + multipliers.to(gradient) @ references


@dataclass(kw_only=True, eq=False)
class GEM(ReplayMethod):
    """Project the gradient so that it conflicts with the stored rows of no earlier task.

    All tasks share one reservoir, because their number is not known in advance. Every step runs on all stored rows.
    """

    tags = ReplayMethod.tags.replace(paper="Lopez-Paz 2017", supports_streaming=False, supports_cuda_graph=False)
    setting_defaults = SGD_DEFAULTS | {"rate": 0.03, "memory_rows": 500}

    margin: float = setting(0.5, "γ, which biases each projection toward the earlier tasks")
    _task_batches: list[Batch] = transient(list)

    def compute_extra_columns(self, batch: Batch) -> list[Tensor]:
        return [torch.full((len(batch.y),), self.increment.index)]

    def before_steps(self) -> None:
        if len(self.buffer):
            x, y, increment_indices = self.buffer.columns
            masks = (increment_indices == index for index in increment_indices.unique())
            self._task_batches = [Batch(x, y).select(mask).upload(self.device) for mask in masks]

    def adjust_gradient(self, gradient: Tensor) -> None:
        if self._task_batches:
            batches = (self.prepare_replay_batch(*batch) for batch in self._task_batches)
            references = torch.stack([self.compute_reference_gradient(batch)[0] for batch in batches])
            gradient.copy_(project_gradient(gradient, references, self.margin))
