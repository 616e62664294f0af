"""Export for deployment: an inference-only model, an ONNX graph, or a LoRA adapter."""

from pathlib import Path
from typing import TYPE_CHECKING

from lifelong.errors import ConfigError

if TYPE_CHECKING:  # `predictor` must be importable without PyTorch
    from lifelong.learner import Learner, PathLike


def export_model(
    learner: "Learner",
    path: "PathLike",
    *,
    knowledge: str | None = None,
    inference_only: bool = False,
    with_backbone: bool = False,
    as_backbone: bool = False,
    adapter_scale: float = 1.0,
) -> None:
    """Export a model that only predicts, one adapter of a LoRA model, or a model with a frozen backbone as ONNX.

    Args:
        learner: The model to export. It is not modified.
        path: A directory with `inference_only` or for a LoRA model, and otherwise a file that ends in ".onnx".
        knowledge: A label or skill that selects the adapter, if the model has several.
        inference_only: Whether to write a model directory without sums, fingerprints, stored rows or history.
        with_backbone: Whether that directory includes the pretrained backbone, so that it works offline.
        as_backbone: Whether to merge the adapter into a copy of its backbone, for use as another model's `backbone`.
        adapter_scale: The fraction of the adapter's update that is merged.

    Raises:
        ConfigError: The model's method or configuration cannot be exported, or `path` or `knowledge` is invalid.
        ResourceError: The files cannot be written.
    """
    model = learner.get_model()
    model.require_encoder()
    if as_backbone and model.tune != "lora":
        raise ConfigError(f'`as_backbone=True` requires a model with `tune="lora"`, got `tune="{model.tune}"`.')
    if as_backbone and inference_only:
        raise ConfigError("`as_backbone=True` cannot be combined with `inference_only=True`.")
    if not 0 < adapter_scale <= 1:
        raise ConfigError(f"`adapter_scale` must be in (0, 1], got {adapter_scale}.")
    if adapter_scale != 1 and not as_backbone:
        raise ConfigError(f"`adapter_scale` applies only with `as_backbone=True`, got {adapter_scale}.")
    if inference_only:
        if knowledge is not None:
            raise ConfigError("`inference_only=True` exports the whole model, so `knowledge` must be omitted.")
        from lifelong.export.inference import write_inference_model

        write_inference_model(model, Path(path), with_backbone)
        return
    if with_backbone:
        raise ConfigError("`with_backbone=True` applies only with `inference_only=True`.")
    if model.tune == "lora":
        from lifelong.export.adapter import write_adapter, write_merged_backbone

        with model.runtime.activate():
            if as_backbone:
                write_merged_backbone(model, Path(path), knowledge, adapter_scale)
            else:
                write_adapter(model, Path(path), knowledge)
        return
    if knowledge is not None:
        raise ConfigError(f'`knowledge` selects a LoRA adapter, but this model has none, got "{knowledge}". Omit it.')
    from lifelong.export.onnx import write_onnx

    write_onnx(model, Path(path))
