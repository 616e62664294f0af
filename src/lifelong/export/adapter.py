"""Export of one adapter of a LoRA model, in peft's file format or merged into its backbone."""

import json
import shutil
from copy import copy
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors.torch import save
from torch import Tensor, nn

from lifelong.core.model import Model
from lifelong.core.registry import ClassRegistry
from lifelong.encoders.embedder import Embedder
from lifelong.encoders.loading import PretrainedModel, get_missing_weight_names, hide_library_output
from lifelong.errors import ConfigError, format_names
from lifelong.methods.protocols import Adapter, SupportsGeneration
from lifelong.runtime.device import Runtime
from lifelong.storage.atomic import create_directory_atomically

_BACKBONE_PREFIX = "body.model."  # of the adapter weights in a snapshot


def _select_adapter(method: SupportsGeneration, registry: ClassRegistry, knowledge: str | None) -> Adapter:
    """Return the latest adapter for the label `knowledge`, or without one the model's only adapter."""
    if knowledge is not None:
        registry.require_label(knowledge)
    class_indices = list(registry.active_classes) if knowledge is None else registry.get_class_indices(knowledge)
    adapters = method.select_adapters(class_indices)
    if not adapters:
        raise ConfigError("No stored adapter was trained on the selected labels. Learn them again before exporting.")
    if knowledge is None and len(adapters) > 1:
        raise ConfigError(
            f"This model has several adapters. Select one with `knowledge`, from {format_names(registry.labels)}."
        )
    return adapters[max(adapters)]


def _write_head(model: Model, adapter: Adapter, embedder: Embedder, directory: Path) -> None:
    """Write the head as a linear layer on the backbone's pooled output, with the standardization folded in."""
    encoder = model.require_encoder()
    output_indices = [index for index, class_index in enumerate(adapter.class_indices) if class_index >= 0]
    center, scale = (tensor.cpu() for tensor in embedder.standardization)
    weight = adapter.weights["head.weight"][0, output_indices] / scale
    bias = adapter.weights["head.bias"][0, output_indices] - (weight * center).sum(1)
    if encoder.schema.is_regression:
        weight, bias = weight * encoder.target_scale[1], encoder.unscale_targets(bias).float()
    else:
        labels = [model.registry.classes[adapter.class_indices[index]]["label"] for index in output_indices]
        (directory / "labels.json").write_text(json.dumps(labels))
    (directory / "head.safetensors").write_bytes(save({"weight": weight, "bias": bias}))


def _prepare_export(model: Model, directory: Path, knowledge: str | None) -> tuple[SupportsGeneration, Adapter]:
    """Validate the method and `directory`, and return the method with the adapter that `knowledge` selects."""
    if not isinstance(model.method, SupportsGeneration):
        raise ConfigError(f"The {model.method_name} method does not expose its adapters, so it cannot be exported.")
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise ConfigError(f"{directory} already exists. An adapter must be exported to a new or empty directory.")
    return model.method, _select_adapter(model.method, model.registry, knowledge)


def write_adapter(model: Model, directory: Path, knowledge: str | None) -> None:
    """Write an adapter's configuration and weights, and its head unless the model generates text."""
    method, adapter = _prepare_export(model, directory, knowledge)
    is_generation = model.require_encoder().schema.is_generation
    config = copy(method.lora_backbone.peft_config)
    config.task_type, config.inference_mode = "CAUSAL_LM" if is_generation else None, True
    config.save_pretrained(str(directory))
    peft_weights = {
        "base_model.model." + name.removeprefix(_BACKBONE_PREFIX).replace(".default.", "."): tensor.contiguous()
        for name, tensor in adapter.weights.items()
        if name.startswith(_BACKBONE_PREFIX)
    }
    (directory / "adapter_model.safetensors").write_bytes(save(peft_weights))
    if not is_generation:
        _write_head(model, adapter, method.lora_backbone.embedder, directory)


def _merge_adapter(base_model: PretrainedModel, adapted_model: nn.Module, scale: float) -> dict[str, Tensor]:
    """Return the weights that `base_model` was loaded with, plus `scale` times the updates in `adapted_model`."""
    from peft.tuners.lora import LoraLayer

    weights = base_model.state_dict()
    for name, module in adapted_model.named_modules():
        if isinstance(module, LoraLayer):
            update = module.get_delta_weight("default").detach().cpu()
            weights[f"{name}.weight"] = weights[f"{name}.weight"].add(update, alpha=scale)
    missing_names = set(get_missing_weight_names(base_model))
    return {name: tensor for name, tensor in weights.items() if name not in missing_names}


def write_merged_backbone(model: Model, directory: Path, knowledge: str | None, scale: float) -> None:
    """Write a copy of the pretrained backbone with `scale` times an adapter added to its weights, in float32."""
    method, adapter = _prepare_export(model, directory, knowledge)
    embedder = replace(method.lora_backbone.embedder, runtime=Runtime.resolve("cpu"), use_float32=True)
    with method.use_adapter(adapter.weights) as adapted_model:
        weights = _merge_adapter(embedder.model, adapted_model, scale)
    with create_directory_atomically(directory) as copy_directory:
        weights_directory = embedder.backbone.copy_without_model_weights(copy_directory)
        with TemporaryDirectory(dir=copy_directory) as saved_directory, hide_library_output():
            embedder.model.save_pretrained(saved_directory, state_dict=weights)
            for path in Path(saved_directory).glob("model*.safetensors*"):
                shutil.copyfile(path, weights_directory / path.name)  # a move would keep its owner-only permissions
