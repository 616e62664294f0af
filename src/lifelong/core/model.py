"""The parts of a model: an encoder with its schema, a class registry, a row index and a method."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Self, TypedDict, cast

import numpy as np
from torch import nn

from lifelong.core.forgotten import ClassContent, encrypt_class
from lifelong.core.multi_label import MultiLabelRegistry, SupportsMultiLabel
from lifelong.core.registry import ClassRegistry
from lifelong.core.results import ModelInfo
from lifelong.core.row_index import RowIndex
from lifelong.data.rows import Label
from lifelong.data.schema import Schema
from lifelong.defaults import DEFAULT_METHOD, DEFAULT_TRAINED_METHOD
from lifelong.encoders.encoder import Backbone, Encoder
from lifelong.errors import ConfigError, LifelongError, ModelFormatError, format_names
from lifelong.methods import list_methods, load_method
from lifelong.methods.base import ModelSpec
from lifelong.methods.protocols import SupportsUnlearning
from lifelong.networks.architectures import ARCHITECTURES
from lifelong.runtime.device import Runtime, translate_oom_error
from lifelong.settings import Settings
from lifelong.storage.state import Tree, create_state_error, validate_state


class _ModelArguments(TypedDict):
    """The whole saved state of a model that has learned nothing. None stands for a default."""

    method: str | None
    backbone: str | None
    tune: str | None
    seed: int
    settings: Settings


class Model:
    def __init__(
        self,
        method: str | None,
        backbone: Backbone,
        tune: str | None,
        seed: int,
        settings: Mapping[str, object],
        runtime: Runtime,
    ) -> None:
        self.method_name = method or (DEFAULT_TRAINED_METHOD if tune == "lora" else DEFAULT_METHOD)
        method_type = load_method(self.method_name)
        tags, validated = method_type.tags, method_type.validate_settings(settings)
        self.backbone, self.seed, self.runtime = backbone, seed, runtime
        self.module = backbone if isinstance(backbone, nn.Module) else None
        backbone_name = None if isinstance(backbone, nn.Module) else backbone
        self._arguments = _ModelArguments(
            method=method, backbone=backbone_name, tune=tune, seed=seed, settings=validated
        )
        self.method = method_type.create(validated)
        self.registry, self.row_index = ClassRegistry(), RowIndex()
        self.is_inference_only = False
        self.encoder: Encoder | None = None  # created from the first dataset
        is_untrained_backbone = self.module is not None or backbone in ARCHITECTURES
        self.tune = tune or ("all" if tags.is_trainable and is_untrained_backbone else "head")
        if self.tune not in ("head", "lora", "all"):
            raise ConfigError(f'`tune` must be "head", "lora" or "all", got "{tune}".')
        if not {"head": True, "lora": tags.supports_lora, "all": tags.is_trainable}[self.tune]:
            raise ConfigError(
                f'The {self.method_name} method does not support `tune="{tune}"`. Try `method="driftnet"`.'
            )
        if not 0 <= seed < 2**32:
            raise ConfigError(f"`seed` must be between 0 and {2**32 - 1}, got {seed}.")

    def create_generation_model(self) -> "Model":
        """Return an empty model with the same arguments, and the defaults for text generation."""
        method, tune = self._arguments["method"], self._arguments["tune"]
        if tune not in (None, "lora") or not load_method(method or DEFAULT_TRAINED_METHOD).tags.supports_generation:
            supported = [name for name in list_methods() if load_method(name).tags.supports_generation]
            raise ConfigError(f'Generation requires `tune="lora"`, and one of the methods {format_names(supported)}.')
        return Model(method, self.backbone, "lora", self.seed, self._arguments["settings"], self.runtime)

    def create_with_same_encoder(self, method: str | None, settings: Mapping[str, object], runtime: Runtime) -> "Model":
        """Return an empty model that computes the same features as this one."""
        encoder, inherited = self.require_encoder(), self.method.get_settings()
        specs = load_method(method or DEFAULT_METHOD).get_setting_specs()
        defaults = {
            name: inherited[name] for name in {"max_tokens", "features", "fast"} & inherited.keys() & specs.keys()
        }
        model = Model(method, self.backbone, self.tune, self.seed, {**defaults, **settings}, runtime)
        encoder_copy = Encoder.from_state_dict(encoder.schema, encoder.state_dict(), runtime, self.module)
        encoder_copy.table.is_frozen = True
        model.initialize(encoder_copy)
        model.row_index.weight_exponent = self.row_index.weight_exponent
        return model

    def initialize(self, encoder: Encoder) -> None:
        """Set the encoder, and initialize the method for its output."""
        self.encoder = encoder
        if encoder.schema.is_multi_label:
            self.require_multi_label_support()
            self.registry = MultiLabelRegistry()
        spec = ModelSpec(
            layout=encoder.layout,
            problem_type=encoder.schema.problem_type,
            network=encoder.network,
            module=self.module,
            embedder=encoder.embedder if encoder.network == "lora" else None,
            embedding_size=encoder.embedding_size,
            seed=self.seed,
            runtime=self.runtime,
        )
        unset_names = self.method.get_setting_specs().keys() - self._arguments["settings"].keys()
        defaults = self.method.get_network_defaults(spec.network)
        self.method.set_settings({name: value for name, value in defaults.items() if name in unset_names})
        self.method.initialize(spec)

    def require_encoder(self) -> Encoder:
        """Return the encoder, or raise `ConfigError` if the model has no learned rows."""
        if self.encoder is None or not self.registry.has_labels:
            raise ConfigError("The model has not learned any rows. Call learn first.")
        return self.encoder

    def require_multi_label_support(self) -> SupportsMultiLabel:
        if not isinstance(self.method, SupportsMultiLabel):
            raise ConfigError(f'The {self.method_name} method does not support `multi_label`. Use `method="analytic"`.')
        return self.method

    def get_label_threshold(self) -> float | None:
        """Return the probability from which a multi-label model predicts a label, or None for another model."""
        return self.require_multi_label_support().get_label_threshold() if self.is_multi_label else None

    @property
    def is_multi_label(self) -> bool:
        return bool(self.encoder and self.encoder.schema.is_multi_label)

    def require_generation(self) -> None:
        if not self.require_encoder().schema.is_generation:
            raise ConfigError("This model does not generate text. To create one that does, learn with `answer`.")

    def configure(self, settings: Mapping[str, object]) -> None:
        specs, current = self.method.get_setting_specs(), self.method.get_settings()
        validated = self.method.validate_settings(settings)
        for name, value in validated.items():
            if self.encoder and specs[name].is_fixed and value != current[name]:
                raise ConfigError(f"`{name}` is fixed at {current[name]} once the model has learned, got {value}.")
        self.method.set_settings(validated)
        self._arguments["settings"] = self._arguments["settings"] | validated

    @property
    def added_column_count(self) -> int:
        return self.encoder.table.added_column_count if self.encoder else 0

    @property
    def added_columns(self) -> list[str]:
        """The table columns that were added after the first dataset. They are the last ones."""
        return (
            self.encoder.schema.table_columns[-self.added_column_count :]
            if self.encoder and self.added_column_count
            else []
        )

    def require_trainable(self) -> None:
        if self.is_inference_only:
            raise ConfigError(
                "This model is an inference-only export, so it cannot be changed. Use the original model."
            )

    def forget_class(self, class_index: int, entries: np.ndarray) -> None:
        """Remove a class from the method. `entries` are those of its rows, which can still be erased afterwards."""
        # Nothing remains of a single row, because it has no scatter.
        if isinstance(self.method, SupportsUnlearning) and len(entries):
            content = ClassContent(self.method.get_class_state(class_index), entries, self.row_index.decay)
            if len(entries) > 1 or self.registry.unindexed_digests:
                self.row_index.forgotten_classes.append(encrypt_class(class_index, content))
        self.method.forget(class_index)

    def remove_class(self, class_index: int) -> None:
        """Remove a class from the method, the row index and the registry. A multi-label model keeps the rows."""
        if self.is_multi_label:
            self.method.forget(class_index)
            self.registry.remove_class(class_index)
            return
        entries = self.row_index.read_entries()
        positions = np.flatnonzero(entries["class_index"] == class_index)
        self.forget_class(class_index, entries[positions])
        self.row_index.remove_entries(positions)
        self.registry.subtract_rows(entries[positions])
        self.registry.remove_class(class_index)

    def rename_classes(self, labels: Mapping[int, Label]) -> bool:
        """Set the labels of classes, by index, and return whether the method merged any that now have one label."""
        registry, merged_indices = self.registry, np.arange(len(self.registry.classes))
        others = {index: entry for index, entry in registry.active_classes.items() if index not in labels}
        spellings = {str(entry["label"]): entry["label"] for entry in others.values() if entry["label"] is not None}
        target_indices = {(str(entry["label"]), entry["task_id"]): index for index, entry in others.items()}
        merges = {}
        for index, label in labels.items():
            if not registry.classes[index]["children"]:
                target_index = target_indices.setdefault((str(label), registry.classes[index]["task_id"]), index)
                if target_index != index:
                    merges[index] = target_index
        registry.require_mergeable_classes(merges)
        registry.assign_labels({index: spellings.get(str(label), label) for index, label in labels.items()})
        for index, target_index in merges.items():
            if self.method.merge_classes(index, target_index):
                registry.remove_class(index, target_index)
                merged_indices[index] = target_index
        has_merged = bool((merged_indices != np.arange(len(merged_indices))).any())
        if has_merged and not self.is_multi_label:
            self.row_index.map_classes(merged_indices.take)
        return has_merged

    def create_empty_model(self) -> "Model":
        """Return a model with the same configuration that has learned nothing."""
        return Model(self.method_name, self.backbone, self.tune, self.seed, self.method.get_settings(), self.runtime)

    def state_dict(self) -> dict[str, Tree]:
        if self.encoder is None:
            return dict(self._arguments)
        return {
            **self._arguments,
            "method": self.method_name,
            "tune": self.tune,
            "settings": self.method.get_settings(),
            "schema": asdict(self.encoder.schema) | {"problem_type": self.encoder.schema.problem_type.value},
            "encoder": self.encoder.state_dict(),
            "registry": self.registry.state_dict(),
            "row_index": self.row_index.state_dict(),
            "is_inference_only": self.is_inference_only,
            "method_state": self.method.state_dict(),
        }

    @classmethod
    def from_state_dict(cls, state: Tree, runtime: Runtime, module: nn.Module | None) -> Self:
        """Restore a model from a state tree in the current format. `module` is the user's backbone, if it has one."""
        try:
            with translate_oom_error():
                model = cls._restore_state(state, runtime, module)
                model.get_info()  # reads the parts of the state that a method summarizes
        except LifelongError:
            raise
        except Exception as error:  # values of the right types can contradict each other in any method's code
            raise create_state_error("state", f"its values are inconsistent ({error!r})") from error
        return model

    @classmethod
    def _restore_state(cls, state: Tree, runtime: Runtime, module: nn.Module | None) -> Self:
        validate_state(state, _ModelArguments, "state")
        backbone = state["backbone"] if module is None else module
        model = cls(state["method"], backbone, state["tune"], state["seed"], state["settings"], runtime)
        if state.keys() == _ModelArguments.__required_keys__:
            return model
        schema = validate_state(state.get("schema"), Schema, "schema", strict=False)
        for name in asdict(schema).keys() - state["schema"].keys():
            raise create_state_error(f"schema.{name}", "the key is missing")
        if schema.is_multi_label != bool(schema.label_separator):
            raise create_state_error("schema.label_separator", "it must be set if and only if the model is multi-label")
        model.initialize(Encoder.from_state_dict(schema, state.get("encoder"), runtime, module))
        model.registry.load_state_dict(state.get("registry"), path="registry")
        model.row_index.load_state_dict(state.get("row_index"), path="row_index")
        model.registry.validate()
        model.row_index.validate(model.registry.target_count)
        model.is_inference_only = validate_state(state.get("is_inference_only"), bool, "is_inference_only")
        try:
            model.method.load_state_dict(state.get("method_state"), path="method_state")
        except ModelFormatError as error:
            if module is None or not isinstance(error.__context__, RuntimeError):  # raised by the module's loader
                raise
            raise ConfigError(
                f"`backbone` does not have the architecture that the model was trained with: {error.__context__}"
            ) from None
        return model

    def get_info(self, can_undo: bool = False, version: int = 0, keep_versions: int = 1) -> ModelInfo:
        """Describe the model. The arguments come from its history."""
        schema = self.encoder.schema if self.encoder else Schema()
        row_counts = self.registry.label_row_counts
        label_counts = {} if schema.is_regression else dict(row_counts)
        info = ModelInfo(
            method=self.method_name,
            backbone=self.encoder.backbone_name if self.encoder else None,
            tune=self.tune,
            seed=self.seed,
            settings=self.method.get_settings(),
            inputs=dict(schema.inputs),
            target=schema.target,
            regression=schema.is_regression,
            generation=schema.is_generation,
            labels=list(label_counts),
            counts=label_counts,
            rows=self.registry.row_count,
            tasks=self.registry.task_names,
            keeps_rows=self.method.tags.stores_rows and not self.is_inference_only,
            history=[
                {"name": entry["name"], "date": entry["date"], "rows": entry["row_count"]}
                for entry in self.registry.history
            ],
            can_undo=can_undo,
            version=version,
            keep_versions=keep_versions,
            inference_only=self.is_inference_only,
        )
        if schema.label_separator:
            info |= {"multi_label": True, "label_separator": schema.label_separator}
        return cast(ModelInfo, info | self.method.get_summary()) if self.encoder else info
