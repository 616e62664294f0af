"""Prediction of texts from the graph in an inference-only export. This module does not import PyTorch."""

import json
import os
import zlib
from dataclasses import dataclass, replace
from typing import Any, Self, TypedDict

import numpy as np
import safetensors.numpy
from tokenizers import Tokenizer

from lifelong.core.results import Predictions, validate_thresholds
from lifelong.data.dataset import Dataset
from lifelong.data.rows import Label, concatenate_rows
from lifelong.data.schema import ColumnSelection, Schema
from lifelong.data.source import Source
from lifelong.defaults import DEFAULT_UNKNOWN_RATE
from lifelong.encoders.bert import BertOptions, create_inputs, load_cached_bert
from lifelong.encoders.hub import PretrainedBackbone, PretrainedState
from lifelong.encoders.tokens import configure_tokenizer, pad_token_ids, split_sentence_runs, split_token_windows
from lifelong.errors import ConfigError
from lifelong.runtime.onnx import create_session
from lifelong.runtime.threads import get_thread_count
from lifelong.storage.directory import ModelDirectory
from lifelong.storage.manifest import compute_digest

GRAPH_KEY = "graph"  # among the files of the manifest
_TEXTS_PER_BATCH = 32


class PredictorConfig(TypedDict):
    """What the graph of the head needs around it."""

    backbone: PretrainedState
    bundled_backbone: str | None  # the name of the subdirectory with a copy of the backbone
    bert_options: dict[str, Any]
    max_length: int
    uses_token_windows: bool
    uses_sentence_runs: bool
    input_names: list[str]
    classes: list[Label] | None
    label_threshold: float | None
    label_separator: str | None


def serialize_predictor(graph: bytes, config: PredictorConfig) -> bytes:
    """Return the content of the file that `TextPredictor.find` reads."""
    parts = {"graph": zlib.compress(graph), "config": json.dumps(config).encode()}
    return safetensors.numpy.save({name: np.frombuffer(part, np.uint8) for name, part in parts.items()})


@dataclass(eq=False)
class TextPredictor:
    """Gives the answers of an inference-only text model without importing PyTorch. Create it with `load`."""

    directory: ModelDirectory
    graph: bytes
    config: PredictorConfig

    def __post_init__(self) -> None:
        backbone, options = PretrainedBackbone(**self.config["backbone"]), BertOptions(**self.config["bert_options"])
        if name := self.config["bundled_backbone"]:
            backbone = replace(backbone, name=str(self.directory.path / name), revision=None)
        self._bert, tokenizer_json = load_cached_bert(backbone, options._replace(layers=tuple(options.layers)))
        self._tokenizer = configure_tokenizer(
            Tokenizer.from_buffer(tokenizer_json), self.config["max_length"], backbone.feature_version
        )
        self._run_head = create_session(self.graph, thread_count=1)

    @classmethod
    def find(cls, path: str | os.PathLike[str]) -> Self | None:
        """Load the predictor of the model directory at `path`, or return None if that has none."""
        directory = ModelDirectory(path)
        if not directory.has_model() or GRAPH_KEY not in directory.read_manifest()["files"]:
            return None
        manifest, contents = directory.read(lambda file: file.read_bytes() if file.is_file() else b"")
        if (name := manifest["files"].get(GRAPH_KEY)) is None:  # the model has just been replaced
            return None
        if compute_digest(contents[GRAPH_KEY]) not in name:
            raise directory.create_corruption_error(f"{name} is missing, or was truncated or modified")
        parts = safetensors.numpy.load(contents[GRAPH_KEY])
        return cls(directory, zlib.decompress(parts["graph"].data), json.loads(parts["config"].tobytes()))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Load an export.

        Args:
            path: The directory that `export --inference-only` wrote.

        Raises:
            ConfigError: It is not an inference-only analytic model of one text column with a BERT backbone.
            ModelFormatError: The export is corrupt, or does not match its backbone.
        """
        if (predictor := cls.find(path)) is None:
            raise ConfigError(
                f"{path} must be an inference-only export of an analytic text model with a BERT backbone. "
                "Use Learner.load for other models."
            )
        return predictor

    def _predict_batch(self, texts: list[str]) -> list[np.ndarray]:
        config = self.config
        runs = list(map(split_sentence_runs, texts)) if config["uses_sentence_runs"] else []
        passages = texts + [run for parts in runs for run in parts]
        windows = split_token_windows(self._tokenizer, passages, "", use_first_only=not config["uses_token_windows"])
        token_ids = pad_token_ids(windows.sequences)
        inputs = create_inputs(token_ids) | {
            "embeddings": self._bert.embed_rows(token_ids, get_thread_count()),
            "window_owners": np.array(windows.owners, np.int64),
            "run_owners": np.array([index for index, parts in enumerate(runs) for _ in parts], np.int64),
        }
        return self._run_head({name: inputs[name] for name in config["input_names"]})

    def predict_texts(
        self, texts: list[str], *, unknown_rate: float = DEFAULT_UNKNOWN_RATE, min_confidence: float | None = None
    ) -> Predictions:
        """Predict `texts`. The other arguments are those of `Learner.predictions`.

        Raises:
            ConfigError: An argument is invalid.
            DataError: A text is invalid.
        """
        config = self.config
        if isinstance(texts, str) or not len(texts):
            raise ConfigError(f"The texts must be a list of at least one text, got {texts!r:.60}.")
        validate_thresholds(unknown_rate, min_confidence)
        if min_confidence is not None and config["classes"] is None:
            raise ConfigError("`min_confidence` applies only to labels, but this is a regression model.")
        source = Source.from_columns("texts", {"text": list(texts)}, "text")
        dataset = Dataset(source, Schema(inputs={"text": "text"}), ColumnSelection(), is_labeled=False)
        rows = concatenate_rows(list(dataset))
        assert rows.texts
        batches = (rows.texts[start : start + _TEXTS_PER_BATCH] for start in range(0, len(rows), _TEXTS_PER_BATCH))
        values, scores = map(np.concatenate, zip(*map(self._predict_batch, batches), strict=True))
        return Predictions(
            config["classes"],
            values,
            (scores < unknown_rate) | rows.is_blank,
            np.full(len(rows), -1),
            min_confidence=min_confidence,
            label_threshold=config["label_threshold"],
            label_separator=config["label_separator"],
        )
