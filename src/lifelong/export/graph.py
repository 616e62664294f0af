"""A whole model as one traceable module: tensors in, tensors out, and no data-dependent control flow."""

import json
from dataclasses import replace

import torch
from torch import Tensor, nn

from lifelong.core.inference import convert_output
from lifelong.core.model import Model
from lifelong.core.windows import select_best_runs
from lifelong.defaults import DEFAULT_UNKNOWN_RATE
from lifelong.encoders.dinov2 import Dinov2Embedder
from lifelong.encoders.image import ImageEmbedder
from lifelong.encoders.onnx_backbone import OnnxBackbone
from lifelong.encoders.table import WORD_CODE_SIZE
from lifelong.encoders.text import TextEmbedder
from lifelong.encoders.text_features import combine_windows
from lifelong.encoders.tokens import PADDING_ID, get_symbol_names
from lifelong.encoders.vectors import encode_vectors, get_vector_size
from lifelong.errors import ConfigError
from lifelong.methods.protocols import ExportModule, SupportsExport, SupportsWindows

OPTIONAL_INPUTS = ("window_owners", "run_owners")
_ROW_COUNT, _RUN_COUNT, _WINDOW_COUNT = 3, 2, 4  # of the example inputs; tracing would take 0 or 1 for a constant


def build_method_module(model: Model) -> ExportModule | None:
    """Return the traceable form of the model's method, or None if it has none."""
    if not isinstance(model.method, SupportsExport) or model.registry.task_names:
        return None
    model.method.finalize()
    return model.method.build_export_module()


class ModelGraph(nn.Module):
    """The encoder, the method and the output conversion of a model, which must be on the CPU.

    "input_ids" has the first window of each text, then that of each run of sentences, and then all further windows.
    "run_owners" has each run's text, and "window_owners" each further window's row of "input_ids". If ONNX Runtime
    runs the backbone, its output is the input "embeddings". With an `unknown_rate` of None, the second output is the
    in-distribution scores.
    """

    def __init__(self, model: Model, unknown_rate: float | None = DEFAULT_UNKNOWN_RATE) -> None:
        super().__init__()
        self.model, self.encoder, self.unknown_rate = model, model.require_encoder(), unknown_rate
        if model.tune != "head" or model.module is not None:
            raise ConfigError('ONNX export requires a table model or a frozen pretrained backbone (`tune="head"`).')
        if (method_module := build_method_module(model)) is None:
            raise ConfigError(
                f"This {model.method_name} model cannot be exported. ONNX export supports analytic, driftnet "
                "classifiers with the default router, and methods with a single network and no task names."
            )
        self.method_module = method_module
        self.example_inputs: dict[str, Tensor] = {}
        self.onnx_backbone: OnnxBackbone | None = None
        if self.encoder.pretrained:
            self.embedder = self.encoder.embedder
            if isinstance(self.embedder, TextEmbedder) and self.embedder.bert_options:
                self.onnx_backbone = self.embedder.approximate.model
            elif isinstance(self.embedder, Dinov2Embedder):
                self.onnx_backbone = self.embedder.model
            else:
                self.embedder = replace(self.embedder, use_float32=True, is_inference_only=False)
                self.backbone = self.embedder.model
            if isinstance(self.embedder, ImageEmbedder):
                self.example_inputs["pixels"] = torch.zeros(
                    _ROW_COUNT, *self.embedder.image_shape, 3, dtype=torch.uint8
                )
            else:
                self.example_inputs = self._create_text_inputs()
            if self.onnx_backbone:
                count = len(next(iter(self.example_inputs.values())))
                self.example_inputs["embeddings"] = torch.zeros(count, sum(self.embedder.layer_sizes))
        if self.encoder.schema.get_columns("array"):
            self.example_inputs["vectors"] = torch.zeros(
                _ROW_COUNT, get_vector_size(self.encoder.layout.embedding_size)
            )
        if column_count := len(self.encoder.schema.table_columns):
            self.example_inputs["numbers"] = torch.zeros(_ROW_COUNT, column_count, dtype=torch.float64)
            if any(self.encoder.table.is_categorical):
                self.example_inputs["words"] = torch.zeros(_ROW_COUNT, column_count, WORD_CODE_SIZE, dtype=torch.uint8)

    def _create_text_inputs(self) -> dict[str, Tensor]:
        inputs = {}
        if self.encoder.uses_token_windows:
            inputs["window_owners"] = torch.zeros(_WINDOW_COUNT, dtype=torch.int64)
        if self.encoder.uses_windows and isinstance(self.model.method, SupportsWindows):
            inputs["run_owners"] = torch.zeros(_RUN_COUNT, dtype=torch.int64)
        count = _ROW_COUNT + sum(map(len, inputs.values()))
        token_ids = torch.zeros(count, 5, dtype=torch.int64)
        return {"input_ids": token_ids, "attention_mask": torch.ones_like(token_ids).tril(1)} | inputs

    def _run_backbone(self, inputs: dict[str, Tensor], x: Tensor) -> Tensor:
        return inputs["embeddings"] if self.onnx_backbone else self.embedder.embed_batch(self.backbone, x)

    def _embed_texts(self, inputs: dict[str, Tensor]) -> Tensor:
        """Return the features of the texts, followed by those of the runs."""
        token_ids = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, PADDING_ID)
        embeddings = self._run_backbone(inputs, token_ids)
        if not self.encoder.text_features:
            return embeddings
        window_owners = inputs.get("window_owners", torch.zeros(0))
        return combine_windows(embeddings, token_ids, window_owners, self.encoder.text_features)

    def add_normalizers(self, tokenizer_json: str) -> str:
        """Return the serialized tokenizer with the replacements that the encoder applies to texts."""
        if not self.encoder.text_features:
            return tokenizer_json
        tokenizer = json.loads(tokenizer_json)
        steps = [
            {"type": "Replace", "pattern": {"String": chr(code_point)}, "content": name}
            for code_point, name in get_symbol_names().items()
        ]
        normalizer = {"type": "Sequence", "normalizers": [*steps, *filter(None, [tokenizer["normalizer"]])]}
        return json.dumps(tokenizer | {"normalizer": normalizer})

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return probabilities (rows, labels) or regression values (rows, 1), and the unknown flags (rows,)."""
        features = []
        if "pixels" in inputs:
            pixels = inputs["pixels"].permute(0, 3, 1, 2) / 255
            features.append(self._run_backbone(inputs, pixels))
        if "input_ids" in inputs:
            embeddings = self._embed_texts(inputs)
            row_count = embeddings.shape[0] - (inputs["run_owners"].shape[0] if "run_owners" in inputs else 0)
            features.append(embeddings[:row_count])
        if "vectors" in inputs:
            features.append(encode_vectors(inputs["vectors"]))
        if self.encoder.has_vector_columns:
            features.append(self.encoder.encode_vector_columns(inputs["numbers"]))
        elif "numbers" in inputs:
            words = inputs.get("words", inputs["numbers"])  # not read unless a column is categorical
            features.append(self.encoder.table.transform_tensors(inputs["numbers"], words))
        x = torch.cat(features, 1)
        if "run_owners" in inputs:
            assert isinstance(self.model.method, SupportsWindows)
            x = select_best_runs(self.model.method, x, embeddings[row_count:], inputs["run_owners"])
        values, in_distribution_scores = convert_output(self.model, x, self.method_module(x), task_id=0)
        return (
            values,
            in_distribution_scores if self.unknown_rate is None else in_distribution_scores < self.unknown_rate,
        )
