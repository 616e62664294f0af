"""How an image backbone preprocesses and pools, as transformers, timm or sentence-transformers define it."""

import os
import warnings
from abc import abstractmethod
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, TypedDict

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from lifelong.data.images import ImageInput, decode_image
from lifelong.encoders.loading import (
    PretrainedModel,
    load_sentence_transformer,
    load_transformer,
    translate_load_errors,
)
from lifelong.encoders.pipeline import BackboneOutput, Pipeline, run_sentence_modules
from lifelong.errors import ConfigError, require_extra

_MAX_ASPECT_RATIO = 64  # resizing the shorter side of a thinner image could exhaust the memory
_MAX_THREAD_COUNT = 8


def create_probe_image(width: int, height: int) -> Image.Image:
    """Return a fixed image with detail in every region."""
    noise = np.random.default_rng(0).integers(0, 256, (12, 12, 3), np.uint8)
    return Image.fromarray(noise).resize((width, height), Image.Resampling.BICUBIC)


class Resizing(TypedDict):
    """How to resize an image before its center is cropped to the model's input."""

    size: int | list[int]  # the length of the shorter side, or the width and the height
    resample: int  # a Pillow filter


def resize_and_crop(image: Image.Image, resizing: Resizing, width: int, height: int) -> np.ndarray:
    size = resizing["size"]
    resized_width, resized_height = (
        [side * size // min(image.size) for side in image.size] if isinstance(size, int) else size
    )
    left, top = (resized_width - width) // 2, (resized_height - height) // 2
    resized = image.resize((resized_width, resized_height), resizing["resample"])
    return np.asarray(resized.crop((left, top, left + width, top + height)))


def limit_aspect_ratio(image: Image.Image) -> Image.Image:
    """Crop an image that is too thin to be resized."""
    max_side = _MAX_ASPECT_RATIO * min(image.size)
    if max(image.size) > max_side:
        return ImageOps.fit(image, (min(image.width, max_side), min(image.height, max_side)))
    return image


def has_class_token(model: PretrainedModel) -> bool:
    return any(name.endswith(("cls_token", "class_embedding")) for name, _ in model.named_parameters())


def pool_last_state(model: PretrainedModel, states: Tensor) -> Tensor:
    """Return the class token's state if `model` has one, and otherwise the mean over patches."""
    if states.ndim == 4:  # a convolutional feature map (rows, channels, height, width)
        states = states.flatten(2).mT
    return states[:, 0] if has_class_token(model) else states.float().mean(1)


class ImagePipeline(Pipeline):
    """A pipeline whose model maps pixels of one size to embeddings."""

    @property
    @abstractmethod
    def pixel_statistics(self) -> Tensor:
        """The mean and standard deviation (2, 3, 1, 1) that convert pixels from 0 to 1 into the model's input."""

    @abstractmethod
    def load_pixels(self, images: list[ImageInput], use_uint8: bool) -> Tensor:
        """Decode, resize and crop `images` to (rows, 3, height, width): uint8, or floats from 0 to 1.

        A processor that resizes in floating point is exact only without `use_uint8`.
        """

    @abstractmethod
    def run_model(self, model: PretrainedModel, inputs: dict[str, Tensor], keep_layers: bool) -> BackboneOutput:
        """Embed `inputs`, which has the normalized "pixel_values". `keep_layers` requests `hidden_states`."""


class ProcessorPipeline(ImagePipeline):
    """A transformers or timm model, with its image processor and its own pooled output."""

    def load_model(self) -> PretrainedModel:
        return load_transformer(self.backbone, self.device, self.dtype, "embedding")

    @cached_property
    def processor(self) -> Any:
        backbone = self.backbone
        if "pretrained_cfg" in backbone.read_config("config.json"):
            require_extra("timm", "timm")
        elif not any(file.endswith("processor_config.json") for file in backbone.files):
            raise ConfigError(f'`backbone` must be an image model, but "{backbone.name}" has no image preprocessor.')
        with translate_load_errors(backbone):
            from transformers import AutoImageProcessor

            # Pillow resizes in integer arithmetic, so all hardware gives the same pixels.
            return AutoImageProcessor.from_pretrained(backbone.directory, backend="pil", trust_remote_code=False)

    def _process_image(self, image: Image.Image) -> dict[str, Tensor]:
        return dict(self.processor(images=[limit_aspect_ratio(image)], return_tensors="pt"))

    @cached_property
    def _pixel_range(self) -> tuple[Tensor, Tensor]:
        """The processor's output (3, 1, 1) for black and for white, whichever options rescale and normalize it."""
        black, white = (
            self._process_image(Image.new("RGB", (64, 64), color))["pixel_values"][0].float()
            for color in ("black", "white")
        )
        row, column = black.shape[1] // 2, black.shape[2] // 2  # the border may be padding
        return black[:, row, column, None, None], white[:, row, column, None, None]

    @cached_property
    def pixel_statistics(self) -> Tensor:
        black, white = self._pixel_range
        return (torch.stack([-black, torch.ones_like(black)]) / (white - black)).to(self.device)

    @cached_property
    def is_opaque(self) -> bool:
        """True if the input's size depends on the image's, or the model has more inputs than RGB pixels."""
        _ = self.processor
        with translate_load_errors(self.backbone):
            wide, tall = (self._process_image(create_probe_image(*size)) for size in ((96, 48), (50, 70)))
        values = wide.get("pixel_values")
        if len(wide) > 1 or values is None or values.shape[:-2] != (1, 3) or values.shape != tall["pixel_values"].shape:
            return True
        return not self.pixel_statistics.isfinite().all()  # as if each image is standardized separately

    def load_pixels(self, images: list[ImageInput], use_uint8: bool) -> Tensor:
        black, white = self._pixel_range

        def load_image(image: ImageInput) -> Tensor:
            pixels = (self._process_image(decode_image(image))["pixel_values"] - black) / (white - black)
            return (255 * pixels).round_().clamp_(0, 255).byte() if use_uint8 else pixels

        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),  # below our own limit
            ThreadPoolExecutor(min(_MAX_THREAD_COUNT, os.cpu_count() or 1)) as executor,
        ):
            return torch.cat(list(executor.map(load_image, images)))

    def embed_inputs(self, inputs: list[ImageInput]) -> Tensor:
        embeddings = []
        for image in inputs:
            model_inputs = {
                name: tensor.to(self.device, self.dtype if tensor.is_floating_point() else None)
                for name, tensor in self._process_image(decode_image(image)).items()
            }
            embeddings.append(self.run_model(self.load_model(), model_inputs, False).embedding)
        return torch.cat(embeddings)

    def run_model(self, model: PretrainedModel, inputs: dict[str, Tensor], keep_layers: bool) -> BackboneOutput:
        if model.config.model_type == "vit_mae":  # it shuffles the patches by this noise, even if it masks none
            patch_indices = torch.arange(model.embeddings.patch_embeddings.num_patches, device=self.device)
            inputs = inputs | {"noise": patch_indices.expand(inputs["pixel_values"].shape[0], -1)}
        is_timm = model.config.model_type == "timm_wrapper"  # which may not support returning its layers
        embed = model.get_image_features if hasattr(model, "get_image_features") else model
        output = embed(**inputs, output_hidden_states=keep_layers and not is_timm)
        embedding = output.get("image_embeds", output.get("pooler_output"))
        # A dense pooler, as in ViT, belongs to a pretraining head. Classifiers skip it, and most checkpoints lack it.
        if embedding is None or hasattr(getattr(model, "pooler", None), "dense"):
            embedding = pool_last_state(model, output.last_hidden_state)
        return BackboneOutput(embedding.flatten(1), output.get("hidden_states", ()))


class SentenceTransformersImagePipeline(ProcessorPipeline):
    """An image or multimodal model with modules.json, which sentence-transformers loads and runs."""

    @cached_property
    def sentence_model(self) -> Any:
        model = load_sentence_transformer(self.backbone, self.device, self.dtype)
        if not model.supports("image"):
            raise ConfigError(
                f'`backbone` must be an image model, but "{self.backbone.name}" has no image preprocessor.'
            )
        return model

    @cached_property
    def processor(self) -> Any:
        processor = self.sentence_model[0].processor
        return getattr(processor, "image_processor", processor)

    @cached_property
    def is_opaque(self) -> bool:
        from sentence_transformers.base.modules import Transformer

        module = self.sentence_model[0]
        if not isinstance(module, Transformer) or module.processing_kwargs or "message" in module.modalities:
            return True
        return super().is_opaque

    def load_model(self) -> PretrainedModel:
        return self.sentence_model if self.is_opaque else self.sentence_model[0].model

    def embed_inputs(self, inputs: list[ImageInput]) -> Tensor:
        options = {"convert_to_tensor": True, "show_progress_bar": False}
        return torch.cat([self.sentence_model.encode([decode_image(image)], **options) for image in inputs])

    def run_model(self, model: PretrainedModel, inputs: dict[str, Tensor], keep_layers: bool) -> BackboneOutput:
        return run_sentence_modules(self.sentence_model, model, inputs | {"modality": "image"})
