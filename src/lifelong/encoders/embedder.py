"""The base class of pretrained backbones that compute features from texts or images."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib.metadata import version
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lifelong import progress
from lifelong.encoders.cache import embed_with_cache, is_cache_active
from lifelong.encoders.hub import PretrainedBackbone, PretrainedState
from lifelong.encoders.layout import OWN_EMBEDDING
from lifelong.encoders.loading import PretrainedModel, create_weights_error
from lifelong.encoders.pipeline import BackboneOutput, Pipeline
from lifelong.errors import ConfigError, LifelongError
from lifelong.networks.inference import scale_pixels
from lifelong.runtime.device import Runtime, translate_oom_error, upload

_OPAQUE_CHUNK_SIZE = 64  # rows per step of the progress bar


@cache
def _get_library_versions() -> list[str]:
    return list(map(version, ("transformers", "sentence-transformers", "tokenizers", "pillow")))


@dataclass(eq=False)
class Embedder(ABC):
    """Preprocesses, batches and caches inputs for one backbone, which its `pipeline` runs.

    In all methods, `x` is a result of `preprocess`, and `model` is `self.model` or a copy of it with adapters.
    """

    default_backbone: ClassVar[str]
    probe_input: ClassVar[Any]  # any valid input, to read shapes from

    backbone: PretrainedBackbone
    runtime: Runtime
    max_tokens: int | None = None
    # By default, a frozen backbone uses float32. Erasing a row recomputes its features, perhaps on other hardware, and
    # in bfloat16 they would differ by about 1%, even between batches.
    use_float32: bool | None = None
    is_inference_only: bool = False  # the model is never adapted or exported, so it may run on ONNX Runtime
    use_int8: bool = False  # only ONNX Runtime supports it
    # The unit-length blocks of an embedding: `OWN_EMBEDDING`; k for the mean state after k blocks; or -k for the class
    # token after the k-th last block. The default is `OWN_EMBEDDING` alone.
    layers: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        self.device = self.runtime.device
        use_float32 = self.is_inference_only if self.use_float32 is None else self.use_float32
        self.dtype = torch.float32 if use_float32 else self.runtime.fast_dtype

    @classmethod
    def pin_backbone(cls, name: str) -> PretrainedState:
        """Return the state that identifies the current version of a backbone, for a new model."""
        return PretrainedBackbone.resolve(name).state_dict()

    @cached_property
    def approximate(self) -> Self:
        """This embedder in the device's fastest dtype, for predictions, which need not be reproducible."""
        return self if self.dtype == self.runtime.fast_dtype else replace(self, use_float32=False)

    @property
    @abstractmethod
    def pipeline(self) -> Pipeline:
        """The definition of the backbone's preprocessing and pooling."""

    @property
    def is_opaque(self) -> bool:
        """Whether the backbone embeds only raw inputs, and not the result of `preprocess`."""
        return self.pipeline.is_opaque

    @cached_property
    def model(self) -> PretrainedModel:
        """The frozen backbone, loaded on first use."""
        if not self.is_inference_only:
            self.require_tensor_inputs()
        return self.pipeline.load_model()

    def require_tensor_inputs(self) -> None:
        """Raise `ConfigError` if the backbone can embed only raw inputs."""
        if self.is_opaque:
            raise ConfigError(
                f'The input of the backbone "{self.backbone.name}" is not plain token IDs or pixels of one size, so it '
                'supports neither `tune="lora"` nor ONNX export. Use `tune="head"`, or another `backbone`.'
            )

    @property
    @abstractmethod
    def preprocess_chunk_size(self) -> int:
        """The number of rows that are preprocessed at once, which bounds their memory."""

    @abstractmethod
    def preprocess(self, inputs: list[Any]) -> Tensor:
        """Convert texts to token IDs, or images to pixels."""

    @abstractmethod
    def split_batches(self, x: Tensor, token_budget: int | None = None) -> list[Tensor]:
        """Return the row indices of each batch. A batch has about `token_budget` tokens."""

    @abstractmethod
    def run_model(self, model: PretrainedModel, x: Tensor, keep_layers: bool = False) -> BackboneOutput:
        """Run one batch through the pipeline. Pixels must be scaled to the range 0 to 1."""

    @abstractmethod
    def pool_layer(self, model: PretrainedModel, x: Tensor, states: Tensor, layer: int) -> Tensor:
        """Pool `states` (rows, tokens, hidden_size), which are those of the entry `layer` of `layers`."""

    def pool_states(self, model: PretrainedModel, x: Tensor) -> Tensor:
        """Return the backbone's own embedding of one batch: float32 (rows, embedding_size), not normalized."""
        return self.run_model(model, x).embedding.float()

    def embed_batch(self, model: PretrainedModel, x: Tensor) -> Tensor:
        """Return the concatenated blocks (rows, sum(layer_sizes)) of one batch, from one traceable forward pass."""
        if not self.layers:
            return normalize(self.pool_states(model, x))
        output = self.run_model(model, x, keep_layers=True)
        blocks = [
            output.embedding
            if layer == OWN_EMBEDDING
            else self.pool_layer(model, x, output.hidden_states[layer], layer)
            for layer in self.layers
        ]
        return torch.cat([normalize(block.float()) for block in blocks], 1)

    @contextmanager
    def _run_inference(self) -> Iterator[None]:
        """Disable gradients, and convert the error of a model that rejects this kind of input to a `ConfigError`."""
        try:
            with translate_oom_error(), torch.no_grad():
                yield
        except LifelongError:
            raise
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            raise ConfigError(
                f'`backbone` must embed this kind of input, but "{self.backbone.name}" failed: {reason}'
            ) from error

    @cached_property
    def _probe_output(self) -> BackboneOutput:
        with self._run_inference():
            if self.is_opaque:
                return BackboneOutput(self.pipeline.embed_inputs([self.probe_input]))
            x = scale_pixels(upload(self.preprocess([self.probe_input]), self.device))
            return self.run_model(self.model, x, keep_layers=True)

    @property
    def layer_count(self) -> int:
        """The number of transformer blocks, or 1 if they are not exposed or differ in shape, as in a CNN."""
        shapes = {states.shape for states in self._probe_output.hidden_states}
        is_uniform = len(shapes) == 1 and len(shapes.pop()) == 3
        return max(1, len(self._probe_output.hidden_states) - 1) if is_uniform else 1

    @property
    def layer_sizes(self) -> list[int]:
        """The width of each block of an embedding."""
        return self.get_layer_sizes(self.layers or (OWN_EMBEDDING,))

    def get_layer_sizes(self, layers: Sequence[int]) -> list[int]:
        output = self._probe_output
        return [(output.embedding if layer == OWN_EMBEDDING else output.hidden_states[0]).shape[-1] for layer in layers]

    @property
    def standardization(self) -> tuple[Tensor, Tensor]:
        """The center and scale that standardize the pooled features for a trained head."""
        return torch.zeros((), device=self.device), torch.ones((), device=self.device)

    def compute_outputs(self, model: PretrainedModel, x: Tensor) -> Tensor:
        """Return the outputs that adapters are trained through: standardized features (rows, embedding_size)."""
        center, scale = self.standardization
        return (self.pool_states(model, x) - center) / scale

    def _require_finite(self, features: Tensor) -> Tensor:
        if not features.isfinite().all():
            raise create_weights_error(self.backbone, self.model)
        return features

    def embed_preprocessed(self, x: Tensor, advance: progress.Advance = lambda row_count: None) -> Tensor:
        """Return float32 embeddings (rows, sum(layer_sizes)) on the CPU."""
        batches, features = self.split_batches(x), []
        for row_indices in batches:
            with self._run_inference():
                features.append(self.embed_batch(self.model, scale_pixels(upload(x[row_indices], self.device))))
            advance(len(row_indices))
        return self._require_finite(torch.cat(features).cpu()[torch.cat(batches).argsort()])

    def embed(self, inputs: list[Any]) -> Tensor:
        """Preprocess and embed texts or images, using the feature cache if one is active."""
        return self._apply_cache(self._embed_uncached, inputs)

    def _apply_cache[T](self, embed: Callable[[list[T]], Tensor], inputs: list[T]) -> Tensor:
        directory = self.runtime.cache_directory
        if not is_cache_active(directory):
            return embed(inputs)
        return embed_with_cache(embed, inputs, directory, self._definition_digest)

    @property
    def _definition_digest(self) -> str:
        """A digest of everything besides the input that determines an embedding."""
        backbone = self.backbone
        definition = type(self).__name__, backbone.content_digest, backbone.feature_version
        dtype = torch.int8 if self.use_int8 else self.dtype
        key = repr((definition, self.max_tokens, tuple(self.layers), dtype, _get_library_versions()))
        return hashlib.sha256(key.encode()).hexdigest()[:32]

    def _embed_chunk(self, inputs: list[Any], advance: progress.Advance) -> Tensor:
        if not self.is_opaque:
            return self.embed_preprocessed(self.preprocess(inputs), advance)
        with self._run_inference():
            features = normalize(self.pipeline.embed_inputs(inputs).float()).cpu()
        advance(len(inputs))
        return self._require_finite(features)

    def _embed_uncached(self, inputs: list[Any]) -> Tensor:
        size = _OPAQUE_CHUNK_SIZE if self.is_opaque else self.preprocess_chunk_size
        chunks = (inputs[start : start + size] for start in range(0, len(inputs), size))
        with progress.open_bar("Encoding", len(inputs)) as advance:
            return torch.cat([self._embed_chunk(chunk, advance) for chunk in chunks])

    def resolve_token_budget(self, requested: int | None) -> int:
        """Return `requested`, or the default tokens per batch, which on a CPU keeps activations in its cache."""
        return requested or (1024 if self.device.type == "cpu" else 16384)
