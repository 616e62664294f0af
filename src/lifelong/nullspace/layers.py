"""Linear and convolutional layers as matrices: output = matrix @ input, with the bias as the last column."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from lifelong.errors import ConfigError

Layer = nn.Linear | nn.Conv2d
BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d
Norm = BatchNorm | nn.LayerNorm | nn.GroupNorm


def get_layer(body: nn.Module, name: str) -> Layer:
    return cast(Layer, body.get_submodule(name))


def find_protected_layers(body: nn.Module, example: Tensor) -> dict[str, Layer]:
    """Return the layers whose updates are projected. Any other trainable module but normalization is an error."""
    layers: dict[str, Layer] = {}
    weight_owners: dict[int, str] = {}
    for name, module in body.named_modules():
        trainable = [weight for weight in module.parameters(recurse=False) if weight.requires_grad]
        if not trainable or isinstance(module, Norm):
            continue
        if type(module) not in (nn.Linear, nn.Conv2d) or getattr(module, "groups", 1) != 1:
            raise _create_layer_error(name, module, "only nn.Linear and ungrouped nn.Conv2d are supported")
        if len(trainable) != len(list(module.parameters())):
            raise _create_layer_error(name, module, "it is partly frozen")
        if any(weight_owners.setdefault(id(weight), name) != name for weight in trainable):
            raise _create_layer_error(name, module, "it shares its weights with another layer")
        layers[name] = get_layer(body, name)
    with record_covariances(layers) as covariances, torch.no_grad():
        body.eval()(example)
    for name in layers.keys() - covariances.keys():
        raise _create_layer_error(name, layers[name], "it is never called, so its inputs cannot be recorded")
    return layers


def _create_layer_error(name: str, module: nn.Module, reason: str) -> ConfigError:
    return ConfigError(f'The layer "{name or "(root)"}" ({type(module).__name__}) cannot be protected: {reason}.')


def to_matrix(weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return (outputs, inputs). A convolution's columns are ordered by (y, x, channel), like channels-last memory."""
    matrix = weight.movedim(1, -1).flatten(1)
    return matrix if bias is None else torch.cat([matrix, bias[:, None]], 1)


def write_matrix(matrix: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """Copy a matrix in the layout of `to_matrix` into `weight` and `bias`."""
    target = weight.movedim(1, -1)
    target.copy_(matrix[:, : weight[0].numel()].reshape(target.shape))
    if bias is not None:
        bias.copy_(matrix[:, -1])


def get_column_indices(layer: Layer, channel_indices: Tensor | None = None) -> Tensor:
    """Return the matrix columns of these input channels (by default all), and that of the bias."""
    size = layer.weight[0].numel()
    columns = torch.arange(size).view(-1, layer.weight.shape[1])
    columns = (columns if channel_indices is None else columns[:, channel_indices]).flatten()
    return columns if layer.bias is None else torch.cat([columns, torch.tensor([size])])


def unfold_inputs(layer: Layer, x: Tensor) -> Tensor:
    """Return every vector that the layer's matrix multiplies: (rows × positions, inputs)."""
    if isinstance(layer, nn.Conv2d):
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        x = pad(x, layer._reversed_padding_repeated_twice, mode).movedim(1, -1)
        for axis, size, stride, dilation in zip((1, 2), layer.kernel_size, layer.stride, layer.dilation, strict=True):
            x = x.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
        x = x.movedim(3, -1)
    x = x.reshape(-1, layer.weight[0].numel()).to(layer.weight.dtype)
    return x if layer.bias is None else pad(x, (0, 1), value=1)


@contextmanager
def record_covariances(layers: Mapping[str, Layer], use_batch_means: bool = False) -> Iterator[dict[str, Tensor]]:
    """Accumulate Σ x xᵀ of each layer's inputs over the forward passes inside the block, in constant memory."""
    covariances: dict[str, Tensor] = {}
    names = {layer: name for name, layer in layers.items()}

    def accumulate(layer: Layer, arguments: tuple[Tensor, ...]) -> None:
        with torch.autocast(arguments[0].device.type, enabled=False):
            x = unfold_inputs(layer, arguments[0].mean(0, keepdim=True) if use_batch_means else arguments[0])
            if names[layer] not in covariances:
                covariances[names[layer]] = x.new_zeros(x.shape[1], x.shape[1])
            covariances[names[layer]].addmm_(x.T, x)

    hooks = [layer.register_forward_pre_hook(accumulate) for layer in layers.values()]
    try:
        yield covariances
    finally:
        for hook in hooks:
            hook.remove()
