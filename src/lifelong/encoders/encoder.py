"""The frozen first stage of every model, which converts parsed rows to one tensor."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from lifelong.data.images import get_longest_side, load_pixels
from lifelong.data.rows import Rows
from lifelong.data.schema import Schema
from lifelong.data.source import normalize_name
from lifelong.data.statistics import DatasetStatistics
from lifelong.encoders.bert import STATIC_LAYERS
from lifelong.encoders.causal_lm import CausalLMBackbone
from lifelong.encoders.dinov2 import DINOV2_FINGERPRINT, Dinov2Embedder
from lifelong.encoders.embedder import Embedder
from lifelong.encoders.hub import PretrainedBackbone, PretrainedState
from lifelong.encoders.image import ImageEmbedder
from lifelong.encoders.language import select_text_backbone, warn_if_unreadable
from lifelong.encoders.layout import FeatureLayout
from lifelong.encoders.module import compute_module_digest, compute_module_features, copy_to_device
from lifelong.encoders.table import TableScaler
from lifelong.encoders.text import TextEmbedder
from lifelong.encoders.text_features import TextFeatures, encode_texts, select_text_features
from lifelong.encoders.vectors import are_embeddings, encode_vectors
from lifelong.errors import ConfigError, DataError, ModelFormatError, format_names
from lifelong.networks.architectures import ARCHITECTURES, CUSTOM_NETWORK
from lifelong.runtime.device import Runtime
from lifelong.storage.state import Stateful, Tree, saved

type Backbone = str | nn.Module | None


@dataclass(kw_only=True, eq=False)
class Encoder(Stateful):
    """Encodes rows as embeddings and table features, or as raw pixels, arrays or tokens for a trained backbone.

    For a new model, call `select_backbone` once. Call `update` before learning each dataset.
    """

    schema: Schema
    runtime: Runtime
    module: nn.Module | None = None  # a user-supplied backbone
    network: str = saved(str)  # what is trained: an architecture's name, CUSTOM_NETWORK, "lora", or "" for a head
    pretrained: PretrainedState | None = saved()
    module_digest: str | None = saved()  # set if `module` is frozen
    image_size: int = saved(int)  # nonzero if images are resized for an architecture or for `module`
    max_tokens: int | None = saved()
    embedding_size: int = saved(int)  # nonzero only with LoRA
    shape: list[int] = saved(list)  # of one encoded row
    target_scale: list[float] = saved(list)  # [center, scale] of a regression target
    feature_version: int = saved(lambda: 1)  # 2 for a closed-form head, unless it was created in format 1
    text_features: TextFeatures | None = saved()  # set if a text has more features than the backbone's embedding
    has_vector_columns: bool = saved(bool)  # set if the table's columns form one embedding
    table: TableScaler = saved()

    def __post_init__(self) -> None:
        names = list(map(normalize_name, self.schema.table_columns))
        self.table = TableScaler(
            is_categorical=[self.schema.inputs[name] != "number" for name in self.schema.table_columns],
            column_order=sorted(range(len(names)), key=names.__getitem__),  # independent of the order in the file
            use_linear=self.schema.is_regression,
        )

    @classmethod
    def from_state_dict(cls, schema: Schema, state: Tree, runtime: Runtime, module: nn.Module | None) -> Self:
        """Restore an encoder, and verify that `module` is the one that it was created with."""
        encoder = cls(schema=schema, runtime=runtime, module=module)
        encoder.load_state_dict(state, path="encoder")
        is_module_required = encoder.network == CUSTOM_NETWORK or encoder.module_digest is not None
        if is_module_required and module is None:
            raise ConfigError("This model was created with a torch.nn.Module. Use Learner.load(path, backbone=module).")
        if module is not None and not is_module_required:
            raise ConfigError("This model was not created with a torch.nn.Module. Load it without `backbone`.")
        if module is not None and encoder.module_digest not in (None, compute_module_digest(module)):
            raise ModelFormatError("The weights of `backbone` differ from those that the model was trained with.")
        return encoder

    def select_backbone(
        self,
        backbone: Backbone,
        tune: str,
        sample: Rows,
        max_tokens: int | None,
        is_trainable: bool = True,
        is_fast: bool = False,
    ) -> None:
        """Validate `backbone` and `tune` against the inputs in `sample`, and fix how rows are encoded."""
        self.max_tokens, self.feature_version = max_tokens, 1 if is_trainable else 2
        has_texts, has_images, has_arrays = (part is not None for part in (sample.texts, sample.images, sample.arrays))
        if is_fast and not has_texts:
            raise ConfigError("`fast=True` applies only to text, but the data has no text column. Omit it.")
        if tune == "lora":
            if isinstance(backbone, nn.Module) or backbone in ARCHITECTURES or self.schema.table_columns or has_arrays:
                raise ConfigError(
                    '`tune="lora"` requires a pretrained transformer as `backbone`, and only text or image inputs.'
                )
            self.network = "lora"
        elif isinstance(backbone, nn.Module):
            if has_texts:
                raise ConfigError("For text, `backbone` must name a pretrained model, got a torch.nn.Module.")
            self.network = CUSTOM_NETWORK if tune == "all" else ""
            self.module_digest = None if tune == "all" else compute_module_digest(backbone)
        elif tune == "all":
            if has_texts and backbone is None:
                raise ConfigError('`tune="all"` does not support a text backbone. Use `tune="lora"` or `tune="head"`.')
            self.network = backbone or ("cnn" if has_images else "mlp")
            if self.network not in ARCHITECTURES:
                raise ConfigError(
                    f'With `tune="all"`, `backbone` must be one of {format_names(ARCHITECTURES)} or a torch.nn.Module, '
                    f'got "{backbone}". For a pretrained model, use `tune="head"` or `tune="lora"`.'
                )
        elif backbone in ARCHITECTURES:
            raise ConfigError(
                f'`backbone="{backbone}"` is not pretrained, so it needs a method that trains all weights.'
            )
        elif sample.arrays is not None and sample.arrays.ndim > 2:
            raise ConfigError(
                f"Arrays of shape {list(sample.arrays.shape[1:])} require a torch.nn.Module as `backbone`. "
                "Pass one, or flatten each array to a vector."
            )
        elif backbone and not has_texts and not has_images:
            raise ConfigError(f'`backbone="{backbone}"` requires text or images, but the data is a table.')
        if has_texts or (has_images and tune != "all" and self.module is None):
            name = self._embedder_type.default_backbone if tune == "all" or backbone is None else str(backbone)
            if sample.texts is not None and backbone is None and tune == "head":
                name = select_text_backbone(sample.texts, self.runtime)
            self.pretrained = self._embedder_type.pin_backbone(name)
            if not is_trainable and isinstance(self.embedder, TextEmbedder):
                self.text_features = select_text_features(self.embedder, is_static=is_fast)
                del self.embedder  # the next one computes the selected layers
        elif sample.images is not None:
            original_size = get_longest_side(sample.images[0])
            if self.module is not None:
                self.image_size = min(original_size, 224)
            else:
                self.image_size = 32 if original_size <= 48 else 64
        if self.schema.table_columns and (self.image_size or (has_arrays and not self._has_vector_input)):
            raise ConfigError("Combining table columns with images or arrays requires a frozen pretrained `backbone`.")
        if not (is_trainable or self.pretrained or self.module is not None or has_arrays or sample.words):
            self.has_vector_columns = sample.numbers is not None and are_embeddings(sample.numbers)

    def update(self, statistics: DatasetStatistics, sample: Rows) -> None:
        """Extend the table scaler to a new dataset. The first call also fixes the target scale and the output shape."""
        assert statistics.table_sample is not None and statistics.target_sample is not None
        if not self.has_vector_columns:
            self.table.update(statistics.table_sample, statistics.row_count)
        if sample.texts and not self.schema.is_generation:
            assert isinstance(self.embedder, TextEmbedder)
            warn_if_unreadable(self.embedder, sample.texts)
        if self.schema.is_regression and not self.target_scale:
            # Rounding reveals less about the data, and leaves a target that is already near unit scale unchanged.
            targets = statistics.target_sample
            scale = 10.0 ** round(np.log10(targets.std() or abs(targets[0]) or 1.0) - 0.1)
            self.target_scale = [round(targets.mean() / scale) * scale, scale]
        if not self.shape:
            example = self.encode(sample.select([0]))
            self.shape = list(example.shape[1:])
            self.embedding_size = self.embedder.embed_preprocessed(example).shape[1] if self.network == "lora" else 0

    def add_columns(self, schema: Schema) -> None:
        """Switch to `schema`, whose further table columns come last. A row without them keeps its features."""
        if self.feature_version == 1 or not self.layout.feature_columns:
            raise ConfigError(
                "Columns can be added only to an analytic model of a table that was not created by version 0.1. "
                "Create a new model from all of the data."
            )
        if self.table.is_frozen:
            raise ConfigError("This model shares its column scales through `features_from`, so it cannot add columns.")
        state, old_size = self.table.state_dict(), len(self.table.feature_columns)
        added_count = len(schema.table_columns) - self.table.base_column_count
        self.schema = schema
        self.__post_init__()
        knots = state["knots"] + [[[], []] for _ in schema.table_columns[len(state["knots"]) :]]
        self.table.load_state_dict(state | {"added_column_count": added_count, "knots": knots})
        self.shape = [self.shape[0] + len(self.table.feature_columns) - old_size]

    def scale_targets(self, rows: Rows) -> Tensor:
        """Return the regression targets of `rows`, standardized, as float32 (rows,)."""
        center, scale = self.target_scale
        return ((torch.tensor(rows.targets, dtype=torch.float64) - center) / scale).float()

    def unscale_targets(self, values: Tensor) -> Tensor:
        """Convert standardized `values` back to the target's units, as float64."""
        center, scale = self.target_scale
        return values.double() * scale + center

    @property
    def backbone_name(self) -> str | None:
        if self.module is not None:
            return f"own module ({type(self.module).__name__})"
        return self.pretrained["name"] if self.pretrained else self.network or None

    @property
    def layout(self) -> FeatureLayout:
        shape = tuple(self.shape)
        if self.network == "lora":
            return FeatureLayout(shape, is_pixels=len(shape) == 3)
        if self.module_digest:
            return FeatureLayout(shape, embedding_size=shape[0], feature_version=self.feature_version)
        if self.network == CUSTOM_NETWORK or not (
            self.pretrained or self.schema.table_columns or self._has_vector_input
        ):
            return FeatureLayout(shape, is_pixels=bool(self.image_size))
        columns = () if self.has_vector_columns else tuple(self.table.feature_columns)
        layout = FeatureLayout(shape, shape[0] - len(columns), columns, feature_version=self.feature_version)
        layout = replace(layout, added_column_count=self.table.added_column_count)
        if text := self.text_features:
            return replace(layout, layer_sizes=tuple(text["layer_sizes"]), lexical_size=text["lexical_size"])
        return layout

    @property
    def _has_vector_input(self) -> bool:
        """Whether an array column holds embeddings, and not the input of a network."""
        return bool(self.schema.get_columns("array")) and self.module is None and not self.network

    @property
    def uses_windows(self) -> bool:
        """Whether a prediction may read only the relevant sentences of a text."""
        has_one_topic = not (self.schema.is_regression or self.schema.is_multi_label)
        is_static = self.text_features is not None and tuple(self.text_features["layers"]) == STATIC_LAYERS
        return self.uses_token_windows and has_one_topic and not is_static

    @property
    def uses_token_windows(self) -> bool:
        """Whether a text beyond the backbone's limit is read in several windows, instead of being truncated."""
        return self.text_features is not None and self.max_tokens is None

    @property
    def _embedder_type(self) -> type[Embedder]:
        if self.schema.is_generation:
            return CausalLMBackbone
        return TextEmbedder if self.schema.get_columns("text") else ImageEmbedder

    @cached_property
    def embedder(self) -> Embedder:
        """The embedder of the pretrained backbone. `pretrained` must be set."""
        assert self.pretrained
        backbone = PretrainedBackbone(**self.pretrained)
        layers = tuple(self.text_features["layers"]) if self.text_features else ()
        is_frozen = self.network != "lora"
        embedder_type = self._embedder_type
        is_dinov2 = embedder_type is ImageEmbedder and backbone.fingerprint == DINOV2_FINGERPRINT
        if is_dinov2 and is_frozen and self.runtime.device.type == "cpu":
            embedder_type = Dinov2Embedder
        return embedder_type(backbone, self.runtime, self.max_tokens, is_inference_only=is_frozen, layers=layers)

    @cached_property
    def _frozen_module(self) -> nn.Module:
        assert self.module is not None
        return copy_to_device(self.module, self.runtime.device)

    def embed_inputs(self, inputs: list[Any], is_exact: bool = True) -> Tensor:
        """Return the leading `layout.embedding_size` features of texts or images."""
        embedder = self.embedder if is_exact else self.embedder.approximate
        if self.text_features and isinstance(embedder, TextEmbedder):
            return encode_texts(embedder, self.text_features, inputs)
        return embedder.embed(inputs)

    def encode_vector_columns(self, numbers: Tensor) -> Tensor:
        return encode_vectors(numbers[:, self.table.column_order].nan_to_num())

    def encode(self, rows: Rows, is_exact: bool = True) -> Tensor:
        """Return a CPU tensor of shape (rows, *self.shape), whose parts `layout` describes.

        Unless `is_exact` is set, the backbone may use a faster dtype whose results are not reproducible.
        """
        inputs: list[Any] = rows.texts or rows.images or []
        if self.network == "lora":
            if isinstance(self.embedder, CausalLMBackbone):
                return self.embedder.preprocess(inputs, rows.answers)
            return self.embedder.preprocess(inputs)
        if self.module is not None or self.image_size or (rows.arrays is not None and self.network):
            encoded = self._convert_raw_inputs(rows)
            if self.module_digest:
                encoded = compute_module_features(self._frozen_module, encoded, self.runtime.device)
        else:
            parts = [self.embed_inputs(inputs, is_exact)] if self.pretrained else []
            if rows.arrays is not None:
                parts.append(encode_vectors(torch.tensor(rows.arrays).flatten(1)))
            if self.has_vector_columns:
                parts.append(self.encode_vector_columns(torch.tensor(rows.numbers)))
            elif self.schema.table_columns:
                parts.append(self.table.transform(rows))
            encoded = torch.cat(parts, dim=1)
        if self.shape and list(encoded.shape[1:]) != self.shape:
            raise DataError(f"The model expects rows of shape {self.shape}, got {list(encoded.shape[1:])}.")
        return encoded

    def _convert_raw_inputs(self, rows: Rows) -> Tensor:
        if rows.images is not None:
            return torch.from_numpy(load_pixels(rows.images, self.image_size)).permute(0, 3, 1, 2)
        if rows.numbers is not None and np.isnan(rows.numbers).any():
            raise DataError("A torch.nn.Module as `backbone` requires numeric cells, but some are text or empty.")
        return torch.from_numpy(rows.numbers if rows.arrays is None else rows.arrays).float()
