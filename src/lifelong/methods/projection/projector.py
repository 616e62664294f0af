"""The component that records each layer's inputs after a task, and projects the updates of later tasks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from lifelong.nullspace import bases
from lifelong.nullspace.layers import Layer, get_column_indices, get_layer, record_covariances
from lifelong.nullspace.optimizer import ProjectedOptimizer
from lifelong.nullspace.projection import LayerProjection
from lifelong.settings import Component, setting
from lifelong.storage.state import saved


class LayerRank(TypedDict):
    """An entry of `layers` in `Learner.info`."""

    inputs: int
    rank: int  # the dimension of the protected subspace
    null: int  # the dimension of the null space
    neurons: int  # outputs that the task used


def compute_free_fraction(layer_ranks: Mapping[str, LayerRank]) -> float:
    """Return the fraction of all layers' input dimensions that is in the null space."""
    layers = layer_ranks.values()
    return 1 - sum(layer["rank"] for layer in layers) / max(1, sum(layer["inputs"] for layer in layers))


@dataclass(kw_only=True, eq=False)
class NullSpaceProjector(Component):
    """`input_channels` arguments map a layer's name to its active input channels, if it is part of a subnetwork."""

    leak: float = setting(0.005, "Fraction of the input covariance's trace left unprotected; 0 is exact", maximum=1)
    smallest: float | None = setting(None, "Use the published rule: a multiple of the smallest eigenvalue", minimum=1)
    batch_means: bool = setting(False, "Record the mean input of each batch instead of every row", fixed=True)
    recorded_rows: int | None = setting(None, "Record a sample of this many rows per task instead of all", minimum=1)
    unit_projector: bool = setting(False, "Divide each projector by its Frobenius norm")
    thin: bool = setting(True, "Project with a low-rank factor where that is cheaper than a dense product")

    covariances: dict[str, Tensor] = saved(dict, training_only=True)  # Σ x xᵀ over all tasks, by layer
    bases: dict[str, Tensor] = saved(dict, training_only=True)  # the protected subspace, by layer
    ranks: list[dict[str, LayerRank]] = saved(list)  # by increment and layer
    layers: dict[str, Layer] = field(default_factory=dict, init=False, repr=False)  # the full network's

    @property
    def free_fraction(self) -> float:
        return compute_free_fraction(self.ranks[-1] if self.ranks else {})

    def get_columns(self, name: str, input_channels: Mapping[str, Tensor]) -> Tensor:
        """Return the indices of the active columns in the matrix of the layer `name`."""
        return get_column_indices(self.layers[name], input_channels.get(name))

    def add_projections(
        self,
        optimizer: ProjectedOptimizer,
        body: nn.Module,
        layer_bases: Mapping[str, Tensor],
        input_channels: Mapping[str, Tensor],
    ) -> None:
        """Make `optimizer` project the updates of the layers of `body`."""
        for name, basis in layer_bases.items():
            layer, columns = get_layer(body, name), self.get_columns(name, input_channels)
            optimizer.projections[layer] = LayerProjection(basis.to(layer.weight.device), columns, self.thin)
            for parameter in layer.parameters() if self.unit_projector else ():
                optimizer.update_scales[parameter] /= max(1, len(basis) - basis.shape[1]) ** 0.5

    @torch.no_grad()
    def record(
        self,
        body: nn.Module,
        run_batches: Callable[[], object],
        scale: float,
        compute_basis: Callable[[str, Tensor], Tensor],
        input_channels: Mapping[str, Tensor],
    ) -> None:
        """Record the covariances of `body` during `run_batches`, multiply them by `scale`, and update the bases."""
        layers = {name: get_layer(body, name) for name in self.layers}
        with record_covariances(layers, self.batch_means) as recorded:
            run_batches()
        ranks = {}
        for name, layer in layers.items():
            columns, input_count = self.get_columns(name, input_channels), len(self.get_columns(name, {}))
            covariance = recorded[name].new_zeros(input_count, input_count)
            covariance[columns[:, None], columns] = recorded.pop(name) * scale
            self.bases[name] = basis = compute_basis(name, covariance).to(covariance.dtype).contiguous().cpu()
            rank = round(float(basis.square().sum()))
            ranks[name] = LayerRank(inputs=input_count, rank=rank, null=input_count - rank, neurons=len(layer.weight))
        self.ranks.append(ranks)

    def accumulate_covariance(self, name: str, covariance: Tensor) -> Tensor:
        """Add a task's covariance to the layer's total, and return the total on the device of `covariance`."""
        total = covariance + self.covariances[name].to(covariance.device) if name in self.covariances else covariance
        self.covariances[name] = total.cpu()
        return total

    def compute_basis(self, covariance: Tensor, strictness: float = 1.0) -> Tensor:
        """Apply the configured rule, with its threshold divided by `strictness`."""
        if self.smallest:
            return bases.compute_threshold_basis(covariance, max(1.0, self.smallest / strictness))
        return bases.compute_energy_basis(covariance, self.leak / strictness)

    def get_summary(self) -> dict[str, Any]:
        return {"room": self.free_fraction, "layers": self.ranks}
