"""All trainable parameters as one vector, so that noise, penalties and the optimizer are one operation each."""

import math
from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor, nn

_CUDA_ALIGNMENT = 8  # entries; cuDNN's kernels require parameters at multiples of 16 bytes, also in bfloat16


class FlatParameters:
    """Makes the trainable parameters and their gradients views of two vectors.

    On a GPU, a few unused entries can follow each parameter.

    Attributes:
        parameters: The trainable parameters.
        values: Their values as one vector.
        gradient: Their gradients as one vector.
        gradients: The view of `gradient` for each parameter.
    """

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        alignment = _CUDA_ALIGNMENT if self.parameters[0].is_cuda else 1
        self._segment_sizes = [alignment * math.ceil(parameter.numel() / alignment) for parameter in self.parameters]
        self.values = self.join([parameter.detach() for parameter in self.parameters])
        self.gradient = torch.zeros_like(self.values)
        self.gradients = self.split(self.gradient)
        for parameter, value, gradient in zip(self.parameters, self.split(self.values), self.gradients, strict=True):
            parameter.data, parameter.grad = value, gradient

    @cached_property
    def _sizes(self) -> Tensor:
        return torch.tensor([parameter.numel() for parameter in self.parameters], device=self.values.device)

    def compute_gradient_rms(self) -> Tensor:
        """Return a vector with, for each entry, the root mean square of its parameter's gradient."""
        rms = torch.stack(torch._foreach_norm(self.gradients)) / self._sizes.sqrt()
        return rms.index_select(0, self._parameter_indices)

    @cached_property
    def _parameter_indices(self) -> Tensor:
        sizes = torch.tensor(self._segment_sizes, dtype=torch.int32, device=self.values.device)
        return torch.repeat_interleave(sizes, output_size=len(self.values))

    def split(self, vector: Tensor) -> list[Tensor]:
        """Return a view of `vector` for each parameter, with that parameter's shape and strides."""
        segments = vector.split(self._segment_sizes)
        return [
            segment.as_strided(parameter.shape, parameter.stride())
            for segment, parameter in zip(segments, self.parameters, strict=True)
        ]

    def join(self, tensors: list[Tensor]) -> Tensor:
        """Invert `split`. Tensors that were saved before the head grew are padded with zeros."""
        vector = self.parameters[0].new_zeros(sum(self._segment_sizes))
        for view, tensor in zip(self.split(vector), tensors, strict=True):
            view[tuple(map(slice, tensor.shape))] = tensor
        return vector
