"""A physically smaller copy of a network, with only its active channels."""

import copy

import torch
from torch import Tensor

from lifelong.networks.head import Snapshot
from lifelong.networks.network import Network
from lifelong.nullspace.channels import ChannelGroup


class Subnetwork:
    """A copy of `parent` without the inactive channels of the removable `groups`. `snapshot` overrides its weights."""

    def __init__(self, parent: Network, groups: list[ChannelGroup], snapshot: Snapshot | None = None) -> None:
        self.parent, self.network = parent, copy.deepcopy(parent)
        if snapshot:
            self.network.load_state_dict(snapshot, strict=False)
        active_channels = [(group, group.get_active_mask(self.network.body).nonzero()[:, 0]) for group in groups]
        self.output_channels = {
            name: indices for group, indices in active_channels for name in group.producers + group.norms
        }
        self.input_channels = {name: indices for group, indices in active_channels for name in group.consumers}
        self._feature_indices = next((indices for group, indices in active_channels if group.is_output), None)
        for key, tensor in self.network.state_dict(keep_vars=True).items():
            if (index := self._get_parent_index(key, tensor)) is not None:
                memory_format = torch.channels_last if tensor.ndim == 4 else torch.contiguous_format
                tensor.data, tensor.grad = tensor.data[index].contiguous(memory_format=memory_format), None

    def _get_parent_index(self, key: str, tensor: Tensor) -> tuple[Tensor | slice, ...] | None:
        """Return the index that selects this network's tensor from the parent's, or None if they are equal."""
        if key == "head.weight" and self._feature_indices is not None:
            return slice(None), slice(None), self._feature_indices
        layer_name = key.removeprefix("body.").rpartition(".")[0]
        outputs = self.output_channels.get(layer_name) if tensor.ndim and key.startswith("body.") else None
        inputs = self.input_channels.get(layer_name) if tensor.ndim > 1 and key.startswith("body.") else None
        if inputs is None:
            return None if outputs is None else (outputs,)
        return slice(None) if outputs is None else outputs[:, None], inputs

    def write_back(self) -> None:
        """Copy this network's weights and statistics into the parent."""
        state = self.network.state_dict()
        for key, tensor in self.parent.state_dict().items():
            tensor[self._get_parent_index(key, tensor) or ...] = state[key]

    def expand_features(self, features: Tensor) -> Tensor:
        """Convert this network's features into the parent's, which are zero in the inactive channels."""
        if self._feature_indices is None:
            return features
        expanded = features.new_zeros(len(features), self.parent.head.weight.shape[2])
        return expanded.index_copy_(1, self._feature_indices, features)
