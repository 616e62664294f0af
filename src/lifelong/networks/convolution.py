"""Workaround for a buffer overflow in oneDNN's weight gradient of strided 1x1 convolutions.

For channels-last tensors, oneDNN copies the strided input to a workspace that it allocates by the channel count and
indexes by the SIMD block size. With fewer channels than one block it writes past the end, which causes a
segmentation fault, a deadlock or wrong gradients. The code path for contiguous tensors is not affected.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_MAX_SIMD_BLOCK_SIZE = 16  # float32 channels: 8 with AVX2, 16 with AVX-512
_CONVOLUTIONS = (torch.conv2d, torch.conv3d, torch.conv_transpose2d, torch.conv_transpose3d)
_LEADING_PARAMETERS = ("input", "weight", "bias", "stride")  # common to all of _CONVOLUTIONS


def is_narrow_pointwise_kernel(weight: Tensor) -> bool:
    """Return whether `weight` is a 1x1 or 1x1x1 kernel with fewer channels than a SIMD block."""
    return weight.ndim > 3 and weight.shape[2:].numel() == 1 and weight.shape[1] < _MAX_SIMD_BLOCK_SIZE


class SafeConvolutionMode(TorchFunctionMode):
    """Run the affected convolutions on contiguous copies of their input and weight.

    A function mode also intercepts functional calls in a user's module, and leaves the module tree unchanged.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _CONVOLUTIONS:
            arguments = dict(zip(_LEADING_PARAMETERS, args, strict=False)) | kwargs
            stride = arguments.get("stride", 1)
            max_stride = max(stride) if isinstance(stride, Sequence) else stride
            if max_stride > 1 and is_narrow_pointwise_kernel(arguments["weight"]):
                # A channels-last 1x1 kernel also counts as contiguous, so contiguous() would keep its strides.
                for name in ("input", "weight"):
                    arguments[name] = arguments[name].clone(memory_format=torch.contiguous_format)
                leading_arguments = [arguments.pop(name) for name in _LEADING_PARAMETERS[: len(args)]]
                return func(*leading_arguments, *args[len(_LEADING_PARAMETERS) :], **arguments)
        return func(*args, **kwargs)
