"""How a text backbone tokenizes and pools, as sentence-transformers or transformers define it."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from lifelong.encoders.hub import TextShortcut
from lifelong.encoders.loading import (
    PretrainedModel,
    load_sentence_transformer,
    load_transformer,
    translate_load_errors,
)
from lifelong.encoders.pipeline import BackboneOutput, Pipeline, run_sentence_modules
from lifelong.errors import ConfigError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

DEFAULT_MAX_LENGTH = 512  # tokens, unless sentence-transformers defines a limit
PROBE_TEXTS = ["  Où est ma CARTE?\n\t我的卡 12.50 € 🙂 ", "rain"]
_UNLIMITED = 1 << 20  # tokens


def pool_tokens(states: Tensor, mask: Tensor) -> Tensor:
    """Average `states` (rows, tokens, hidden_size) over the tokens in `mask` (rows, tokens), in float32."""
    return (states.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def _count_positions(model: PretrainedModel) -> int:
    """Return how many tokens `model` accepts. RoBERTa and MPNet number positions from after the padding index."""
    position_count = getattr(model.config.get_text_config(), "max_position_embeddings", -1)
    for name, module in model.named_modules():
        if name.endswith("position_embeddings") and isinstance(module, nn.Embedding) and module.padding_idx is not None:
            return module.num_embeddings - module.padding_idx - 1
    return position_count if position_count > 0 else _UNLIMITED


def _copy_tokenizer(tokenizer: "Tokenizer") -> "Tokenizer":
    return type(tokenizer).from_str(tokenizer.to_str())


@dataclass(eq=False)
class TextPipeline(Pipeline):
    """A pipeline whose model maps right-padded token IDs to embeddings."""

    max_tokens: int | None = None  # replaces `default_length`

    @property
    def prompt(self) -> str:
        """The text that precedes every input."""
        return ""

    @property
    @abstractmethod
    def default_length(self) -> int:
        """The number of tokens at which the backbone truncates a text."""

    @cached_property
    def position_count(self) -> int:
        """The largest number of tokens that the model accepts."""
        return _count_positions(self.load_model())

    @cached_property
    def max_length(self) -> int:
        return min(self.max_tokens or self.default_length, self.position_count)

    @abstractmethod
    def load_tokenizer(self) -> "Tokenizer":
        """Return a new tokenizer, which the caller may configure."""

    @abstractmethod
    def run_model(self, model: PretrainedModel, token_ids: Tensor, mask: Tensor, keep_layers: bool) -> BackboneOutput:
        """Embed `token_ids` with their attention `mask` (rows, tokens). `keep_layers` requests `hidden_states`."""


class TransformersPipeline(TextPipeline):
    """A transformers model: the text embedding of a model such as CLIP, or else the mean of the last layer."""

    def load_model(self) -> PretrainedModel:
        return load_transformer(self.backbone, self.device, self.dtype, "embedding")

    @cached_property
    def auto_tokenizer(self) -> Any:
        """The transformers tokenizer, or None if tokenizer.json has no configuration and so is used as it is."""
        files = self.backbone.files
        if not any(file.startswith(("tokenizer.", "vocab.")) or file.endswith(".model") for file in files):
            raise ConfigError(f'`backbone` must be a text model, but "{self.backbone.name}" has no tokenizer.')
        if "tokenizer.json" in files and "tokenizer_config.json" not in files:
            return None
        with translate_load_errors(self.backbone):
            from transformers import AutoTokenizer

            return AutoTokenizer.from_pretrained(self.backbone.directory, trust_remote_code=False)

    @property
    def default_length(self) -> int:
        return min(DEFAULT_MAX_LENGTH, getattr(self.auto_tokenizer, "model_max_length", DEFAULT_MAX_LENGTH))

    @property
    def is_opaque(self) -> bool:
        tokenizer = self.auto_tokenizer
        return tokenizer is not None and not (tokenizer.is_fast and tokenizer.truncation_side == "right")

    def load_tokenizer(self) -> "Tokenizer":
        if self.auto_tokenizer is None:
            return _read_tokenizer(self)
        return _copy_tokenizer(self.auto_tokenizer.backend_tokenizer)

    def embed_inputs(self, inputs: list[str]) -> Tensor:
        embeddings = []
        for token_ids in self.auto_tokenizer(inputs, truncation=True, max_length=self.max_length)["input_ids"]:
            batch = torch.tensor([token_ids or [0]], device=self.device)
            embeddings.append(self.run_model(self.load_model(), batch, torch.ones_like(batch).bool(), False).embedding)
        return torch.cat(embeddings)

    def run_model(self, model: PretrainedModel, token_ids: Tensor, mask: Tensor, keep_layers: bool) -> BackboneOutput:
        if model.config.model_type.startswith("siglip"):  # pools the last position, and was trained without a mask
            padding_id = getattr(self.auto_tokenizer, "pad_token_id", model.config.get_text_config().pad_token_id)
            padding = (0, self.position_count - token_ids.shape[1])
            token_ids = pad(token_ids.masked_fill(~mask, padding_id), padding, value=padding_id)
            embed = model.get_text_features if hasattr(model, "get_text_features") else model
            return BackboneOutput(embed(input_ids=token_ids).pooler_output)
        inputs = {"input_ids": token_ids, "attention_mask": mask.long(), "output_hidden_states": keep_layers}
        if hasattr(model, "get_text_features"):
            output = model.get_text_features(**inputs)
            return BackboneOutput(output.pooler_output, output.hidden_states or ())
        if model.config.model_type == "clip_text_model":
            output = model(**inputs)
            return BackboneOutput(output.get("text_embeds", output.get("pooler_output")), output.hidden_states or ())
        # A checkpoint of only an encoder loads with an empty decoder, although `is_encoder_decoder` is false.
        has_decoder = model.config.is_encoder_decoder or (hasattr(model, "encoder") and hasattr(model, "decoder"))
        output = (model.get_encoder() if has_decoder else model.base_model)(**inputs, use_cache=False)
        states = output.last_hidden_state
        return BackboneOutput(pool_tokens(states, mask), output.hidden_states or (), states)


class SentenceTransformersPipeline(TextPipeline):
    """A model with modules.json, which sentence-transformers loads and runs."""

    @cached_property
    def sentence_model(self) -> Any:
        model = load_sentence_transformer(self.backbone, self.device, self.dtype)
        if not model.supports("text"):
            raise ConfigError(f'`backbone` must be a text model, but "{self.backbone.name}" has no tokenizer.')
        return model

    @property
    def prompt(self) -> str:
        return self.sentence_model.prompts.get(self.sentence_model.default_prompt_name) or ""

    @property
    def default_length(self) -> int:
        length = self.sentence_model.max_seq_length or _UNLIMITED
        return length if length < _UNLIMITED else DEFAULT_MAX_LENGTH

    @cached_property
    def position_count(self) -> int:
        model = self.sentence_model.transformers_model
        return _UNLIMITED if model is None else _count_positions(model)

    @cached_property
    def _probe_features(self) -> dict[str, Any]:
        return dict(self.sentence_model.preprocess(PROBE_TEXTS[:1], self.prompt or None))

    @cached_property
    def is_opaque(self) -> bool:
        """True for static embeddings, routers and chat templates: whenever the tokenizer alone is not enough."""
        from sentence_transformers.base.modules import Transformer

        module = self.sentence_model[0]
        if not isinstance(module, Transformer) or module.processing_kwargs or not module.tokenizer.is_fast:
            return True
        tokenizer, features = self.load_tokenizer(), self._probe_features
        tokenizer.no_padding()
        tokenizer.enable_truncation(self.default_length)
        tokenizer.encode_special_tokens = True
        return (
            module.tokenizer.truncation_side != "right"
            or module.config.model_type.startswith("siglip")  # its embedding depends on the amount of padding
            or features["modality"] != "text"
            or features["input_ids"].tolist() != [tokenizer.encode(self.prompt + PROBE_TEXTS[0]).ids]
            or ("token_type_ids" in features and bool(features["token_type_ids"].any()))
        )

    def load_tokenizer(self) -> "Tokenizer":
        return _copy_tokenizer(self.sentence_model[0].tokenizer.backend_tokenizer)

    def load_model(self) -> PretrainedModel:
        if self.is_opaque:
            return self.sentence_model
        model = self.sentence_model[0].model
        model.config.output_hidden_states = True  # the only way to make the module return them
        return model

    def embed_inputs(self, inputs: list[str]) -> Tensor:
        model = self.sentence_model
        options = {"processing_kwargs": {"text": {"max_length": self.max_length}}} if self.max_tokens else {}
        # Without padding, no row depends on another. Static embeddings have no transformer and no padding.
        batch_size = len(inputs) if model.transformers_model is None else 1
        return model.encode(inputs, batch_size=batch_size, convert_to_tensor=True, show_progress_bar=False, **options)

    def run_model(self, model: PretrainedModel, token_ids: Tensor, mask: Tensor, keep_layers: bool) -> BackboneOutput:
        features = self._probe_features | {"input_ids": token_ids, "attention_mask": mask.long()}
        if "token_type_ids" in features:
            features["token_type_ids"] = torch.zeros_like(token_ids)
        return run_sentence_modules(self.sentence_model, model, features)


def _read_tokenizer(pipeline: TextPipeline) -> "Tokenizer":
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(pipeline.backbone.directory / "tokenizer.json"))


class ShortcutPipeline(TextPipeline):
    """A BERT for which a check showed that tokenizer.json and simple pooling equal its library's definition.

    It does not import sentence-transformers, and `OnnxBert` can replace its model.
    """

    @property
    def shortcut(self) -> TextShortcut:
        assert self.backbone.shortcut
        return self.backbone.shortcut

    @property
    def default_length(self) -> int:
        return self.shortcut.max_length

    @cached_property
    def position_count(self) -> int:
        return self.backbone.read_config("config.json").get("max_position_embeddings", DEFAULT_MAX_LENGTH)

    def load_tokenizer(self) -> "Tokenizer":
        return _read_tokenizer(self)

    def load_model(self) -> PretrainedModel:
        return load_transformer(self.backbone, self.device, self.dtype, "base")

    def compute_states(
        self, model: PretrainedModel, token_ids: Tensor, mask: Tensor, keep_layers: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the last states (rows, tokens, hidden_size), and those of all layers if `keep_layers` is set."""
        output = model(input_ids=token_ids, attention_mask=mask, output_hidden_states=keep_layers, use_cache=False)
        return output.last_hidden_state, output.hidden_states or []

    def run_model(self, model: PretrainedModel, token_ids: Tensor, mask: Tensor, keep_layers: bool) -> BackboneOutput:
        states, hidden_states = self.compute_states(model, token_ids, mask, keep_layers)
        embedding = states[:, 0] if self.shortcut.pooling == "cls" else pool_tokens(states, mask)
        return BackboneOutput(embedding, hidden_states, states)
