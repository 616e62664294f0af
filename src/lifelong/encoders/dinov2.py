"""The default image backbone on ONNX Runtime, without transformers. The tests check that both agree."""

import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lifelong import progress
from lifelong.data.images import ImageInput, decode_image
from lifelong.encoders.hub import PretrainedBackbone
from lifelong.encoders.image import ImageEmbedder
from lifelong.encoders.image_pipelines import Resizing, limit_aspect_ratio, resize_and_crop
from lifelong.encoders.onnx_backbone import OnnxBackbone, open_weights

DINOV2_FINGERPRINT = "f45cb8c36b7ce976a224e1ab26ef4610729acdda2bc594ce19270dc26830216b"  # of facebook/dinov2-small


def _load_pixels(backbone: PretrainedBackbone, images: Sequence[ImageInput]) -> np.ndarray:
    """Return uint8 (rows, height, width, 3), as the backbone's processor resizes and crops `images`."""
    config = backbone.read_config("preprocessor_config.json")
    resizing, size = Resizing(size=config["size"]["shortest_edge"], resample=config["resample"]), config["crop_size"]

    def load_image(image: ImageInput) -> np.ndarray:
        return resize_and_crop(limit_aspect_ratio(decode_image(image)), resizing, size["width"], size["height"])

    with (
        warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),  # below our own limit
        ThreadPoolExecutor(torch.get_num_threads()) as executor,
    ):
        return np.stack(list(executor.map(load_image, images)))


@lru_cache(maxsize=1)
def _load_model(backbone: PretrainedBackbone) -> OnnxBackbone:
    from lifelong.encoders.dinov2_graph import build_dinov2_graph

    config, processor_config = map(backbone.read_config, ("config.json", "preprocessor_config.json"))
    with open_weights(backbone) as read_weight:
        return OnnxBackbone(build_dinov2_graph(config, processor_config, read_weight).SerializeToString())


class Dinov2Embedder(ImageEmbedder):
    """The frozen default backbone on a CPU."""

    @cached_property
    def model(self) -> OnnxBackbone:
        return _load_model(self.backbone)

    @cached_property
    def approximate(self) -> ImageEmbedder:  # type: ignore[override]
        """With transformers where bfloat16 is native. int8 would change 3% of the labels."""
        if self.runtime.fast_dtype == self.dtype:
            return self
        return ImageEmbedder(self.backbone, self.runtime, use_float32=False, is_inference_only=True)

    @property
    def is_opaque(self) -> bool:
        return False  # asking the pipeline would import transformers

    def get_layer_sizes(self, layers: Sequence[int]) -> list[int]:
        return [self.backbone.read_config("config.json")["hidden_size"]] * len(layers)

    def preprocess(self, inputs: list[ImageInput]) -> Tensor:
        return torch.from_numpy(_load_pixels(self.backbone, inputs)).permute(0, 3, 1, 2)

    def embed_preprocessed(self, x: Tensor, advance: progress.Advance = lambda row_count: None) -> Tensor:
        batches = [{"pixels": pixels[None]} for pixels in x.permute(0, 2, 3, 1).numpy()]
        with self._run_inference():
            return torch.from_numpy(self.model.run_batches(batches, torch.get_num_threads(), advance))
