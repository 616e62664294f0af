"""Dependency analysis: which layers produce, normalize and consume the same channels."""

import operator
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor, fx, nn
from torch.fx.passes.shape_prop import ShapeProp

from lifelong.nullspace.layers import BatchNorm, Layer

# Each of these operates on every channel separately, and maps a channel of zeros to zeros.
_CHANNELWISE_MODULES = (
    *(nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Identity, nn.Dropout, nn.Flatten),
    *(nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d),
)
_CHANNELWISE_FUNCTIONS = (torch.relu, nn.functional.relu, torch.flatten, "relu", "flatten")
_ADDITIONS = (operator.add, torch.add)


@dataclass(eq=False)
class ChannelGroup:
    """Layers, by name, whose channels must be pruned together, such as the two operands of a residual sum."""

    producers: list[str] = field(default_factory=list)
    norms: list[str] = field(default_factory=list)
    consumers: list[str] = field(default_factory=list)
    is_output: bool = False  # the channels are the body's output
    is_removable: bool = True  # removing a channel is equivalent to zeroing it

    def get_norms(self, body: nn.Module) -> list[BatchNorm]:
        return [cast(BatchNorm, body.get_submodule(name)) for name in self.norms]

    def get_active_mask(self, body: nn.Module) -> Tensor:
        """Return which channels have a nonzero scale in any of the normalization layers, on the CPU."""
        return torch.stack([norm.weight != 0 for norm in self.get_norms(body)]).any(0).cpu()


def find_channel_groups(body: nn.Module, example: Tensor, branches_only: bool = False) -> list[ChannelGroup]:
    """Trace `body`, and return every group of channels that a batch normalization layer can mask.

    With `branches_only`, a normalization layer that reads a residual stream masks only its own branch, and the body's
    output is in no group.
    """
    modules = dict(body.named_modules())
    norms = [name for name, module in modules.items() if isinstance(module, BatchNorm) and module.affine]
    try:
        traced = fx.symbolic_trace(body.eval())
        ShapeProp(traced).propagate(example)
    except Exception:  # a user's forward can raise anything on symbolic inputs
        return [ChannelGroup(norms=[name], is_removable=False) for name in norms]
    groups: dict[fx.Node, ChannelGroup] = {}
    is_masked: dict[fx.Node, bool] = {}  # whether a pruned channel is zero at this node
    module_calls = [node.target for node in traced.graph.nodes if node.op == "call_module"]
    for node in traced.graph.nodes:
        module = modules[node.target] if node.op == "call_module" else None
        inputs = node.all_input_nodes
        shapes = [getattr(value.meta.get("tensor_meta"), "shape", ()) for value in (node, *inputs)]
        has_same_channels = len({shape[1:2] for shape in shapes}) == 1
        is_single_call = module_calls.count(node.target) == 1
        is_channelwise = isinstance(module, _CHANNELWISE_MODULES) or node.target in _CHANNELWISE_FUNCTIONS
        if (
            isinstance(module, Layer)
            and is_single_call
            and module.weight.requires_grad
            and len(shapes[0]) == module.weight.ndim
        ):
            groups[inputs[0]].consumers.append(node.target)
            groups[inputs[0]].is_removable &= is_masked[inputs[0]]
            groups[node], is_masked[node] = ChannelGroup(producers=[node.target]), False
        elif module is not None and node.target in norms and is_single_call:
            reads_residual_stream = len(inputs[0].users) > 1 or inputs[0].target in _ADDITIONS
            is_separate = branches_only and reads_residual_stream
            groups[node], is_masked[node] = ChannelGroup(is_removable=False) if is_separate else groups[inputs[0]], True
            groups[node].norms.append(node.target)
        elif has_same_channels and len(inputs) == 1 and is_channelwise:
            groups[node], is_masked[node] = groups[inputs[0]], is_masked[inputs[0]]
        elif has_same_channels and len(inputs) == 2 and node.target in _ADDITIONS:
            groups[node], is_masked[node] = _merge_groups(groups, *inputs), all(map(is_masked.__getitem__, inputs))
        elif node.op == "output" and len(inputs) == 1 and shapes[1][2:] in ((), (1, 1)):
            groups[inputs[0]].is_output = True
            groups[inputs[0]].is_removable &= is_masked[inputs[0]]
        else:
            for input_node in inputs:
                groups[input_node].is_removable = False
            groups[node], is_masked[node] = ChannelGroup(is_removable=False), False
    return [
        group for group in dict.fromkeys(groups.values()) if group.norms and not (branches_only and group.is_output)
    ]


def _merge_groups(groups: dict[fx.Node, ChannelGroup], left: fx.Node, right: fx.Node) -> ChannelGroup:
    target, source = groups[left], groups[right]
    if target is not source:
        target.producers += source.producers
        target.norms += source.norms
        target.consumers += source.consumers
        target.is_removable &= source.is_removable
        groups.update({node: target for node, group in groups.items() if group is source})
    return target
