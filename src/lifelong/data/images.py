"""Image decoding that matches what an image viewer displays."""

import io
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from lifelong.data import limits
from lifelong.errors import DataError

type ImageInput = Path | bytes | np.ndarray
"""An image file's path, its content, or uint8 pixels of shape (height, width, 3)."""

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".heic"}
_MIN_THREADED_SIZE = 128  # pixels per side; for smaller images, most of the time is spent holding the GIL
_MAX_THREAD_COUNT = 8
_CONVENTIONAL_MAXIMA = (1, 255, 1023, 4095, 16383, 65535)
_MAX_VISIBLE_LUMINANCE = 235  # the mean of a drawing that is visible on white


def _reduce_bit_depth(values: np.ndarray) -> np.ndarray:
    """Scale integer or float pixels to uint8, by the smallest conventional range that holds them."""
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    maximum = next((maximum for maximum in _CONVENTIONAL_MAXIMA if high <= 1.02 * maximum), high)  # filters overshoot
    minimum, maximum = (0.0, maximum) if low >= -0.02 * maximum else (low, max(high, 0.0))
    scaled = (np.nan_to_num(values, posinf=maximum, neginf=minimum) - minimum) / ((maximum - minimum) / 255)
    return scaled.round().clip(0, 255).astype(np.uint8)


def _select_background(image: Image.Image) -> str:
    """Return the color to composite an RGBA image over: white, unless the visible pixels are nearly white."""
    luminance, alpha = np.asarray(image.convert("LA").reduce(1 + max(image.size) // 1024), np.float32).T
    return "black" if (luminance * alpha).sum() > _MAX_VISIBLE_LUMINANCE * alpha.sum() else "white"


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation, reduce deep pixels to 8 bits, and composite transparency over a background."""
    _validate_size(image.size, "An image")
    has_deep_channels = image.mode in ("RGB", "RGBA") and any(
        ";16" in str(tile.args) for tile in getattr(image, "tile", ())
    )
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(_reduce_bit_depth(np.asarray(image)))
    elif has_deep_channels:  # Pillow keeps the high byte, of which 12-bit values fill only half
        high = int(np.asarray(image)[..., :3].max())
        if maximum := next((maximum for maximum in (3, 15, 63) if high <= maximum), None):
            image = image.convert("RGB").point(lambda value: min(255, value * 255 // maximum))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, _select_background(image)), image)
    return image.convert("RGB")


def _validate_size(size: tuple[int, ...], name: object) -> None:
    if size[0] * size[1] > limits.MAX_PIXEL_COUNT:
        raise DataError(f"{name} exceeds the limit of {limits.MAX_PIXEL_COUNT:,} pixels. Downscale it.")


def _ignore_size_warning() -> warnings.catch_warnings:
    """Pillow warns below our own limit. The filter is process-wide, so worker threads must not enter it."""
    return warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning)


def decode_image(image: ImageInput) -> Image.Image:
    """Decode `image` to RGB, or raise a `DataError` if it is corrupt or exceeds the pixel limit."""
    if isinstance(image, np.ndarray):
        _validate_size(image.shape, "An image")
        return convert_to_rgb(Image.fromarray(image))
    name = image if isinstance(image, Path) else "An image in the table"
    try:
        with Image.open(image if isinstance(image, Path) else io.BytesIO(image)) as opened:
            _validate_size(opened.size, name)
            return convert_to_rgb(opened)
    except DataError:
        raise
    except Image.DecompressionBombError:
        raise DataError(f"{name} exceeds the limit of {limits.MAX_PIXEL_COUNT:,} pixels. Downscale it.") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise DataError(f"{name} cannot be read as an image ({error}). Replace or remove it.") from None


def get_longest_side(image: ImageInput) -> int:
    """Return the larger of the image's width and height, in pixels."""
    with _ignore_size_warning():
        return max(decode_image(image).size)


def load_pixels(images: list[ImageInput], image_size: int) -> np.ndarray:
    """Decode and resize `images` without cropping. Returns uint8 of shape (rows, image_size, image_size, 3)."""

    def load_image(image: ImageInput) -> np.ndarray:
        return np.asarray(
            decode_image(image).resize((image_size, image_size), Image.Resampling.BICUBIC, reducing_gap=3)
        )

    use_threads = len(images) > 1 and (
        image_size >= _MIN_THREADED_SIZE or get_longest_side(images[0]) >= _MIN_THREADED_SIZE
    )
    with _ignore_size_warning(), ThreadPoolExecutor(min(_MAX_THREAD_COUNT, os.cpu_count() or 1)) as executor:
        return np.stack(list((executor.map if use_threads else map)(load_image, images)))
