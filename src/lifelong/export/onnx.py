"""Export of a model as an ONNX file, with its columns, labels and preprocessing as metadata."""

import json
import logging
import os
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import torch
from onnxscript import ir

from lifelong.core.model import Model
from lifelong.defaults import DEFAULT_UNKNOWN_RATE
from lifelong.encoders.image import ImageEmbedder
from lifelong.encoders.onnx_backbone import OnnxBackbone
from lifelong.encoders.onnx_graph import OPSET_VERSION
from lifelong.encoders.text import TextEmbedder
from lifelong.encoders.tokens import describe_windows
from lifelong.errors import ConfigError, ResourceError
from lifelong.export.graph import OPTIONAL_INPUTS, ModelGraph
from lifelong.export.preprocessing import find_resizing, serialize_tokenizer
from lifelong.progress import logger
from lifelong.runtime.device import Runtime
from lifelong.storage.atomic import TEMPORARY_SUFFIX

_MAX_INLINE_WEIGHT_BYTES = 2_000_000_000  # leaves room for the graph and the tokenizer below protobuf's 2 GiB


def _build_metadata(graph: ModelGraph) -> dict[str, str]:
    schema = graph.encoder.schema
    metadata = {"columns": json.dumps(schema.table_columns)}
    if not schema.is_regression:
        metadata["labels"] = json.dumps(list(graph.model.registry.labels.values()))
    if (threshold := graph.model.get_label_threshold()) is not None:
        metadata["threshold"] = json.dumps(threshold)
    if "input_ids" in graph.example_inputs:
        assert isinstance(graph.embedder, TextEmbedder)
        metadata["tokenizer"] = graph.add_normalizers(serialize_tokenizer(graph.embedder.tokenizer))
        metadata["prompt"] = graph.embedder.pipeline.prompt
        uses_windows = (name in graph.example_inputs for name in OPTIONAL_INPUTS)
        metadata["windows"] = json.dumps(describe_windows(graph.embedder.tokenizer, *uses_windows))
    if "pixels" in graph.example_inputs:
        assert isinstance(graph.embedder, ImageEmbedder)
        if resizing := find_resizing(graph.embedder):
            metadata["resizing"] = json.dumps(resizing)
        else:
            logger.warning("The backbone does more than resize and crop images. Use its own processor for the pixels.")
    return metadata


def _save_model(model: ir.Model, path: Path) -> None:
    """Write one file or, if the weights exceed its size limit, a second one for them. A failure replaces neither."""
    weights = (value.const_value for value in model.graph.initializers.values())
    is_large = sum(weight.nbytes for weight in weights if weight is not None) > _MAX_INLINE_WEIGHT_BYTES
    data_filename = f"{path.name}.data" if is_large else None
    try:
        with TemporaryDirectory(TEMPORARY_SUFFIX, dir=path.parent) as directory:
            ir.save(model, Path(directory, path.name), "protobuf", external_data=data_filename)
            written_paths = [Path(directory, name) for name in (data_filename, path.name) if name]
            for written_path in written_paths:
                with written_path.open("r+b") as stream:
                    os.fsync(stream.fileno())
            for written_path in written_paths:
                written_path.replace(path.with_name(written_path.name))
    except OSError as error:
        raise ResourceError(f"Cannot write to {path.parent}: {error.strerror}. Nothing was changed.") from None
    if is_large:
        logger.warning(f'The weights exceed the 2 GB limit of an ONNX file. Keep "{data_filename}" beside it.')


def trace_model(model: Model, unknown_rate: float | None = DEFAULT_UNKNOWN_RATE) -> tuple[ModelGraph, ir.Model]:
    """Trace a CPU copy of `model`, with dynamic row and token counts. `unknown_rate` is as for `ModelGraph`."""
    runtime, dynamic = Runtime(torch.device("cpu")), torch.export.Dim.DYNAMIC
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with runtime.activate(), warnings.catch_warnings(action="ignore"), torch.no_grad():
        graph = ModelGraph(Model.from_state_dict(model.state_dict(), runtime, model.module), unknown_rate).eval()
        graph(graph.example_inputs)  # fills the lazy caches with real tensors, which tracing would fill with fake ones
        dynamic_shapes = {
            name: {0: dynamic, 1: dynamic} if name in ("input_ids", "attention_mask") else {0: dynamic}
            for name in graph.example_inputs
        }
        program = torch.onnx.export(
            graph,
            (),
            kwargs={"inputs": graph.example_inputs},
            dynamic_shapes={"inputs": dynamic_shapes},
            input_names=list(graph.example_inputs),
            output_names=["prediction" if graph.encoder.schema.is_regression else "probabilities", "unknown"],
            opset_version=OPSET_VERSION if graph.onnx_backbone else None,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # they hold stack traces with local paths
    return graph, program.model


def _prepend_backbone(model: OnnxBackbone, traced: ir.Model) -> ir.Model:
    """Return a model in which the graph of `model` computes the input "embeddings" of `traced`."""
    backbone, merged = onnx.load_from_string(model.graph), ir.to_proto(traced)
    graph, head_nodes = merged.graph, list(merged.graph.node)
    graph.ClearField("node")
    graph.node.extend([*backbone.graph.node, *head_nodes])
    graph.initializer.extend(backbone.graph.initializer)
    graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in model.shared_inputs.items())
    graph.input.remove(next(value for value in graph.input if value.name == "embeddings"))
    merged.opset_import.extend(opset for opset in backbone.opset_import if opset.domain)
    merged.ir_version = max(merged.ir_version, backbone.ir_version)
    return ir.from_proto(merged)


def write_onnx(model: Model, path: Path) -> None:
    """Write `model` to `path`, with its backbone."""
    if path.suffix.lower() != ".onnx":
        raise ConfigError(f'This model is exported as ONNX, so the output path must end in .onnx, got "{path}".')
    graph, traced = trace_model(model)
    if graph.onnx_backbone:
        traced = _prepend_backbone(graph.onnx_backbone, traced)
    for value in traced.graph.inputs:
        if value.name in OPTIONAL_INPUTS:  # an input with an initializer may be omitted
            value.const_value = ir.tensor(np.zeros(0, np.int64), name=value.name)
            traced.graph.register_initializer(value)
    traced.metadata_props.update(_build_metadata(graph))
    _save_model(traced, path)
