"""The hooks that connect a `ReplayBuffer` to training."""

from dataclasses import dataclass

from torch import Tensor

from lifelong.methods.replay.buffer import ReplayBuffer
from lifelong.methods.trained import Trained
from lifelong.settings import component, setting
from lifelong.training.batch import Batch


@dataclass(kw_only=True, eq=False)
class ReplayMethod(Trained):
    """Each row is passed to reservoir sampling once, after its last epoch, which keeps the sample uniform."""

    tags = Trained.tags.replace(stores_rows=True, supports_cuda_graph=True, forgets_without_task_names=False)

    memory_rows: int = setting(2000, "Capacity of the replay buffer, in rows", fixed=True)
    buffer: ReplayBuffer = component(ReplayBuffer)

    def after_step(self) -> None:
        if window := self.context.schedule.get_completed_window(self.context.step):
            batch = self.trainer.data.select(slice(window.start, window.stop))
            self.buffer.add_examples(self.memory_rows, *batch, *self.compute_extra_columns(batch))

    def compute_extra_columns(self, batch: Batch) -> list[Tensor]:
        """Return the values to store with each row, besides its input and target."""
        return []

    def prepare_replay_batch(self, x: Tensor, y: Tensor) -> Batch:
        if len(y) == 1:  # batch normalization needs two rows
            x, y = x.expand(2, *x.shape[1:]), y.repeat(2)
        return self.prepare_batch(Batch(x, y).upload(self.device))

    def sample_replay_columns(self) -> list[Tensor]:
        return self.buffer.sample_batch(self.batch_size, self.trainer.data.x.device)

    def sample_replay_batch(self) -> Batch:
        return self.prepare_replay_batch(*self.sample_replay_columns()[:2])

    def compute_reference_gradient(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the gradient and the loss on `batch`, and leave `self.weights.gradient` unchanged."""
        gradient = self.weights.gradient
        original_gradient = gradient.clone()
        gradient.zero_()
        loss = self.trainer.compute_gradient(self.loss, batch)
        reference_gradient = gradient.clone()
        gradient.copy_(original_gradient)
        return reference_gradient, loss
