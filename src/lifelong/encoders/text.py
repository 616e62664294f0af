"""Text embeddings from a pretrained transformer."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from lifelong import progress
from lifelong.encoders.bert import STATIC_LAYERS, BertOptions, is_standard_bert, load_onnx_bert
from lifelong.encoders.cache import is_cache_active
from lifelong.encoders.embedder import Embedder
from lifelong.encoders.format1 import Format1TextPipeline
from lifelong.encoders.hub import KNOWN_SHORTCUTS, PretrainedBackbone, PretrainedState, TextShortcut
from lifelong.encoders.layout import OWN_EMBEDDING
from lifelong.encoders.loading import PretrainedModel
from lifelong.encoders.pipeline import BackboneOutput
from lifelong.encoders.text_pipelines import (
    PROBE_TEXTS,
    SentenceTransformersPipeline,
    ShortcutPipeline,
    TextPipeline,
    TransformersPipeline,
    pool_tokens,
)
from lifelong.encoders.tokens import PADDING_ID, SAMPLE_SENTENCES, configure_tokenizer, pad_token_ids, split_by_length
from lifelong.errors import format_count
from lifelong.runtime.device import Runtime, upload

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_MAX_CHARACTERS_PER_TOKEN = 32
_MAX_CHUNK_TOKEN_COUNT = 1 << 22

_STANDARDIZATION_TEXT = " ".join(SAMPLE_SENTENCES)


def pad_sequences(sequences: list[list[int]], length: int) -> Tensor:
    """Truncate or right-pad each sequence with `PADDING_ID`. Returns int32 of shape (rows, length)."""
    return torch.from_numpy(pad_token_ids(sequences, length))


class TextEmbedder(Embedder):
    """Embeds texts. Preprocessed rows are token IDs of shape (rows, max_length)."""

    default_backbone = "sentence-transformers/all-MiniLM-L6-v2"
    multilingual_backbone = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    probe_input = "a"

    @classmethod
    def pin_backbone(cls, name: str) -> PretrainedState:
        backbone = PretrainedBackbone.resolve(name)
        return backbone.replace_shortcut(backbone.shortcut or find_shortcut(backbone)).state_dict()

    @cached_property
    def pipeline(self) -> TextPipeline:
        pipeline_type: type[TextPipeline] = TransformersPipeline
        if self.backbone.feature_version == 1:
            pipeline_type = Format1TextPipeline
        elif self.backbone.shortcut:
            pipeline_type = ShortcutPipeline
        elif "modules.json" in self.backbone.files:
            pipeline_type = SentenceTransformersPipeline
        return pipeline_type(self.backbone, self.device, self.dtype, self.max_tokens)

    @cached_property
    def bert_options(self) -> BertOptions | None:
        """The options of the graph that ONNX Runtime runs instead of the pipeline's model, if it can."""
        uses_cpu = self.device.type == "cpu" or self.layers == STATIC_LAYERS
        if not (self.is_inference_only and uses_cpu and isinstance(self.pipeline, ShortcutPipeline)):
            return None
        options = BertOptions(self.pipeline.shortcut.pooling, self.layers or (OWN_EMBEDDING,), self.use_int8)
        return options if is_standard_bert(self.backbone) else None

    @cached_property
    def model(self) -> PretrainedModel:
        return load_onnx_bert(self.backbone, self.bert_options) if self.bert_options else super().model

    @cached_property
    def approximate(self) -> Self:
        """In int8 where its accuracy has been measured: for a default backbone under a head of several layers."""
        if not self.bert_options:
            return super().approximate
        is_measured = self.backbone.fingerprint in KNOWN_SHORTCUTS and len(self.layers) > 1
        return replace(self, use_int8=True) if is_measured else self

    @property
    def layer_count(self) -> int:
        return (
            self.backbone.read_config("config.json")["num_hidden_layers"] if self.bert_options else super().layer_count
        )

    def get_layer_sizes(self, layers: Sequence[int]) -> list[int]:
        if self.bert_options:
            return [self.backbone.read_config("config.json")["hidden_size"]] * len(layers)
        return super().get_layer_sizes(layers)

    @property
    def max_length(self) -> int:
        """The number of tokens at which a text is truncated."""
        return self.pipeline.max_length

    @property
    def preprocess_chunk_size(self) -> int:
        return _MAX_CHUNK_TOKEN_COUNT // self.max_length

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        """The backbone's tokenizer, truncating at `max_length`. An opaque pipeline has none."""
        self.require_tensor_inputs()
        return configure_tokenizer(self.pipeline.load_tokenizer(), self.max_length, self.backbone.feature_version)

    def tokenize(self, texts: list[str], item_name: str = "text", add_special_tokens: bool = True) -> list[list[int]]:
        """Return the token IDs of each text. `item_name` names the texts in the truncation warning."""
        prompt, max_character_count = self.pipeline.prompt, _MAX_CHARACTERS_PER_TOKEN * self.max_length
        prefixes = [prompt + text[:max_character_count] for text in texts]  # bounds the time spent on very long texts
        encodings = self.tokenizer.encode_batch_fast(prefixes, False, add_special_tokens)
        if truncated_count := sum(bool(encoding.overflowing) for encoding in encodings):
            progress.logger.warning(
                f"Truncated {format_count(truncated_count, item_name)} to {self.max_length} tokens."
            )
        return [encoding.ids for encoding in encodings]

    def preprocess(self, inputs: list[str]) -> Tensor:
        return pad_sequences([token_ids or [0] for token_ids in self.tokenize(inputs)], self.max_length)

    def count_tokens(self, x: Tensor) -> Tensor:
        """Return the sequence length (rows,) of each row, on the CPU."""
        return (x != PADDING_ID).flatten(1).sum(1).cpu()

    def split_batches(self, x: Tensor, token_budget: int | None = None) -> list[Tensor]:
        """Batch rows of similar length together, longest first, to minimize padding."""
        batches = split_by_length(self.count_tokens(x).numpy(), self.resolve_token_budget(token_budget))
        return list(map(torch.from_numpy, batches))

    def embed_preprocessed(self, x: Tensor, advance: progress.Advance = lambda row_count: None) -> Tensor:
        if not self.bert_options:
            return super().embed_preprocessed(x, advance)
        with self._run_inference():
            embeddings = self.model.embed_rows(x.numpy(), torch.get_num_threads(), advance)
        return self._require_finite(torch.from_numpy(embeddings))

    def embed_token_ids(self, token_ids: Tensor) -> Tensor:
        """Embed padded `token_ids` (rows, tokens), using the feature cache if one is active."""

        def embed_rows(x: Tensor) -> Tensor:
            with progress.open_bar("Encoding", len(x)) as advance:
                return self.embed_preprocessed(x, advance)

        if not is_cache_active(self.runtime.cache_directory):
            return embed_rows(token_ids)
        sequences = [row[row != PADDING_ID] for row in token_ids.numpy()]
        return self._apply_cache(lambda missing: embed_rows(torch.from_numpy(pad_token_ids(missing))), sequences)

    def run_model(self, model: PretrainedModel, x: Tensor, keep_layers: bool = False) -> BackboneOutput:
        mask = x != PADDING_ID
        length = None if torch.compiler.is_exporting() else int(mask.sum(1).max())
        token_ids, mask = upload(x[:, :length].long().clamp(min=0), self.device), upload(mask[:, :length], self.device)
        return self.pipeline.run_model(model, token_ids, mask, keep_layers)

    def pool_layer(self, model: PretrainedModel, x: Tensor, states: Tensor, layer: int) -> Tensor:
        """Return the mean over tokens or, for a negative `layer`, the first token's state."""
        if layer < 0:
            return states[:, 0]
        return pool_tokens(states, upload(x[:, : states.shape[1]] != PADDING_ID, self.device))

    def _encode_probes(self, texts: list[str]) -> Tensor:
        """Like `preprocess`, but without a truncation warning."""
        encodings = self.tokenizer.encode_batch_fast([self.pipeline.prompt + text for text in texts])
        return pad_sequences([encoding.ids or [0] for encoding in encodings], self.max_length)

    @cached_property
    def standardization(self) -> tuple[Tensor, Tensor]:
        """Per-feature statistics, because a language model has a few outlier features that would dominate a head."""
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            token_states = self.run_model(self.model, self._encode_probes([_STANDARDIZATION_TEXT])).token_states
            if token_states is None:  # the embedding is projected, so phrases stand in for the tokens
                words = _STANDARDIZATION_TEXT.split()
                phrases = [" ".join(words[start : start + 8]) for start in range(0, len(words), 2)]
                embeddings = self.pool_states(self.model, self._encode_probes(phrases))
                std = embeddings.std(0, correction=0)
                return embeddings.mean(0), std.maximum(std.median()).maximum(0.05 * embeddings.square().mean().sqrt())
        states = token_states[0].float()
        std = states.std(0, correction=0)
        # The scale is divided by 3 because pooled features vary less than token states.
        scale = std.maximum(std.median()) / 3 if std.median() > 0.05 else torch.ones_like(std)
        return states.mean(0), scale


def _describe_tokenizer(tokenizer: "Tokenizer") -> list[object]:
    """Return the parts of `tokenizer` that determine how a text is split."""
    parts = json.loads(tokenizer.to_str())
    added_tokens = [token for token in parts["added_tokens"] if not token["special"]]
    return [parts["normalizer"], parts["pre_tokenizer"], parts["model"], added_tokens]


@lru_cache(maxsize=16)
def find_shortcut(backbone: PretrainedBackbone) -> TextShortcut | None:
    """Return the settings with which `ShortcutPipeline` reproduces the library's embeddings, if there are any."""
    if backbone.read_config("config.json").get("model_type") != "bert" or "tokenizer.json" not in backbone.files:
        return None
    runtime = Runtime(torch.device("cpu"))
    reference = TextEmbedder(backbone.replace_shortcut(None), runtime, is_inference_only=True)
    if reference.pipeline.is_opaque or reference.pipeline.prompt:
        return None
    words = sorted(reference.tokenizer.get_vocab(with_added_tokens=False))
    texts = [*PROBE_TEXTS, " ".join(words[:: max(1, len(words) // 32)])]
    expected = reference.embed_preprocessed(reference._encode_probes(texts))
    for pooling in ("mean", "cls"):
        shortcut = TextShortcut(reference.max_length, pooling)
        candidate = replace(reference, backbone=backbone.replace_shortcut(shortcut))
        if _describe_tokenizer(candidate.tokenizer) != _describe_tokenizer(reference.tokenizer):
            return None
        actual = candidate.embed_preprocessed(candidate._encode_probes(texts))
        if actual.shape == expected.shape and torch.allclose(actual, expected, rtol=0, atol=1e-5):
            return shortcut
    return None
