from dataclasses import dataclass

from torch import Tensor

from lifelong.methods.replay.base import ReplayMethod
from lifelong.training.batch import Batch, concatenate_batches


@dataclass(kw_only=True, eq=False)
class ExperienceReplay(ReplayMethod):
    """Add a batch from the replay buffer to each training batch."""

    tags = ReplayMethod.tags.replace(paper="Chaudhry 2019", supports_generation=True)

    def before_task(self) -> None:
        """Initialize new outputs randomly. Zero weights pass no gradient to the body, so old classes would dominate."""
        old_class_count = self.network.head.class_count
        super().before_task()
        new_weights = self.network.head.weight.data[:, old_class_count:]
        new_weights.uniform_(-1, 1).div_(new_weights.shape[2] ** 0.5)

    def backward(self, batch: Batch) -> Tensor:
        return super().backward(concatenate_batches(batch, self.sample_replay_batch()) if len(self.buffer) else batch)
