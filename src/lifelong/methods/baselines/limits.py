from dataclasses import dataclass

from torch import Tensor

from lifelong.methods.base import TaskUsage
from lifelong.methods.protocols import Adapter
from lifelong.methods.trained import Trained
from lifelong.networks.head import Snapshot, zero_class_weights
from lifelong.routing.experts import MethodOutput
from lifelong.storage.state import saved


@dataclass(kw_only=True, eq=False)
class Limits(Trained):
    """Train a separate network for each task, which is named in training and prediction. An upper-bound baseline."""

    tags = Trained.tags.replace(
        stored_state="networks",
        task_usage=TaskUsage.REQUIRED,
        supports_streaming=False,
        supports_generation=True,
        supports_cuda_graph=True,
    )

    snapshots: list[Snapshot] = saved(list)  # by task ID

    def before_task(self) -> None:
        task_id = self.increment.task_id
        is_known = task_id < len(self.snapshots)
        self.network.load_state_dict(self.snapshots[task_id] if is_known else self.build_network().state_dict())
        super().before_task()

    def after_task(self) -> None:
        self.snapshots[self.increment.task_id : self.increment.task_id + 1] = [self.take_snapshot()]

    def predict(self, x: Tensor, task_id: int | None, pool_size: int) -> MethodOutput:
        return MethodOutput(self.predict_values(x, task_id, self.snapshots[task_id or 0]))

    def select_adapters(self, class_indices: list[int]) -> dict[int, Adapter]:
        adapters = super().select_adapters(class_indices)
        return {task_id: adapter._replace(weights=self.snapshots[task_id]) for task_id, adapter in adapters.items()}

    def forget(self, class_index: int) -> None:
        super().forget(class_index)
        self.snapshots = [zero_class_weights(snapshot, class_index) for snapshot in self.snapshots]
