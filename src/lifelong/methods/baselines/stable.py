from dataclasses import dataclass

import torch
from torch import Tensor

from lifelong.methods.trained import Trained
from lifelong.networks.head import Snapshot, zero_class_weights
from lifelong.routing.experts import MethodOutput
from lifelong.settings import setting
from lifelong.storage.state import saved


@dataclass(kw_only=True, eq=False)
class Stable(Trained):
    """Fine-tune, and predict with the mean output of the latest snapshots: DriftNet without noise or groups."""

    tags = Trained.tags.replace(stored_state="snapshots", supports_cuda_graph=True)

    minima: int = setting(10, "Evenly spaced snapshots per increment", minimum=1)
    cap: int = setting(10, "Maximum number of snapshots", minimum=1)
    snapshots: list[Snapshot] = saved(list)

    def after_step(self) -> None:
        if self.context.schedule.is_milestone(self.context.step, self.minima):
            self.snapshots = [*self.snapshots, self.take_snapshot()][-self.cap :]

    def predict(self, x: Tensor, task_id: int | None, pool_size: int) -> MethodOutput:
        values = [self.predict_values(x, task_id, snapshot) for snapshot in self.snapshots]
        return MethodOutput(torch.stack(values).mean(0))

    def forget(self, class_index: int) -> None:
        super().forget(class_index)
        self.snapshots = [zero_class_weights(snapshot, class_index) for snapshot in self.snapshots]
