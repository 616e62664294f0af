"""Augmentation of a batch of square images (rows, channels, size, size), computed on the images' device."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, pad

# The parameters of `distort_images`. Lengths are fractions of the image size.
_CROP_SIZE_RANGE = (0.6, 1.05)
_MAX_LOG_ASPECT = 0.14
_MAX_OVERHANG = 0.1
_MAX_COLOR_CHANGE = 0.3  # of brightness, contrast and saturation
_GRAYSCALE_PROBABILITY = 0.05
_CUTOUT_SIZE, _CUTOUT_PROBABILITY = 0.4, 0.5


def _gather_pixels(images: Tensor, source_indices: Tensor) -> Tensor:
    """Rearrange the pixels of each image. `source_indices` (rows, height, width) index the flattened image."""
    row_count, channel_count, size, _ = images.shape
    offsets = torch.arange(row_count, device=images.device)[:, None, None] * size**2
    pixels = images.permute(0, 2, 3, 1).reshape(-1, channel_count).index_select(0, (source_indices + offsets).flatten())
    return pixels.view(*source_indices.shape, channel_count).permute(0, 3, 1, 2)


def shift_images(images: Tensor, mirror: bool) -> Tensor:
    """Translate each image by up to an eighth of its size, with reflection padding. `mirror` also flips half."""
    row_count, size, device = len(images), images.shape[2], images.device
    offsets = torch.randint(-(size // 8), size // 8 + 1, (2, row_count, 1), device=device)
    ys, xs = size - 1 - (size - 1 - (torch.arange(size, device=device) + offsets).abs()).abs()
    if mirror:
        xs = torch.where(torch.rand(row_count, 1, device=device) < 0.5, xs, xs.flip(1))
    return _gather_pixels(images, ys[:, :, None] * size + xs[:, None, :])


def crop_padded_images(images: Tensor) -> Tensor:
    """Translate and flip like `shift_images`, but fill the border with black."""
    row_count, size, device = len(images), images.shape[2], images.device
    margin = size // 8
    ys, xs = torch.arange(size, device=device) + torch.randint(2 * margin + 1, (2, row_count, 1), device=device)
    xs = torch.where(torch.rand(row_count, 1, device=device) < 0.5, xs, xs.flip(1))
    return _gather_pixels(pad(images, [margin] * 4), ys[:, :, None] * (size + 2 * margin) + xs[:, None, :])


def _sample_uniform(low: float, high: float, *shape: int, like: Tensor) -> Tensor:
    return torch.empty(shape, device=like.device).uniform_(low, high)


def _crop_and_flip(images: Tensor) -> Tensor:
    """Resample a random rectangle of each float image to the full size, and mirror half of them."""
    row_count, size = len(images), images.shape[2]
    sample = partial(_sample_uniform, like=images)
    scales = sample(*_CROP_SIZE_RANGE, row_count, 1) * sample(-_MAX_LOG_ASPECT, _MAX_LOG_ASPECT, 2, row_count, 1).exp()
    centers = sample(-1, 1, 2, row_count, 1) * ((1 - scales).clamp(min=0) + 2 * _MAX_OVERHANG)
    xs, ys = centers + scales * torch.linspace(1 / size - 1, 1 - 1 / size, size, device=images.device)
    xs = torch.where(sample(0, 1, row_count, 1) < 0.5, xs, xs.flip(1))
    grid = torch.stack(torch.broadcast_tensors(xs[:, None, :], ys[:, :, None]), 3)
    return grid_sample(images, grid, padding_mode="reflection", align_corners=False)


def _jitter_colors(images: Tensor) -> Tensor:
    factors = _sample_uniform(1 - _MAX_COLOR_CHANGE, 1 + _MAX_COLOR_CHANGE, 3, len(images), 1, 1, 1, like=images)
    brightness, contrast, saturation = factors
    saturation = saturation * (torch.rand_like(saturation) >= _GRAYSCALE_PROBABILITY)
    images = images.mean(1, keepdim=True).lerp(images, saturation)
    return (images.mean((1, 2, 3), keepdim=True).lerp(images, contrast) * brightness).clamp(0, 1)


def _cut_out(images: Tensor) -> Tensor:
    """Fill a random square of some images with gray."""
    row_count, size, device = len(images), images.shape[2], images.device
    distances = (torch.linspace(0, 1, size, device=device) - torch.rand(2, row_count, 1, device=device)).abs()
    in_ys, in_xs = (distances < _CUTOUT_SIZE / 2) & (torch.rand(row_count, 1, device=device) < _CUTOUT_PROBABILITY)
    return torch.where(in_ys[:, None, :, None] & in_xs[:, None, None, :], 0.5, images)


def distort_images(images: Tensor) -> Tensor:
    """Apply a resized crop, a flip, color jitter and cutout to uint8 images. Return floats from 0 to 1."""
    return _cut_out(_jitter_colors(_crop_and_flip(images / 255))).contiguous(memory_format=torch.channels_last)


AUGMENTATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda images: images,
    "shift": partial(shift_images, mirror=False),
    "mirror": partial(shift_images, mirror=True),
    "crop": crop_padded_images,
    "strong": distort_images,
}


def rotate_images(images: Tensor, quarter_turns: int) -> Tensor:
    """Rotate all images by a multiple of 90 degrees."""
    return images.rot90(quarter_turns, (2, 3)).contiguous(memory_format=torch.channels_last)


def rotate_images_randomly(images: Tensor) -> tuple[Tensor, Tensor]:
    """Give each quarter of a shuffled batch a different rotation. Return the images and their quarter turns (rows,)."""
    size, device = images.shape[2], images.device
    rotations = zip(torch.randperm(4, device=device), images.tensor_split(4), strict=True)
    quarter_turns = torch.cat([turns.expand(len(quarter)) for turns, quarter in rotations])
    grid = torch.arange(size**2, device=device).view(size, size)
    rotated_grids = torch.stack([grid.rot90(turns) for turns in range(4)])
    return _gather_pixels(images, rotated_grids[quarter_turns]), quarter_turns
