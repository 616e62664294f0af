"""DINOv2 as an ONNX graph, from pixels to the unit-length class token."""

from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper
from torch.nn.functional import interpolate

from lifelong.encoders.onnx_backbone import WeightReader, read_linear_layers
from lifelong.encoders.onnx_graph import GraphBuilder, Value


def _resize_position_embeddings(embeddings: np.ndarray, side: int) -> np.ndarray:
    """Interpolate the patches' `embeddings` (patches, hidden_size), which form a square, to `side` squared."""
    grid = torch.tensor(embeddings.T).unflatten(1, (int(len(embeddings) ** 0.5), -1))
    return interpolate(grid[None], (side, side), mode="bicubic")[0].flatten(1).T.numpy()


class _Dinov2Builder:
    """States have the shape (rows, tokens, hidden_size)."""

    def __init__(self, config: dict[str, Any], read_weight: WeightReader, graph: GraphBuilder) -> None:
        self.config, self.read_weight, self.graph, self.add = config, read_weight, graph, graph.add_node

    def add_norm(self, x: Value, name: str) -> Value:
        parameters = read_linear_layers(self.read_weight, name)
        return self.add("LayerNormalization", x, *parameters, epsilon=float(self.config["layer_norm_eps"]))

    def add_linear(self, x: Value, *names: str) -> Value:
        return self.graph.add_linear(x, *read_linear_layers(self.read_weight, *names))

    def add_residual(self, states: Value, x: Value, name: str, scale_name: str) -> Value:
        """Add the output of the layer `name` for `x`, times its layer scale, to `states`."""
        (weight, bias), scale = read_linear_layers(self.read_weight, name), self.read_weight(f"{scale_name}.lambda1")
        # The runtime's optimizer would fuse an Add and the next normalization into a slower kernel.
        return self.add("Sum", states, self.graph.add_linear(x, weight * scale[:, None], bias * scale))

    def add_embeddings(self, processor_config: dict[str, Any]) -> Value:
        add, patch_size = self.add, self.config["patch_size"]
        side = processor_config["crop_size"]["height"] // patch_size
        mean, std = (255 * np.float32(processor_config[key]) for key in ("image_mean", "image_std"))
        pixels = add("Div", add("Sub", add("Cast", "pixels", to=TensorProto.FLOAT), mean), std)
        tiles = add(
            "Transpose", add("Reshape", pixels, [0, side, patch_size, side, 3 * patch_size]), perm=[0, 1, 3, 2, 4]
        )
        weight, bias = read_linear_layers(self.read_weight, "embeddings.patch_embeddings.projection")
        patches = add("Reshape", tiles, [0, side * side, 3 * patch_size**2])
        projected = add("MatMul", patches, weight.transpose(2, 3, 1, 0).reshape(-1, len(bias)))
        positions = self.read_weight("embeddings.position_embeddings")[0]
        class_token = self.read_weight("embeddings.cls_token")[0] + positions[:1]
        offsets = np.concatenate([class_token, _resize_position_embeddings(positions[1:], side) + bias])
        return add("Sum", add("Pad", projected, [0, 1, 0, 0, 0, 0]), offsets)

    def add_block(self, x: Value, block: str, is_last: bool) -> Value:
        add, head_count = self.add, self.config["num_attention_heads"]
        names = (f"{block}.attention.attention.{name}" for name in ("query", "key", "value"))
        projected = self.add_linear(self.add_norm(x, f"{block}.norm1"), *names)
        query, key, value = self.graph.add_nodes("Split", projected, output_count=3, axis=2, num_outputs=3)
        if is_last:  # only the class token is read afterwards
            x, query = add("Gather", x, [0], axis=1), add("Gather", query, [0], axis=1)
        attended = add("Attention", query, key, value, q_num_heads=head_count, kv_num_heads=head_count)
        x = self.add_residual(x, attended, f"{block}.attention.output.dense", f"{block}.layer_scale1")
        hidden = add("Gelu", self.add_linear(self.add_norm(x, f"{block}.norm2"), f"{block}.mlp.fc1"))
        return self.add_residual(x, hidden, f"{block}.mlp.fc2", f"{block}.layer_scale2")


def build_dinov2_graph(
    config: dict[str, Any], processor_config: dict[str, Any], read_weight: WeightReader
) -> onnx.ModelProto:
    """Return a graph from uint8 "pixels" (rows, height, width, 3), which are resized and cropped, to embeddings."""
    graph = GraphBuilder()
    builder, block_count = _Dinov2Builder(config, read_weight, graph), config["num_hidden_layers"]
    x = builder.add_embeddings(processor_config)
    for index in range(block_count):
        x = builder.add_block(x, f"encoder.layer.{index}", is_last=index == block_count - 1)
    embeddings = builder.add("LpNormalization", builder.add("Flatten", builder.add_norm(x, "layernorm")))
    size = processor_config["crop_size"]["height"]
    inputs = [helper.make_tensor_value_info("pixels", TensorProto.UINT8, ["rows", size, size, 3])]
    return graph.create_model(inputs, embeddings, config["hidden_size"])
