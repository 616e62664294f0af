"""Image embeddings from a pretrained vision model."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from lifelong.data.images import ImageInput
from lifelong.encoders.embedder import Embedder
from lifelong.encoders.format1 import Format1ImagePipeline
from lifelong.encoders.image_pipelines import (
    ImagePipeline,
    ProcessorPipeline,
    SentenceTransformersImagePipeline,
    has_class_token,
)
from lifelong.encoders.loading import PretrainedModel
from lifelong.encoders.pipeline import BackboneOutput

_TOKENS_PER_IMAGE = 256  # a typical patch count, which converts a token budget to a batch size
_FINAL_NORM_NAMES = ("layernorm", "post_layernorm", "norm")


class ImageEmbedder(Embedder):
    """Embeds images. Preprocessed rows are pixels (rows, 3, *image_shape), which for LoRA and export are uint8."""

    default_backbone = "facebook/dinov2-small"
    probe_input = np.zeros((64, 64, 3), np.uint8)
    preprocess_chunk_size = 64

    @cached_property
    def pipeline(self) -> ImagePipeline:
        pipeline_type: type[ImagePipeline] = ProcessorPipeline
        if self.backbone.feature_version == 1:
            pipeline_type = Format1ImagePipeline
        elif "modules.json" in self.backbone.files:
            pipeline_type = SentenceTransformersImagePipeline
        return pipeline_type(self.backbone, self.device, self.dtype)

    @cached_property
    def image_shape(self) -> tuple[int, ...]:
        """The height and width of the backbone's input, in pixels."""
        return tuple(self.preprocess([self.probe_input]).shape[2:])

    def preprocess(self, inputs: list[ImageInput]) -> Tensor:
        self.require_tensor_inputs()
        return self.pipeline.load_pixels(inputs, use_uint8=not self.is_inference_only)

    def split_batches(self, x: Tensor, token_budget: int | None = None) -> list[Tensor]:
        return list(torch.arange(len(x)).split(max(1, self.resolve_token_budget(token_budget) // _TOKENS_PER_IMAGE)))

    def run_model(self, model: PretrainedModel, x: Tensor, keep_layers: bool = False) -> BackboneOutput:
        mean, std = self.pipeline.pixel_statistics
        return self.pipeline.run_model(model, {"pixel_values": ((x - mean) / std).to(self.dtype)}, keep_layers)

    def pool_layer(self, model: PretrainedModel, x: Tensor, states: Tensor, layer: int) -> Tensor:
        """Return the mean over patches or, for a negative `layer`, the class token after the final normalization."""
        model = getattr(model, "vision_model", model)
        class_token_count = int(has_class_token(model))
        if layer >= 0:
            return states[:, class_token_count + getattr(model.config, "num_register_tokens", 0) :].float().mean(1)
        final_norm = next((getattr(model, name) for name in _FINAL_NORM_NAMES if hasattr(model, name)), nn.Identity())
        return final_norm(states[:, 0] if class_token_count else states.mean(1))
