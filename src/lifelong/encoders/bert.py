"""BERT inference on ONNX Runtime. It imports neither PyTorch nor transformers, which takes longer than most jobs.

GPUs, LoRA and other architectures use transformers, and the tests check that both implementations agree.
"""

from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple, Self

import numpy as np
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer

from lifelong.encoders.hub import PretrainedBackbone
from lifelong.encoders.onnx_backbone import Arrays, OnnxBackbone, load_cached_arrays, open_weights
from lifelong.encoders.tokens import PADDING_ID, SAMPLE_SENTENCES, pad_token_ids, split_by_length
from lifelong.progress import Advance

STATIC_LAYERS = (0,)  # only the token embeddings, so that no transformer block runs

_TOKEN_BUDGET, _STATIC_TOKEN_BUDGET = 384, 2048  # per batch; its activations then fit in one core's cache
_MIN_TOKEN_BUDGET = 96  # a smaller batch spends more time reading weights than computing
_STANDARD_CONFIG = {"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False, "auto_map": None}
_REQUIRED_KEYS = {"hidden_size", "layer_norm_eps", "num_attention_heads", "num_hidden_layers"}


class BertOptions(NamedTuple):
    """What determines a graph, besides the backbone."""

    pooling: str  # "mean" or "cls"
    layers: tuple[int, ...]  # as in `Embedder.layers`
    use_int8: bool


def create_inputs(token_ids: np.ndarray) -> Arrays:
    """Convert `token_ids` (rows, tokens), which are padded with `PADDING_ID`, to the inputs of a graph."""
    mask = token_ids != PADDING_ID
    length = mask.sum(1).max()
    return {"input_ids": token_ids[:, :length].astype(np.int64), "attention_mask": mask[:, :length].astype(np.int64)}


@dataclass(eq=False, kw_only=True)
class OnnxBert(OnnxBackbone):
    """A frozen BERT encoder with its pooling, as built by `build_bert_graph`."""

    token_budget: int

    @classmethod
    def from_arrays(cls, arrays: Arrays, options: BertOptions) -> Self:
        token_budget = _STATIC_TOKEN_BUDGET if options.layers == STATIC_LAYERS else _TOKEN_BUDGET
        return cls(arrays["graph"].tobytes(), {"word_embeddings": arrays["word_embeddings"]}, token_budget=token_budget)

    def embed_rows(self, token_ids: np.ndarray, thread_count: int, advance: Advance = lambda count: None) -> np.ndarray:
        """Return the embeddings (rows, size) of `token_ids` (rows, tokens), which are padded with `PADDING_ID`."""
        lengths = (token_ids != PADDING_ID).sum(1)
        thread_budget = max(_MIN_TOKEN_BUDGET, int(lengths.sum()) // thread_count)
        batches = split_by_length(lengths, min(self.token_budget, thread_budget))
        embeddings = self.run_batches([create_inputs(token_ids[indices]) for indices in batches], thread_count, advance)
        return embeddings[np.concatenate(batches).argsort()]


def is_standard_bert(backbone: PretrainedBackbone) -> bool:
    """Return whether `backbone` has the architecture and the checkpoint layout that `build_bert_graph` reads."""
    config = backbone.read_config("config.json")
    if config.get("model_type") != "bert" or not config.keys() >= _REQUIRED_KEYS:
        return False
    if any(config.get(key, value) != value for key, value in _STANDARD_CONFIG.items()):
        return False
    try:
        with safe_open(backbone.directory / "model.safetensors", "numpy") as checkpoint:
            return any(name.endswith("embeddings.LayerNorm.weight") for name in checkpoint.offset_keys())
    except (FileNotFoundError, SafetensorError):  # transformers loads other layouts, and reports damaged files
        return False


def _build_arrays(backbone: PretrainedBackbone, options: BertOptions) -> Arrays:
    from lifelong.encoders.bert_graph import build_bert_graph  # onnx also registers bfloat16 with NumPy
    from lifelong.encoders.onnx_graph import GraphBuilder, build_int8_graph

    with open_weights(backbone, prefix="bert.") as read_weight:
        arrays = {"word_embeddings": read_weight("embeddings.word_embeddings.weight")}
        config = backbone.read_config("config.json")
        build_graph = partial(build_bert_graph, config, read_weight, options.pooling, options.layers)
        if options.use_int8:
            tokenizer = Tokenizer.from_file(str(backbone.directory / "tokenizer.json"))
            tokenizer.no_padding()
            token_ids = pad_token_ids([encoding.ids for encoding in tokenizer.encode_batch(SAMPLE_SENTENCES)])
            graph = build_int8_graph(build_graph, create_inputs(token_ids) | arrays)
        else:
            graph = build_graph(GraphBuilder())
    return arrays | {"graph": np.frombuffer(graph.SerializeToString(), np.uint8)}


def load_cached_bert(backbone: PretrainedBackbone, options: BertOptions) -> tuple[OnnxBert, bytes]:
    """Return a standard BERT and the content of its tokenizer.json from the disk cache."""

    def build_entry() -> Arrays:
        return _build_arrays(backbone, options) | {
            "tokenizer": np.fromfile(backbone.directory / "tokenizer.json", "u1")
        }

    arrays = load_cached_arrays(backbone, options, build_entry)
    return OnnxBert.from_arrays(arrays, options), arrays["tokenizer"].tobytes()


@lru_cache(maxsize=4)
def load_onnx_bert(backbone: PretrainedBackbone, options: BertOptions) -> OnnxBert:
    """Load a standard BERT. All learners in a process use the same instance."""
    if options.use_int8:  # calibration takes longer than most predictions
        return load_cached_bert(backbone, options)[0]
    return OnnxBert.from_arrays(_build_arrays(backbone, options), options)
