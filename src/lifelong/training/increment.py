"""The unit of learning that a method receives."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from lifelong.runtime.distributed import ProcessGroup
from lifelong.storage.state import Tree
from lifelong.training.batch import Batch, concatenate_batches
from lifelong.training.context import StepCallback


@dataclass(kw_only=True)
class Increment:
    """The rows of one `learn` call, or of one task in it."""

    iterate_batches: Callable[[int], Iterator[Batch]]  # encodes one chunk at a time, from the given chunk index
    row_count: int
    index: int  # the number of earlier increments
    task_id: int  # 0 if the model has no task names
    class_task_ids: list[int]  # the task of every class so far, or -1 for a removed class
    is_stream: bool = False  # the rows are ordered, and may span several tasks
    process_group: ProcessGroup = ProcessGroup()
    callbacks: Sequence[StepCallback] = ()
    resume_position: Tree = None  # what an interrupted run last passed to `save_checkpoint`
    is_checkpoint_due: Callable[[], bool] = lambda: False
    save_checkpoint: Callable[[Tree], None] = lambda position: None  # saves the method's state with a position

    @cached_property
    def data(self) -> Batch:
        """All rows, in CPU memory."""
        return concatenate_batches(*self.iterate_batches(0))
