from dataclasses import dataclass

import torch
from torch import Tensor

from lifelong.methods.replay.base import ReplayMethod
from lifelong.settings import setting
from lifelong.training.batch import Batch, concatenate_batches


@dataclass(kw_only=True, eq=False)
class DERPlusPlus(ReplayMethod):
    """Replay stored rows, and match the logits that were stored with them.

    Logits are stored after a row's last epoch, not during training. A class that is added later gets the row's lowest
    stored logit.
    """

    tags = ReplayMethod.tags.replace(paper="Buzzega 2020")

    alpha: float = setting(0.1, "Weight of the squared error to the stored logits")
    beta: float = setting(0.5, "Weight of the loss on the stored labels")

    def compute_extra_columns(self, batch: Batch) -> list[Tensor]:
        return [self.run_network(batch.x)[0][:, 0]]

    def before_task(self) -> None:
        super().before_task()
        if self.buffer.columns:
            logits = self.buffer.columns[2]
            padding = logits.amin(1, keepdim=True).expand(-1, len(self.class_task_ids) - logits.shape[1])
            self.buffer.columns[2] = torch.cat([logits, padding], 1)

    def loss(self, batch: Batch) -> Tensor:
        if not len(self.buffer):
            return super().loss(batch)
        x, y, stored_logits = self.sample_replay_columns()
        batches = batch, self.prepare_replay_batch(x, y), self.sample_replay_batch()
        outputs = self.network(concatenate_batches(*batches).x)[:, 0].split([len(part.y) for part in batches])
        logit_loss = (outputs[1] - stored_logits.to(self.device)).square().mean()
        replay_loss = self.compute_output_loss(outputs[2], batches[2].y)
        return self.compute_output_loss(outputs[0], batch.y) + self.alpha * logit_loss + self.beta * replay_loss
