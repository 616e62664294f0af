"""3x3 convolution by Winograd's minimal filtering algorithm F(4x4, 3x3) (Lavin and Gray, 2016).

A 4x4 tile of the output takes 36 multiplications per pair of channels instead of 144. PyTorch's CPU kernels use the
direct algorithm. Here the tiling, the padding and the transform of the activations are one sparse matrix, and the
remaining work is a batch of 36 dense matrix products.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag
from torch.nn.grad import conv2d_input, conv2d_weight
from torch.overrides import TorchFunctionMode

_TILE_SIZE, _POINT_COUNT = 4, 6  # along one axis
_CHUNK_TILE_COUNT = 256  # so that the transformed activations stay in the cache
_MIN_TILE_COUNT = 32  # with fewer, transforming the weight costs more than it saves
_MIN_CHANNEL_COUNT = 80  # harmonic mean of inputs and outputs; with fewer, transforming the activations does
_MAX_IMAGE_TILE_COUNT = 64  # an image's matrix is built as a dense one, whose size is quadratic in this
_MIN_TILE_FILL = 0.75  # the fraction of the tiles' area that is inside the image
_SUPPORTED_GEOMETRY = ((1, 1), (1, 1), (1, 1), 1)  # stride, padding, dilation and groups

# For the interpolation points 0, 1, -1, 2, -2 and infinity. Each has one row per point.
_INPUT_TRANSFORM = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_WEIGHT_TRANSFORM = (
    (1 / 4, 0, 0),
    (-1 / 6, -1 / 6, -1 / 6),
    (-1 / 6, 1 / 6, -1 / 6),
    (1 / 24, 1 / 12, 1 / 6),
    (1 / 24, -1 / 12, 1 / 6),
    (0, 0, 1),
)
_OUTPUT_TRANSFORM = ((1, 0, 0, 0), (1, 1, 1, 1), (1, -1, 1, -1), (1, 2, 4, 8), (1, -2, 4, -8), (0, 0, 0, 1))
_WEIGHT_MATRIX = torch.kron(*[torch.tensor(_WEIGHT_TRANSFORM, dtype=torch.float32, device="cpu")] * 2)  # (36, 9)

type Transform = tuple[tuple[float, ...], ...]


class CSRMatrix(NamedTuple):
    row_offsets: Tensor
    column_indices: Tensor
    values: Tensor

    def multiply(self, dense: Tensor) -> Tensor:
        """Return the product with `dense` as a matrix (-1, channels). `torch.sparse.mm` is slower."""
        return embedding_bag(
            self.column_indices,
            dense.detach().flatten(0, -2).contiguous(),
            self.row_offsets,
            mode="sum",
            per_sample_weights=self.values,
            include_last_offset=True,
        )


def _convert_to_csr(rows: Tensor, columns: Tensor, values: Tensor, row_count: int) -> CSRMatrix:
    sorted_rows, order = rows.sort(stable=True)
    row_offsets = torch.searchsorted(sorted_rows, torch.arange(row_count + 1), out_int32=True)
    return CSRMatrix(row_offsets, columns[order].int(), values[order])


def _build_axis_matrix(transform: Transform, size: int) -> Tensor:
    """Return the transform of every tile along an axis of `size` pixels: (points, tiles, pixels)."""
    tile_count, window_size = math.ceil(size / _TILE_SIZE), len(transform[0])
    matrix = torch.zeros(_POINT_COUNT, tile_count, tile_count * _TILE_SIZE + 2, dtype=torch.float32)
    for tile in range(tile_count):
        matrix[:, tile].narrow(1, tile * _TILE_SIZE, window_size).copy_(torch.tensor(transform))
    return matrix.narrow(2, (window_size - _TILE_SIZE) // 2, size)  # drops the columns of the zero padding


@lru_cache(maxsize=64)
def _build_tile_matrices(
    transform: Transform, image_count: int, height: int, width: int
) -> tuple[CSRMatrix, CSRMatrix]:
    """Return the matrix from (images, height, width) to (36 points, images, tiles), and its transpose."""
    vertical, horizontal = _build_axis_matrix(transform, height), _build_axis_matrix(transform, width)
    image_matrix = torch.kron(vertical, horizontal)  # (36 points, tiles, pixels)
    point_count, tile_count, pixel_count = image_matrix.shape
    points, tiles, pixels = image_matrix.nonzero(as_tuple=True)
    images = torch.arange(image_count)[:, None]
    rows = ((points * image_count + images) * tile_count + tiles).flatten()
    columns = (images * pixel_count + pixels).flatten()
    values = image_matrix[points, tiles, pixels].repeat(image_count)
    return (
        _convert_to_csr(rows, columns, values, point_count * image_count * tile_count),
        _convert_to_csr(columns, rows, values, image_count * pixel_count),
    )


def _count_tiles(height: int, width: int) -> int:
    return math.ceil(height / _TILE_SIZE) * math.ceil(width / _TILE_SIZE)


def is_wide_3x3_kernel(weight: Tensor) -> bool:
    """Return whether `weight` is a float32 3x3 kernel with enough channels for this algorithm to be faster."""
    if weight.shape[2:] != (3, 3) or weight.dtype != torch.float32:
        return False
    out_channels, in_channels = weight.shape[:2]
    return 2 * in_channels * out_channels >= _MIN_CHANNEL_COUNT * (in_channels + out_channels)


def _is_efficiently_tiled(x: Tensor) -> bool:
    """Return whether the images `x` have enough tiles in total, few enough each, and little padding in them."""
    image_count, _, height, width = x.shape
    tile_count = _count_tiles(height, width)
    is_filled = height * width >= _MIN_TILE_FILL * tile_count * _TILE_SIZE**2
    return is_filled and tile_count <= _MAX_IMAGE_TILE_COUNT and image_count * tile_count >= _MIN_TILE_COUNT


def _split_images(x: Tensor) -> tuple[Tensor, ...]:
    """Return views (images, height, width, channels) of consecutive chunks of `x`."""
    return x.permute(0, 2, 3, 1).split(max(1, _CHUNK_TILE_COUNT // _count_tiles(*x.shape[2:])))


def _transform_tiles(transform: Transform, images: Tensor) -> Tensor:
    """Map (images, height, width, channels) to (36 points, all tiles, channels)."""
    matrix, _ = _build_tile_matrices(transform, *images.shape[:3])
    return matrix.multiply(images).view(_POINT_COUNT**2, -1, images.shape[3])


def _write_images(transform: Transform, tiles: Tensor, images: Tensor) -> None:
    """Apply the transpose of `_transform_tiles` to `tiles`, and write the result to `images`."""
    _, transpose = _build_tile_matrices(transform, *images.shape[:3])
    images.copy_(transpose.multiply(tiles).view(images.shape))


def _allocate_images(x: Tensor, channel_count: int) -> Tensor:
    return torch.empty((len(x), channel_count, *x.shape[2:]), dtype=x.dtype, memory_format=torch.channels_last)


class WinogradConvolution(torch.autograd.Function):
    """`conv2d(x, weight, padding=1)`, in channels-last format."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        kernels = (_WEIGHT_MATRIX @ weight.permute(0, 2, 3, 1).flatten(1, 2)).transpose(0, 1)  # (36, outputs, inputs)
        context.save_for_backward(x, weight, kernels)
        output = _allocate_images(x, len(weight))
        for inputs, outputs in zip(_split_images(x), _split_images(output), strict=True):
            _write_images(_OUTPUT_TRANSFORM, _transform_tiles(_INPUT_TRANSFORM, inputs) @ kernels.mT, outputs)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        x, weight, kernels = context.saved_tensors
        if torch.is_grad_enabled():  # `create_graph=True` needs differentiable operations
            x_gradient = conv2d_input(x.shape, weight, gradient, padding=1)
            return x_gradient, conv2d_weight(x, weight.shape, gradient, padding=1)
        x_gradient, kernel_gradient = _allocate_images(x, x.shape[1]), kernels.new_empty(kernels.shape)
        chunks = zip(*map(_split_images, (x, gradient, x_gradient)), strict=True)
        for index, (inputs, output_gradients, input_gradients) in enumerate(chunks):
            tiles = _transform_tiles(_OUTPUT_TRANSFORM, output_gradients)
            # For the first chunk, `beta=0` overwrites the uninitialized values.
            kernel_gradient.baddbmm_(tiles.mT, _transform_tiles(_INPUT_TRANSFORM, inputs), beta=min(index, 1))
            _write_images(_INPUT_TRANSFORM, tiles @ kernels, input_gradients)
        weight_gradient = _WEIGHT_MATRIX.T @ kernel_gradient.transpose(0, 1)
        return x_gradient, weight_gradient.unflatten(1, (3, 3)).permute(0, 3, 1, 2)


class WinogradMode(TorchFunctionMode):
    """Run the `nn.Conv2d` layers for which it is faster with `WinogradConvolution`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.conv2d and args[3:] == _SUPPORTED_GEOMETRY and not torch.is_autocast_enabled("cpu"):
            x, weight, bias = args[:3]
            # A module with contiguous weights can rely on a contiguous result.
            is_channels_last = weight.is_contiguous(memory_format=torch.channels_last)
            if is_channels_last and is_wide_3x3_kernel(weight) and x.ndim == 4 and _is_efficiently_tiled(x):
                output = WinogradConvolution.apply(x, weight)
                return output if bias is None else output + bias[:, None, None]
        return func(*args, **kwargs or {})
