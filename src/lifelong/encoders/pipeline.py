"""The interface between an `Embedder` and the code that defines and runs one backbone."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lifelong.encoders.hub import PretrainedBackbone
from lifelong.encoders.loading import PretrainedModel


class BackboneOutput(NamedTuple):
    """The result of one forward pass."""

    embedding: Tensor  # (rows, embedding_size), before any final normalization to unit length
    hidden_states: Sequence[Tensor] = ()  # the input embeddings, then each block's output: (rows, tokens, hidden_size)
    token_states: Tensor | None = None  # the states that `embedding` pools, unless it is projected afterwards


@dataclass(eq=False)
class Pipeline(ABC):
    """One definition of a backbone's preprocessing and embedding."""

    backbone: PretrainedBackbone
    device: torch.device
    dtype: torch.dtype

    @abstractmethod
    def load_model(self) -> PretrainedModel:
        """Return the frozen module that LoRA adapts and ONNX export traces."""

    @property
    def is_opaque(self) -> bool:
        """Whether the model's input is not one tensor of token IDs or pixels, so that only `embed_inputs` works."""
        return False

    def embed_inputs(self, inputs: list[Any]) -> Tensor:
        """Return the embeddings (rows, embedding_size) of texts or images. An opaque pipeline implements this."""
        raise NotImplementedError


def run_sentence_modules(sentence_model: Any, model: PretrainedModel, features: dict[str, Any]) -> BackboneOutput:
    """Run the modules of a `SentenceTransformer` on `features`, with `model` as the first module's transformer."""
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling

    input_module, *modules = sentence_model
    if model is not input_module.model:
        input_module = copy(input_module)
        input_module._modules = input_module._modules | {"model": model}
    if modules and isinstance(modules[-1], Normalize):
        modules.pop()
    for module in (input_module, *modules):
        features = module(features)
    embedding = features["sentence_embedding"][:, : sentence_model.truncate_dim]
    is_pooled = list(map(type, modules)) == [Pooling] and features["token_embeddings"].shape[2] == embedding.shape[1]
    token_states = features["token_embeddings"] if is_pooled else None
    return BackboneOutput(embedding, features.get("all_layer_embeddings", ()), token_states)
