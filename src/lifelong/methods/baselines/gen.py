from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.func import functional_call

from lifelong.methods.base import MethodTags, ModelSpec
from lifelong.methods.trained import Trained
from lifelong.networks.autoencoder import Autoencoder
from lifelong.networks.head import Snapshot, zero_class_weights
from lifelong.networks.inference import get_device_weights, scale_pixels
from lifelong.routing.experts import MethodOutput
from lifelong.routing.uncertainty import pool_scores
from lifelong.runtime.device import seed_generators
from lifelong.storage.state import frozen, saved


@dataclass(kw_only=True, eq=False)
class Gen(Trained):
    """Train a classifier and an autoencoder per increment. The autoencoder with the lowest loss selects one."""

    tags = MethodTags(
        stored_state="networks", supports_streaming=False, supports_pooling=True, supports_cuda_graph=True
    )

    autoencoder: Autoencoder = saved()
    classifiers: list[Snapshot] = saved(list)
    autoencoders: list[Snapshot] = saved(list)
    expert_classes: list[list[int]] = saved(list)  # the class indices of each classifier

    def initialize(self, spec: ModelSpec) -> None:
        super().initialize(spec)
        with seed_generators(spec.seed, self.device):
            self.autoencoder = Autoencoder(spec.layout.shape).to(self.device)

    def get_stages(self) -> list[Callable[[], None]]:
        return [self.before_task, self.train, self.train_autoencoder, self.after_task]

    def before_task(self) -> None:
        self.network.load_state_dict(self.build_network().state_dict())
        self.autoencoder.load_state_dict(Autoencoder(self.spec.layout.shape).state_dict())
        super().before_task()

    def train_autoencoder(self) -> None:
        self.trainer.fit(self.autoencoder, self, lambda batch: self.autoencoder(batch.x).mean() / batch.x[0].numel())

    def after_task(self) -> None:
        self.classifiers.append(self.take_snapshot())
        self.autoencoders.append(frozen(self.autoencoder.state_dict()))
        self.expert_classes.append(self.objective.get_class_indices(self.trainer.data.y).unique().tolist())

    @torch.no_grad()
    def _compute_reconstruction_losses(self, snapshot: Snapshot, x: Tensor) -> Tensor:
        weights = get_device_weights(snapshot, self.device)
        batches = (scale_pixels(batch.to(self.device)) for batch in x.split(256))
        return torch.cat([functional_call(self.autoencoder.eval(), weights, batch) for batch in batches]).cpu()

    def predict(self, x: Tensor, task_id: int | None, pool_size: int) -> MethodOutput:
        losses = torch.stack([self._compute_reconstruction_losses(snapshot, x) for snapshot in self.autoencoders], 1)
        losses[:, [not classes for classes in self.expert_classes]] = torch.inf
        expert_indices = pool_scores(losses, pool_size).argmin(1)
        values = torch.zeros(len(x), len(self.class_task_ids))
        for index in expert_indices.unique().tolist():
            rows = expert_indices == index
            class_mask = torch.zeros(values.shape[1]).index_fill(0, torch.tensor(self.expert_classes[index]), 1)
            values[rows] = self.predict_values(x[rows], task_id, self.classifiers[index]) * class_mask
        return MethodOutput(values, group_indices=expert_indices)

    def forget(self, class_index: int) -> None:
        super().forget(class_index)
        self.classifiers = [zero_class_weights(snapshot, class_index) for snapshot in self.classifiers]
        self.expert_classes = [[index for index in classes if index != class_index] for classes in self.expert_classes]

    def get_group_increments(self) -> list[list[int]]:
        return [[index] for index in range(len(self.classifiers))]
