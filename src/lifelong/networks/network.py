"""A body and a head as one module."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from lifelong.errors import ConfigError
from lifelong.networks.architectures import Shape
from lifelong.networks.convolution import SafeConvolutionMode, is_narrow_pointwise_kernel
from lifelong.networks.head import Head
from lifelong.networks.winograd import WinogradMode, is_wide_3x3_kernel
from lifelong.runtime.device import cpu_supports


class Network(nn.Module):
    """Maps inputs (rows, *input_shape) to outputs (rows, rotations, classes).

    `feature_count` is the body's output size, found by a forward pass if omitted. `input_scale` multiplies the inputs.
    Setting `compute_dtype` to bfloat16 runs the body, but never the head, under autocast.
    """

    input_scale: Tensor | None

    def __init__(
        self,
        body: nn.Module,
        input_shape: Shape,
        *,
        feature_count: int | None = None,
        input_scale: Tensor | None = None,
        rotation_count: int = 1,
        dropout: float = 0,
    ) -> None:
        super().__init__()
        self.body, self.dropout = body, dropout
        self.compute_dtype = torch.float32
        self.register_buffer("input_scale", input_scale, persistent=False)
        self.weight_dtype = torch.float32 if feature_count else next(body.parameters(), torch.zeros(())).dtype
        try:
            with torch.no_grad():
                feature_count = feature_count or self.eval().compute_features(torch.zeros(2, *input_shape)).shape[1]
        except (RuntimeError, ValueError, AttributeError) as error:
            raise ConfigError(f"`backbone` must map rows of shape {list(input_shape)} to a tensor: {error}") from None
        self.head = Head(feature_count, rotation_count).to(self.weight_dtype)

    def compute_features(self, x: Tensor) -> Tensor:
        """Return the input of the head: (rows, features)."""
        x = x.to(self.weight_dtype) if x.is_floating_point() else x
        if self.input_scale is not None:
            x = x * self.input_scale
        with self._select_cpu_kernels() if x.is_cpu and torch.is_grad_enabled() else nullcontext():
            if self.compute_dtype != torch.bfloat16:
                return self.body(x).flatten(1)
            with torch.autocast(x.device.type, self.compute_dtype):
                return self.body(x).flatten(1).float()

    @contextmanager
    def _select_cpu_kernels(self) -> Iterator[None]:
        """Replace the convolutions that PyTorch computes incorrectly or slowly when it needs their gradients."""
        parameters = list(self.body.parameters())  # on each call, because a subnetwork shrinks them
        with ExitStack() as stack:
            if any(map(is_narrow_pointwise_kernel, parameters)):
                stack.enter_context(SafeConvolutionMode())
            # The sparse products have vectorized kernels only on x86.
            if self.training and cpu_supports("avx2") and any(map(is_wide_3x3_kernel, parameters)):
                stack.enter_context(WinogradMode())
            yield

    def forward(self, x: Tensor, return_features: bool = False) -> Any:
        features = self.compute_features(x)
        outputs = self.head(nn.functional.dropout(features, self.dropout, self.training) if self.dropout else features)
        return (outputs, features) if return_features else outputs
