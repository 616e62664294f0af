"""The built-in network bodies."""

import copy
import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import relu

from lifelong.errors import ConfigError

CUSTOM_NETWORK = "own"  # the saved name of a module that the user supplies

_CIFAR_PIXEL_MEAN, _CIFAR_PIXEL_STD = 0.478, 0.266  # over all channels

type Shape = tuple[int, ...]


def build_mlp(input_shape: Shape, width: int | None, depth: int = 2, batch_norm: bool = False) -> nn.Module:
    """Build a multilayer perceptron with `depth` hidden layers."""
    width = width or 256
    layers: list[nn.Module] = [nn.Flatten()]
    for in_features in [math.prod(input_shape)] + [width] * (depth - 1):
        layers += [nn.Linear(in_features, width), *([nn.BatchNorm1d(width)] if batch_norm else []), nn.ReLU()]
    return nn.Sequential(*layers)


def _build_conv_norm(in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, (kernel_size - 1) // 2, bias=False)
    return [convolution, nn.BatchNorm2d(out_channels)]


def build_cnn(input_shape: Shape, width: int | None) -> nn.Module:
    """Build six convolutions. The first is strided, because full-resolution layers are memory-bound on a CPU."""
    width = width or 64
    layers = [*_build_conv_norm(input_shape[0], width, 4, 2), nn.ReLU(inplace=True)]
    for in_multiple, out_multiple in ((1, 1), (1, 2), (2, 2), (2, 4), (4, 4)):
        if in_multiple < out_multiple:
            layers.append(nn.MaxPool2d(2, ceil_mode=True))
        layers += [*_build_conv_norm(in_multiple * width, out_multiple * width), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1))


class BasicBlock(nn.Module):
    """The residual block of ResNet-18."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        first = _build_conv_norm(in_channels, out_channels, stride=stride)
        second = _build_conv_norm(out_channels, out_channels)
        self.branch = nn.Sequential(*first, nn.ReLU(inplace=True), *second)
        self.shortcut = nn.Sequential(*_build_conv_norm(in_channels, out_channels, 1, stride) if stride > 1 else [])

    def forward(self, x: Tensor) -> Tensor:
        return relu(self.branch(x) + self.shortcut(x), inplace=True)


class PreActivationBlock(nn.Module):
    """The residual block of pre-activation ResNet-18. With `raw_shortcut`, the projection skips the activation."""

    def __init__(self, in_channels: int, out_channels: int, stride: int, raw_shortcut: bool = False) -> None:
        super().__init__()
        self.raw_shortcut = raw_shortcut
        self.activate = nn.Sequential(nn.BatchNorm2d(in_channels), nn.ReLU(inplace=True))
        second, _ = _build_conv_norm(out_channels, out_channels)
        first = _build_conv_norm(in_channels, out_channels, stride=stride)
        self.branch = nn.Sequential(*first, nn.ReLU(inplace=True), second)
        self.shortcut = _build_conv_norm(in_channels, out_channels, 1, stride)[0] if stride > 1 else None

    def forward(self, x: Tensor) -> Tensor:
        activated = self.activate(x)
        if self.shortcut is None:
            return self.branch(activated) + x
        return self.branch(activated) + self.shortcut(x if self.raw_shortcut else activated)


class PixelStandardization(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return (x - _CIFAR_PIXEL_MEAN) / _CIFAR_PIXEL_STD


def build_resnet18(
    input_shape: Shape, width: int | None, block: Callable[[int, int, int], nn.Module] = BasicBlock
) -> nn.Module:
    """Build the ResNet-18 variant for small images: a 3x3 first convolution with no pooling after it."""
    channels, pre_activation = width or 64, block is not BasicBlock
    convolution, norm = _build_conv_norm(input_shape[0], channels)
    layers = [convolution] if pre_activation else [convolution, norm, nn.ReLU(inplace=True)]
    for stride in (1, 2, 2, 2):
        layers += [block(channels, channels * stride, stride), block(channels * stride, channels * stride, 1)]
        channels *= stride
    if pre_activation:
        layers += [nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1))


def build_released_resnet18(input_shape: Shape, width: int | None) -> nn.Module:
    """Build the network of the program that LRFR's authors released."""
    block = partial(PreActivationBlock, raw_shortcut=True)
    return nn.Sequential(PixelStandardization(), build_resnet18(input_shape, width, block))


ARCHITECTURES: dict[str, Callable[[Shape, int | None], nn.Module]] = {
    "linear": lambda input_shape, width: nn.Flatten(),
    "mlp": build_mlp,
    "cnn": build_cnn,
    "resnet18": build_resnet18,
    "preact18": partial(build_resnet18, block=PreActivationBlock),
    "released18": build_released_resnet18,
}


def build_body(
    name: str, module: nn.Module | None, input_shape: Shape, width: int | None, batch_norm: bool
) -> nn.Module:
    """Build a named architecture, a copy of the custom `module`, or for "" one hidden layer over frozen features."""
    if module is not None and name == CUSTOM_NETWORK:
        return copy.deepcopy(module).cpu()
    if name in ("", "mlp"):
        return build_mlp(input_shape, width, 2 if name else 1, batch_norm)
    if name != "linear" and len(input_shape) != 3:
        raise ConfigError(f'The backbone "{name}" requires images. For this data, use `backbone="mlp"`.')
    return ARCHITECTURES[name](input_shape, width).to(memory_format=torch.channels_last)
