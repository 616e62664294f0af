"""Image decoding."""

import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from lifelong import DataError
from lifelong.data import limits
from lifelong.data.images import decode_image, load_pixels


def test_decode_image_in_any_mode_or_orientation_returns_upright_rgb(tmp_path):
    expected = Image.new("RGB", (4, 2), (128, 128, 128))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    expected.convert("CMYK").save(tmp_path / "cmyk.tif")
    expected.convert("P", palette=Image.Palette.ADAPTIVE).save(tmp_path / "palette.gif")
    expected.rotate(90, expand=True).save(tmp_path / "rotated.png", exif=exif)
    Image.fromarray(np.full((2, 4), 128 * 257, np.uint16)).save(tmp_path / "uint16.png")
    Image.new("RGBA", (4, 2), (0, 0, 0, 127)).save(tmp_path / "translucent.png")
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(decode_image(path), expected, err_msg=path.name)


def test_decode_image_over_pixel_limit_raises_data_error(tmp_path, monkeypatch):
    Image.fromarray(np.zeros((2, 4), np.uint16)).save(tmp_path / "large.png")
    monkeypatch.setattr(limits, "MAX_PIXEL_COUNT", 7)
    with pytest.raises(DataError, match=r"large\.png exceeds the limit of 7 pixels"):
        decode_image(tmp_path / "large.png")


def test_load_pixels_with_threads_keeps_order_and_names_corrupt_file(tmp_path):
    paths = [tmp_path / f"{index}.png" for index in range(20)]
    for index, path in enumerate(paths):
        Image.new("RGB", (130, 130), (index, 0, 0)).save(path)
    assert load_pixels(paths, 8)[:, 0, 0, 0].tolist() == list(range(20))
    paths[7].write_bytes(b"not an image")
    with pytest.raises(DataError, match=r"7\.png"):
        load_pixels(paths, 8)


@pytest.mark.parametrize(
    ("dtype", "minimum", "maximum"),
    [
        *((np.float32, 0, maximum) for maximum in (1, 255, 65535)),
        *((np.uint16, 0, maximum) for maximum in (255, 1023, 4095, 16383, 65535)),
        *((np.float32, -1, 1), (np.int32, -1000, 3000), (np.int32, 0, 10**6)),
    ],
)
def test_decode_image_deep_pixels_fill_the_8_bit_range(tmp_path, dtype, minimum, maximum):
    Image.fromarray(np.linspace(minimum, maximum, 256).round(4).astype(dtype)[None]).save(tmp_path / "a.tif")
    np.testing.assert_allclose(np.asarray(decode_image(tmp_path / "a.tif"), int)[0, :, 0], np.arange(256), atol=1)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("color", "expected"), [("white", [0, 255]), ("black", [255, 0])])
def test_decode_image_drawing_on_transparency_is_visible(tmp_path, mode, color, expected):
    image = Image.new("RGBA", (2, 1), (255, 255, 255, 0))
    image.paste(color, (1, 0, 2, 1))
    image.convert(mode).save(tmp_path / "a.png")
    assert np.asarray(decode_image(tmp_path / "a.png"))[0, :, 0].tolist() == expected


@pytest.mark.parametrize("maximum", [4095, 65535])
def test_decode_image_16_bit_color_fills_the_8_bit_range(maximum):
    pixels = b"\0" + struct.pack(">3H", maximum, 0, maximum // 3)
    chunks = [b"IHDR" + struct.pack(">2I5B", 1, 1, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(pixels), b"IEND"]
    body = b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    assert decode_image(b"\x89PNG\r\n\x1a\n" + body).getpixel((0, 0)) == (255, 0, 85)
