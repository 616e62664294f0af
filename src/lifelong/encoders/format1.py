"""The features of models that were created in format 1, which differ from the libraries' for some backbones.

Those models' sums and weights are valid only for these features, so the definitions are part of the format.
"""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lifelong.data.images import ImageInput, load_pixels
from lifelong.encoders.hub import TextShortcut
from lifelong.encoders.image_pipelines import ImagePipeline, pool_last_state
from lifelong.encoders.loading import PretrainedModel, load_transformer
from lifelong.encoders.pipeline import BackboneOutput
from lifelong.encoders.text_pipelines import ShortcutPipeline

if TYPE_CHECKING:
    from tokenizers import Tokenizer


class Format1TextPipeline(ShortcutPipeline):
    """The mean of the last layer, or its first token. Prompts and Dense modules are ignored."""

    @cached_property
    def shortcut(self) -> TextShortcut:
        has_cls_pooling = self.backbone.read_config("1_Pooling/config.json").get("pooling_mode_cls_token")
        max_length = self.backbone.read_config("sentence_bert_config.json").get("max_seq_length", 512)
        return TextShortcut(max_length, "cls" if has_cls_pooling else "mean")

    @cached_property
    def position_count(self) -> int:
        config = self.backbone.read_config("config.json")
        return config.get("max_position_embeddings", config.get("n_positions", 514)) - 2

    def load_tokenizer(self) -> "Tokenizer":
        if self.backbone.has_file("tokenizer.json"):
            return super().load_tokenizer()
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self.backbone.directory, trust_remote_code=False).backend_tokenizer

    def compute_states(
        self, model: PretrainedModel, token_ids: Tensor, mask: Tensor, keep_layers: bool
    ) -> tuple[Tensor, list[Tensor]]:
        model = model.get_encoder() if model.config.is_encoder_decoder else model.base_model
        return super().compute_states(getattr(model, "text_model", model), token_ids, mask, keep_layers)

    def run_model(self, model: PretrainedModel, token_ids: Tensor, mask: Tensor, keep_layers: bool) -> BackboneOutput:
        if hasattr(model, "text_model"):  # `position_count` misses the limit in CLIP's nested configuration
            length = model.text_model.config.max_position_embeddings
            token_ids, mask = token_ids[:, :length], mask[:, :length]
        return super().run_model(model, token_ids, mask, keep_layers)


class Format1ImagePipeline(ImagePipeline):
    """The whole image, resized to a square without cropping; the last layer's class token or mean."""

    @cached_property
    def _config(self) -> dict[str, Any]:
        return self.backbone.read_config("preprocessor_config.json")

    @cached_property
    def pixel_statistics(self) -> Tensor:
        statistics = [self._config["image_mean"], self._config["image_std"]]
        return torch.tensor(statistics, dtype=torch.float32, device=self.device)[..., None, None]

    def load_model(self) -> PretrainedModel:
        return load_transformer(self.backbone, self.device, self.dtype, "base")

    def load_pixels(self, images: list[ImageInput], use_uint8: bool) -> Tensor:
        size = self._config["crop_size"] if self._config.get("do_center_crop") else self._config["size"]
        image_size = size if isinstance(size, int) else max(filter(None, size.values()))
        pixels = torch.from_numpy(load_pixels(images, image_size)).permute(0, 3, 1, 2)
        return pixels if use_uint8 else pixels / 255

    def run_model(self, model: PretrainedModel, inputs: dict[str, Tensor], keep_layers: bool) -> BackboneOutput:
        vision_model = model.vision_model if hasattr(model, "vision_model") else model
        output = vision_model(**inputs, output_hidden_states=keep_layers)
        return BackboneOutput(pool_last_state(model, output.last_hidden_state), output.hidden_states or ())
