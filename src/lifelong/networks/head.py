"""The output layer, which grows as classes are added."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

type Snapshot = dict[str, Tensor]
"""A copy of a network's state dict: its weights and normalization statistics."""

HEAD_KEYS = ("head.weight", "head.bias")  # in a snapshot; dimension 1 of both is the class index


class Head(nn.Module):
    """A linear layer from (rows, features) to (rows, rotations, classes)."""

    def __init__(self, feature_count: int, rotation_count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(rotation_count, 0, feature_count))
        self.bias = nn.Parameter(torch.zeros(rotation_count, 0))
        self.register_load_state_dict_pre_hook(_resize_before_loading)

    @property
    def class_count(self) -> int:
        return self.bias.shape[1]

    def resize(self, class_count: int) -> None:
        """Truncate the outputs, or add outputs with zero weights."""
        added_count = class_count - self.class_count
        self.weight = nn.Parameter(pad(self.weight.detach(), (0, 0, 0, added_count)))
        self.bias = nn.Parameter(pad(self.bias.detach(), (0, added_count)))

    def forward(self, features: Tensor) -> Tensor:
        return linear(features, self.weight.flatten(0, 1), self.bias.flatten()).unflatten(1, self.bias.shape)


def _resize_before_loading(head: Head, state: Snapshot, prefix: str, *_: object) -> None:
    head.resize(state[f"{prefix}bias"].shape[1])


def zero_class_weights(snapshot: Snapshot, class_index: int) -> Snapshot:
    """Return `snapshot` with the head weights of one class set to zero."""
    if class_index >= snapshot["head.bias"].shape[1]:
        return snapshot
    return snapshot | {key: snapshot[key].index_fill(1, torch.tensor(class_index), 0) for key in HEAD_KEYS}
