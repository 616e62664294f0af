"""The hooks that connect a `NullSpaceProjector` to training."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, cast

import torch
from torch import Tensor, nn

from lifelong import progress
from lifelong.errors import ConfigError
from lifelong.methods.base import MethodTags, ModelSpec, TaskUsage
from lifelong.methods.projection.projector import NullSpaceProjector
from lifelong.methods.trained import Trained
from lifelong.networks.inference import scale_pixels
from lifelong.networks.network import Network
from lifelong.nullspace.layers import BatchNorm, Norm, find_protected_layers
from lifelong.nullspace.optimizer import ProjectedOptimizer
from lifelong.settings import component, setting
from lifelong.storage.state import transient
from lifelong.training.augmentation import AUGMENTATIONS, rotate_images
from lifelong.training.optimizer import LearningRate

_MIN_FREE_FRACTION = 0.05


@dataclass(kw_only=True, eq=False)
class ProjectionMethod(Trained):
    tags = MethodTags(
        stored_state="covariances",
        task_usage=TaskUsage.REQUIRED,
        supports_streaming=False,
        supports_cuda_graph=True,
        uses_null_space=True,
    )
    # By default the parameters and running statistics of normalization layers are frozen after the first task.
    trains_norm_parameters: ClassVar[bool] = False
    updates_norm_statistics: ClassVar[bool] = False

    projected_rate: float | None = setting(None, "Learning rate of the projected layers after the first task")
    norm_rate: float | None = setting(None, "Learning rate of the normalization layers")
    head_rate: float | None = setting(None, "Learning rate of the head")
    released: bool = setting(False, "Follow the authors' program where it differs from the paper", fixed=True)
    projector: NullSpaceProjector = component(NullSpaceProjector)

    projected_optimizer: ProjectedOptimizer = transient()

    def initialize(self, spec: ModelSpec) -> None:
        if spec.is_regression:
            raise ConfigError(
                'The null-space methods do not support regression. Use `method="analytic"` or "driftnet".'
            )
        super().initialize(spec)
        self.projector.layers = find_protected_layers(self.network.body, self.create_example_input())

    def create_example_input(self) -> Tensor:
        return torch.zeros(2, *self.spec.layout.shape).to(self.network.head.weight)

    def get_input_channels(self) -> Mapping[str, Tensor]:
        """Return the active input channels, by layer, if the network under training is a subnetwork."""
        return {}

    def get_bases(self) -> Mapping[str, Tensor]:
        """Return the protected subspace of each layer for the current stage."""
        return self.projector.bases

    def before_task(self) -> None:
        super().before_task()
        if self.projector.bases and self.projector.free_fraction < _MIN_FREE_FRACTION:
            remedy = "Raise `leak`, or create" if "leak" in self.get_setting_specs() else "Create"
            progress.logger.warning(
                f"The null space is nearly exhausted: {self.projector.free_fraction:.1%} of the input dimensions "
                f"remain, so little more than the head can be trained. {remedy} a model with a larger `width`."
            )

    def get_update_scale(self, module: nn.Module) -> float:
        """Return the factor for the updates of a module's parameters, which is its learning rate over `rate`."""
        is_protected = bool(self.projector.bases)
        if isinstance(module, Norm):
            return 0.0 if is_protected and not self.trains_norm_parameters else self._divide_by_rate(self.norm_rate)
        return self._divide_by_rate(self.projected_rate if is_protected else None)

    def _divide_by_rate(self, rate: float | None) -> float:
        return 1.0 if rate is None or not self.rate else rate / self.rate

    def before_steps(self) -> None:
        network = cast(Network, self.context.network)
        self.projected_optimizer = ProjectedOptimizer(self.weights, self.context.optimizer)
        scales = self.projected_optimizer.update_scales
        for module in network.body.modules():
            for parameter in scales.keys() & module.parameters(recurse=False):
                scales[parameter].fill_(self.get_update_scale(module))
            if isinstance(module, BatchNorm) and self.projector.bases and not self.updates_norm_statistics:
                module.eval()
        for parameter in network.head.parameters():  # other tasks' outputs stay at 0, so they do not decay
            scales[parameter][:, self.class_task_ids == self.increment.task_id] = self._divide_by_rate(self.head_rate)
        self.projector.add_projections(
            self.projected_optimizer, network.body, self.get_bases(), self.get_input_channels()
        )

    def update(self, rate: LearningRate) -> None:
        self.projected_optimizer.step(rate)

    def after_task(self) -> None:
        self.record_inputs(self.network)

    def record_inputs(self, network: Network) -> None:
        """Add the inputs of each layer of `network` on this task to the protected subspaces."""
        all_rows, sample_size = self.trainer.data.x, self.projector.recorded_rows
        sample = all_rows[torch.randperm(len(all_rows))[:sample_size]] if sample_size else all_rows

        def run_batches() -> None:
            for index, batch in enumerate(sample.split(self.batch_size)):
                x = batch.to(self.device)
                if self.released and self.spec.layout.is_pixels:
                    x = AUGMENTATIONS[self.augment](x)
                rotated = rotate_images(x, index % self.rotation_count) if self.rotation_count > 1 else x
                network.eval()(scale_pixels(rotated))

        scale = len(all_rows) / len(sample)
        self.projector.record(network.body, run_batches, scale, self.compute_basis, self.get_input_channels())

    def compute_basis(self, name: str, covariance: Tensor) -> Tensor:
        """Return the new basis of the layer `name`, given its input covariance on the task that just ended."""
        return self.projector.compute_basis(self.projector.accumulate_covariance(name, covariance))
