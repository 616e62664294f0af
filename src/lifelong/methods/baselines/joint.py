from dataclasses import dataclass

from lifelong.methods.replay.buffer import ReplayBuffer
from lifelong.methods.trained import Trained
from lifelong.settings import component
from lifelong.training.batch import Batch
from lifelong.training.increment import Increment


@dataclass(kw_only=True, eq=False)
class Joint(Trained):
    """Store every row, and train on all of them in each increment. The class-incremental upper-bound baseline."""

    tags = Trained.tags.replace(
        stores_rows=True,
        supports_cuda_graph=True,
        supports_streaming=False,
        supports_generation=True,
        forgets_without_task_names=False,
    )

    buffer: ReplayBuffer = component(ReplayBuffer)

    def get_training_data(self, increment: Increment) -> Batch:
        if not increment.resume_position:  # the rows of a resumed increment are already in the buffer
            self.buffer.add_examples(len(self.buffer) + increment.row_count, *increment.data)
        return Batch(*self.buffer.columns)
