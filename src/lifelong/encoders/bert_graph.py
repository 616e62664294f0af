"""A BERT encoder and its pooling as an ONNX graph.

The tokens of a batch are packed into one matrix, so only attention computes on padding.
"""

from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

from lifelong.encoders.layout import OWN_EMBEDDING
from lifelong.encoders.onnx_backbone import WeightReader, read_linear_layers
from lifelong.encoders.onnx_graph import GraphBuilder, Value

# In int8, a difference in the last bit can change how a value is rounded, and grow to 1%. Attention is padded to whole
# SIMD registers, so that its sums have the same order in every batch.
_ATTENTION_ALIGNMENT = 16
_MASKED_SCORE = -1e30


class _Packing(NamedTuple):
    mask: Value  # (rows, length): 1.0 for a token, and 0.0 for padding
    positions: Value  # (tokens, 2): the row and the position of each packed token
    token_indices: Value  # (rows, length): the packed token at each position, or any token for padding


def _add_packing(graph: GraphBuilder) -> _Packing:
    add = graph.add_node
    padding_length = add("Mod", add("Neg", add("Shape", "attention_mask", start=1)), _ATTENTION_ALIGNMENT)
    mask = add("Pad", "attention_mask", add("Concat", [0, 0, 0], padding_length, axis=0))
    token_indices = add("Reshape", add("CumSum", add("Reshape", mask, [-1]), 0), add("Shape", mask))
    positions = add("Transpose", add("NonZero", mask))
    return _Packing(add("Cast", mask, to=TensorProto.FLOAT), positions, add("Sub", token_indices, 1))


class _BertBuilder:
    def __init__(self, config: dict[str, Any], read_weight: WeightReader, graph: GraphBuilder) -> None:
        self.config, self.read_weight, self.graph = config, read_weight, graph
        add = self.add = self.graph.add_node
        self.packing = _add_packing(self.graph)
        key_bias = add("Mul", add("Sub", np.float32(1), self.packing.mask), np.float32(_MASKED_SCORE))
        square_shape = add("Concat", add("Shape", key_bias, start=1), [1], axis=0)
        self.attention_bias = add("Expand", add("Unsqueeze", key_bias, [1, 2]), square_shape)
        self.pooling_weights = add("Unsqueeze", self.packing.mask, [1])

    def add_norm(self, x: Value, name: str) -> Value:
        parameters = read_linear_layers(self.read_weight, f"{name}.LayerNorm")
        return self.add("LayerNormalization", x, *parameters, epsilon=float(self.config["layer_norm_eps"]))

    def add_linear(self, x: Value, *names: str, follows_gelu: bool = False) -> Value:
        """Apply the layers with these names, and concatenate their outputs."""
        return self.graph.add_linear(x, *read_linear_layers(self.read_weight, *names), follows_gelu=follows_gelu)

    def add_embeddings(self) -> Value:
        add, positions = self.add, self.packing.positions
        token_type = self.read_weight("embeddings.token_type_embeddings.weight")[0]  # every token has type 0
        position_embeddings = self.read_weight("embeddings.position_embeddings.weight") + token_type
        words = add("Gather", "word_embeddings", add("GatherND", "input_ids", positions))
        x = add("Add", words, add("Gather", position_embeddings, add("Gather", positions, 1, axis=1)))
        return self.add_norm(x, "embeddings")

    def add_block(self, x: Value, block: str) -> Value:
        add, head_count = self.add, self.config["num_attention_heads"]
        packed = self.add_linear(x, *(f"{block}.attention.self.{name}" for name in ("query", "key", "value")))
        parts = self.graph.add_nodes("Split", packed, output_count=3, axis=1, num_outputs=3)
        padded = (add("Gather", part, self.packing.token_indices) for part in parts)
        attended = add("Attention", *padded, self.attention_bias, q_num_heads=head_count, kv_num_heads=head_count)
        update = self.add_linear(add("GatherND", attended, self.packing.positions), f"{block}.attention.output.dense")
        x = self.add_norm(add("Add", update, x), f"{block}.attention.output")
        hidden = add("Gelu", self.add_linear(x, f"{block}.intermediate.dense"))
        update = self.add_linear(hidden, f"{block}.output.dense", follows_gelu=True)
        return self.add_norm(add("Add", update, x), f"{block}.output")

    def add_pooling(self, states: Value, use_first_token: bool) -> Value:
        """Return the first of `states` (tokens, hidden_size) in each row, or their sum: (rows, 1, hidden_size)."""
        add, token_indices = self.add, self.packing.token_indices
        if use_first_token:
            return add("Gather", states, add("Gather", token_indices, [0], axis=1))
        return add("MatMul", self.pooling_weights, add("Gather", states, token_indices))


def build_bert_graph(
    config: dict[str, Any], read_weight: WeightReader, pooling: str, layers: tuple[int, ...], graph: GraphBuilder
) -> onnx.ModelProto:
    """Return a graph from "input_ids" and "attention_mask" (rows, tokens) to the unit-length blocks of `layers`.

    "word_embeddings" is an input too, so that sessions share one copy. Blocks beyond the last layer that is read are
    left out.
    """
    builder, size = _BertBuilder(config, read_weight, graph), config["hidden_size"]
    states = [builder.add_embeddings()]
    for index in range(config["num_hidden_layers"] if min(layers) < 0 else max(layers)):
        states.append(builder.add_block(states[-1], f"encoder.layer.{index}"))
    blocks = [
        builder.add_pooling(states[layer], pooling == "cls" if layer == OWN_EMBEDDING else layer < 0)
        for layer in layers
    ]
    embeddings = builder.add("Flatten", builder.add("LpNormalization", builder.add("Concat", *blocks, axis=1)))
    inputs = [
        helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["rows", "tokens"]),
        helper.make_tensor_value_info("attention_mask", TensorProto.INT64, ["rows", "tokens"]),
        helper.make_tensor_value_info("word_embeddings", TensorProto.FLOAT, ["vocabulary", size]),
    ]
    return graph.create_model(inputs, embeddings, len(layers) * size)
