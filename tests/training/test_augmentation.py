"""Batched augmentation, against per-image padding, cropping and rotation."""

from itertools import product

import pytest
import torch
from torch.nn.functional import pad

from lifelong.training import augmentation
from lifelong.training.augmentation import crop_padded_images, distort_images, rotate_images_randomly, shift_images


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def find_shift(shifted, original, mode="reflect"):
    """Return the (top, left, is_mirrored) of the crop of the padded `original` that equals `shifted`."""
    size, margin = original.shape[1], original.shape[1] // 8
    padded, offsets = pad(original, [margin] * 4, mode=mode), range(2 * margin + 1)
    for top, left, is_mirrored in product(offsets, offsets, (False, True)):
        crop = padded[:, top : top + size, left : left + size]
        if torch.equal(shifted, crop.flip(2) if is_mirrored else crop):
            return top, left, is_mirrored
    pytest.fail("The shifted image is not a crop of the padded image.")


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("size", [7, 9, 16])
def test_shift_images_matches_crop_of_padded_image(size, mirror):
    images = torch.rand(60, 3, size, size)
    tops, lefts, mirror_flags = zip(*map(find_shift, shift_images(images, mirror), images), strict=True)
    assert set(tops) == set(lefts) == set(range(2 * (size // 8) + 1))
    assert set(mirror_flags) == {False, mirror}


def test_crop_padded_images_matches_crop_of_zero_padded_image():
    images = torch.rand(60, 3, 9, 9)
    shifts = [find_shift(*pair, "constant") for pair in zip(crop_padded_images(images), images, strict=True)]
    assert list(map(set, zip(*shifts, strict=True))) == [{0, 1, 2}, {0, 1, 2}, {False, True}]


@pytest.mark.parametrize("row_count", [1, 3, 12, 14])
def test_rotate_images_randomly_matches_rot90_with_balanced_rotations(row_count):
    images = torch.randint(256, (row_count, 3, 16, 16), dtype=torch.uint8)
    rotated, quarter_turns = rotate_images_randomly(images)
    expected = [image.rot90(turns, (1, 2)) for image, turns in zip(images, quarter_turns.tolist(), strict=True)]
    torch.testing.assert_close(rotated, torch.stack(expected), atol=0, rtol=0)
    rotation_counts = quarter_turns.bincount(minlength=4)
    assert rotation_counts.max() - rotation_counts.min() <= 1


def test_rotate_images_randomly_for_single_row_samples_every_rotation():
    assert {int(rotate_images_randomly(torch.rand(1, 3, 4, 4))[1]) for _ in range(40)} == {0, 1, 2, 3}


def disable_distortions(monkeypatch, **overrides):
    neutral = {"_CROP_SIZE_RANGE": (1.0, 1.0), "_MAX_LOG_ASPECT": 0.0, "_MAX_OVERHANG": 0.0, "_MAX_COLOR_CHANGE": 0.0}
    for name, value in (neutral | {"_GRAYSCALE_PROBABILITY": 0.0, "_CUTOUT_PROBABILITY": 0.0} | overrides).items():
        monkeypatch.setattr(augmentation, name, value)


def test_distort_images_with_neutral_parameters_only_flips(monkeypatch):
    disable_distortions(monkeypatch)
    images = torch.randint(0, 256, (40, 3, 9, 9), dtype=torch.uint8)
    distorted = distort_images(images)
    is_unchanged, is_flipped = ((distorted - x / 255).abs().amax((1, 2, 3)) < 1e-5 for x in (images, images.flip(3)))
    assert (is_unchanged ^ is_flipped).all() and is_unchanged.any() and is_flipped.any()


def test_distort_images_crop_of_half_size_halves_slope(monkeypatch):
    disable_distortions(monkeypatch, _CROP_SIZE_RANGE=(0.5, 0.5))
    vertical_ramp = (8 * torch.arange(32, dtype=torch.uint8))[:, None].expand(20, 3, 32, 32)
    slopes = 255 * distort_images(vertical_ramp)[:, :, 2:-2].diff(dim=2)
    torch.testing.assert_close(slopes, torch.full_like(slopes, 4), atol=1e-3, rtol=0)


def test_distort_images_cutout_fills_one_rectangle_with_gray(monkeypatch):
    disable_distortions(monkeypatch, _CUTOUT_PROBABILITY=1.0)
    for is_gray in distort_images(torch.zeros(20, 3, 16, 16, dtype=torch.uint8))[:, 0] == 0.5:
        assert torch.equal(is_gray, is_gray.any(1)[:, None] & is_gray.any(0))
        assert 9 <= is_gray.sum() <= 49


def test_distort_images_returns_values_between_zero_and_one():
    distorted = distort_images(255 * torch.randint(0, 2, (200, 3, 8, 8), dtype=torch.uint8))
    assert distorted.min() == 0 and distorted.max() == 1
