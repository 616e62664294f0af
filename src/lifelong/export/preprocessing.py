"""A backbone's preprocessing, in forms that need only `tokenizers` or Pillow to run."""

import json
from itertools import product
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from lifelong.encoders.image import ImageEmbedder
from lifelong.encoders.image_pipelines import Resizing, create_probe_image, resize_and_crop

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_NONCHARACTER = "\U0010ffff"
_MAX_CROP_RATIO = 1.5  # of the resized side to the cropped side
_MAX_PIXEL_ERROR = 4  # mean absolute error, from 0 to 255; libraries round the crop's offset differently


def serialize_tokenizer(tokenizer: "Tokenizer") -> str:
    """Return the JSON of a tokenizer that pads, and reads "[SEP]" in a text as ordinary text.

    The JSON has no field for `encode_special_tokens`, so the special tokens are made unmatchable instead. The
    post-processor has its own copy of their IDs.
    """
    parts = json.loads(tokenizer.to_str())
    # An added token outside the vocabulary stays, because the IDs of later ones follow from its position.
    parts["added_tokens"] = [
        token | {"content": _NONCHARACTER + token["content"], "normalized": False} if token["special"] else token
        for token in parts["added_tokens"]
        if not token["special"] or tokenizer.model.token_to_id(token["content"]) is None
    ]
    exported = type(tokenizer).from_str(json.dumps(parts))
    exported.enable_padding()
    return exported.to_str()


def find_resizing(embedder: ImageEmbedder) -> Resizing | None:
    """Return the resizing that reproduces the backbone's processor, if there is one.

    Each processor class derives its sizes from other options, so this compares their results instead.
    """
    (height, width), image = embedder.image_shape, create_probe_image(96, 48)
    pixels = embedder.pipeline.load_pixels([np.asarray(image)], use_uint8=True)
    expected = pixels[0].permute(1, 2, 0).numpy().astype(np.int16)

    def compute_error(resizing: Resizing) -> float:
        return np.abs(resize_and_crop(image, resizing, width, height) - expected).mean()

    sides = range(max(height, width), int(_MAX_CROP_RATIO * max(height, width)) + 1)
    sizes: list[int | list[int]] = [[width, height], *sides, *([side, side] for side in sides)]
    candidates = (Resizing(size=size, resample=int(resample)) for size, resample in product(sizes, Image.Resampling))
    best = min(candidates, key=compute_error)
    return best if compute_error(best) <= _MAX_PIXEL_ERROR else None
