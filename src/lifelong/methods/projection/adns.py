from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import cross_entropy

from lifelong.methods.projection.nscl import NSCL
from lifelong.networks.head import HEAD_KEYS, Snapshot
from lifelong.networks.inference import run_on_device
from lifelong.nullspace.bases import compute_shared_basis
from lifelong.settings import setting
from lifelong.storage.state import checkpointed, transient
from lifelong.training.batch import Batch

_TEMPERATURE = 2.0
_TEACHER_EPOCH_FRACTION = 0.2


@dataclass(kw_only=True, eq=False)
class AdNS(NSCL):
    """NSCL with a shared low-rank null space, a tightening threshold, and self-distillation.

    The paper's linear threshold schedule needs the number of tasks in advance; here it is divided by a factor that
    grows with each task.
    """

    tags = NSCL.tags.replace(paper="Kong 2022")

    overlap: float = setting(0.9, "k₀: dimension of the shared null space, relative to the two it merges", maximum=1)
    tightening: float = setting(0.05, "Increase of the threshold's divisor per task")
    distillation: float = setting(1.0, "Weight of the soft targets from a head trained on the frozen body")

    teacher: Snapshot | None = checkpointed()
    _task_classes: Tensor = transient()

    def get_stages(self) -> list[Callable[[], None]]:
        return [self.before_task, self.train_teacher, self.train, self.after_task]

    def train_teacher(self) -> None:
        def compute_head_loss(batch: Batch) -> Tensor:
            features = run_on_device(self.network, batch.x, {})[1]
            return self.compute_output_loss(self.network.head(features)[:, 0], batch.y)

        if self.projector.bases and self.distillation:
            self.teacher = self.teacher or self.take_snapshot()  # the body as it is before weight decay changes it
            self.trainer.fit(self.network, self, compute_head_loss, _TEACHER_EPOCH_FRACTION)
            trained = self.take_snapshot()
            self.teacher = self.teacher | {key: trained[key] for key in HEAD_KEYS}
            self.network.load_state_dict(self.teacher)

    def before_steps(self) -> None:
        super().before_steps()
        self._task_classes = (self.class_task_ids == self.increment.task_id).nonzero()[:, 0].to(self.device)
        self.teacher = self.teacher and {key: tensor.to(self.device) for key, tensor in self.teacher.items()}

    def loss(self, batch: Batch) -> Tensor:
        if not self.teacher:
            return super().loss(batch)
        teacher_outputs = run_on_device(self.network, batch.x, self.teacher)[0][:, 0]
        outputs = self.network(batch.x)[:, 0]
        loss = self.compute_output_loss(outputs, batch.y)
        student, teacher = (logits.index_select(1, self._task_classes) for logits in (outputs, teacher_outputs))
        return loss + self.distillation * cross_entropy(student / _TEMPERATURE, (teacher / _TEMPERATURE).softmax(1))

    def compute_basis(self, name: str, covariance: Tensor) -> Tensor:
        projector = self.projector
        strictness = 1 + self.tightening * len(projector.ranks)
        basis = projector.compute_basis(projector.accumulate_covariance(name, covariance), strictness)
        return compute_shared_basis(projector.bases[name], basis, self.overlap) if projector.ranks else basis
