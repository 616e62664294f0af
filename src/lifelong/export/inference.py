"""Export of a model directory that only predicts."""

import shutil
from dataclasses import replace
from pathlib import Path

from lifelong.core.families import compute_child_means
from lifelong.core.history import History
from lifelong.core.model import Model
from lifelong.core.persistence import get_backbone_path, write_history
from lifelong.encoders.hub import PretrainedBackbone
from lifelong.encoders.text import TextEmbedder
from lifelong.errors import ConfigError
from lifelong.export.graph import build_method_module
from lifelong.export.predictor import GRAPH_KEY, PredictorConfig, serialize_predictor
from lifelong.runtime.device import Runtime
from lifelong.storage.atomic import create_directory_atomically, write_atomically
from lifelong.storage.directory import BACKBONE_NAME_PATTERN, ModelDirectory
from lifelong.storage.manifest import compute_digest


def _create_inference_model(model: Model) -> Model:
    with model.runtime.activate():
        model.method.finalize()
        exported = Model.from_state_dict(model.state_dict(), model.runtime, model.module)
    exported.registry.child_means = compute_child_means(exported)
    for part in (exported.method, exported.registry, exported.row_index):
        part.clear_training_only_fields()
    children = {origin for entry in exported.registry.classes for origin in entry["children"]}
    for entry in exported.registry.classes:
        entry["origins"], entry["aliases"] = [origin for origin in entry["origins"] if origin in children], []
    exported.is_inference_only = True
    return exported


def _compile_predictor(model: Model, backbone_path: Path | None) -> bytes | None:
    """Return the file for `TextPredictor`, or None if the model has other inputs or needs PyTorch."""
    encoder = model.require_encoder()
    if not (encoder.pretrained and encoder.text_features) or len(encoder.schema.inputs) > 1:
        return None
    embedder = replace(encoder.embedder, runtime=Runtime.resolve("cpu")).approximate
    assert isinstance(embedder, TextEmbedder)
    if not embedder.bert_options or not build_method_module(model):
        return None
    from onnxscript import ir

    from lifelong.export.onnx import trace_model

    graph, traced = trace_model(model, unknown_rate=None)
    config = PredictorConfig(
        backbone=encoder.pretrained,
        bundled_backbone=backbone_path.name if backbone_path else None,
        bert_options=embedder.bert_options._asdict(),
        max_length=embedder.max_length,
        uses_token_windows=encoder.uses_token_windows,
        uses_sentence_runs=encoder.uses_windows,
        input_names=list(graph.example_inputs),
        classes=None if encoder.schema.is_regression else list(model.registry.labels.values()),
        label_threshold=model.get_label_threshold(),
        label_separator=encoder.schema.label_separator,
    )
    return serialize_predictor(ir.to_proto(traced).SerializeToString(), config)


def write_inference_model(model: Model, output_directory: Path, with_backbone: bool) -> None:
    """Write `model` without sums, fingerprints or history. It may replace an earlier export, even a served one."""
    if with_backbone and model.module is not None:
        raise ConfigError("`with_backbone=True` cannot copy a torch.nn.Module. Omit it, and pass the module to load.")
    directory, pretrained = ModelDirectory(output_directory), model.require_encoder().pretrained
    backbone_path = get_backbone_path(directory, pretrained["fingerprint"]) if with_backbone and pretrained else None
    exported = _create_inference_model(model)
    predictor = _compile_predictor(exported, backbone_path)
    history = History.create(exported.registry.row_count).capture_state(exported.state_dict())
    with directory.lock():
        if directory.has_model() and not directory.read_manifest()["summary"]["inference_only"]:
            raise ConfigError(f"{output_directory} holds a model that can still learn. Choose another `output`.")
        if backbone_path and pretrained and not backbone_path.is_dir():  # an earlier export may have copied it
            with create_directory_atomically(backbone_path) as copy_directory:
                PretrainedBackbone(**pretrained).copy_to(copy_directory)
        extra_files = {}
        if predictor:
            extra_files[GRAPH_KEY] = f"state-{compute_digest(predictor)}.safetensors"
            write_atomically(output_directory / extra_files[GRAPH_KEY], predictor)
        write_history(directory, history, exported.get_info(keep_versions=history.keep_count), extra_files)
        for path in output_directory.iterdir():
            if BACKBONE_NAME_PATTERN.fullmatch(path.name) and path != backbone_path:
                shutil.rmtree(path)
