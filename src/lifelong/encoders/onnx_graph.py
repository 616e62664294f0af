"""Building an ONNX graph from NumPy weights, with linear layers in float32 or int8."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from lifelong.runtime.onnx import create_session

type Value = str
"""The name of a tensor in a graph."""

OPSET_VERSION = 23
_IR_VERSION = 11
# Without VNNI, x86 adds two products of a uint8 and an int8 in 16 bits, with saturation: 2 * 255 * 64 < 2 ** 15.
MAX_INT8_WEIGHT = 64
_GELU_MINIMUM, _GELU_ZERO_POINT = -0.17, 16
_MIN_MAGNITUDE = 1e-20


def quantize_weights(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `weight` (outputs, inputs) as int8 (inputs, outputs), and the scale of each output."""
    scales = np.maximum(np.abs(weight).max(1), _MIN_MAGNITUDE) / MAX_INT8_WEIGHT
    return np.rint(weight / scales[:, None]).astype(np.int8).T, scales


class InputStatistics(NamedTuple):
    """The typical input of a linear layer, by channel."""

    means: np.ndarray
    maxima: np.ndarray  # of the magnitudes


def compute_smoothing_factors(statistics: InputStatistics, weight: np.ndarray) -> np.ndarray:
    """Return the divisors that move half of each input channel's range into its weights (SmoothQuant, Xiao et al.).

    A few channels of a transformer's states are outliers, which would leave few levels for the others.
    """
    maxima = np.maximum(statistics.maxima, np.median(statistics.maxima))
    return np.sqrt(maxima.clip(_MIN_MAGNITUDE) / np.abs(weight).max(0).clip(_MIN_MAGNITUDE))


@dataclass
class GraphBuilder:
    """Collects the nodes and constants of one graph."""

    statistics: list[InputStatistics] | None = None  # of each linear layer, in order; None selects float32
    linear_inputs: list[Value] = field(default_factory=list)
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    constants: list[TensorProto] = field(default_factory=list)

    def _add_constant(self, constant: object) -> Value:
        self.constants.append(numpy_helper.from_array(np.asarray(constant), f"constant_{len(self.constants)}"))
        return self.constants[-1].name

    def add_nodes(self, operator: str, *inputs: object, output_count: int, **attributes: Any) -> list[Value]:
        """Add an operator, and return its outputs. An input that is not a `Value` becomes a constant."""
        domain, _, name = operator.rpartition(".")
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        outputs = [f"{name}_{len(self.nodes)}_{index}" for index in range(output_count)]
        self.nodes.append(helper.make_node(name, names, outputs, domain=domain, **attributes))
        return outputs

    def add_node(self, operator: str, *inputs: object, **attributes: Any) -> Value:
        """Add an operator that has one output."""
        return self.add_nodes(operator, *inputs, output_count=1, **attributes)[0]

    def add_linear(self, x: Value, weight: np.ndarray, bias: np.ndarray, follows_gelu: bool = False) -> Value:
        """Apply `weight` (outputs, inputs) and `bias` to `x` (tokens, inputs)."""
        self.linear_inputs.append(x)
        if self.statistics is None:
            product = self.add_node("MatMul", x, weight.T)
        else:
            statistics = self.statistics[len(self.linear_inputs) - 1]
            means = statistics.means
            if not follows_gelu:
                factors = compute_smoothing_factors(statistics, weight)
                x, weight, means = self.add_node("Mul", x, 1 / factors), weight * factors, means / factors
            integers, scales = quantize_weights(weight)
            product = self._add_int8_product(x, integers, scales, follows_gelu)
            bias = bias + means @ (weight.T - integers * scales)  # cancels the mean error of the rounded weights
        return self.add_node("Sub", product, -bias)  # the runtime's optimizer would fuse an Add into slower kernels

    def _add_int8_product(self, x: Value, integers: np.ndarray, scales: np.ndarray, follows_gelu: bool) -> Value:
        """Quantize each token with its own scale, so that its result does not depend on the rest of the batch."""
        add, zero_point = self.add_node, np.uint8(_GELU_ZERO_POINT if follows_gelu else 128)
        step = np.float32(1 / (255 - zero_point))
        if follows_gelu:  # few levels suffice for its negative values
            maxima = add("Max", add("ReduceMax", x, [-1]), np.float32(-_GELU_MINIMUM / (step * zero_point)))
        else:
            maxima = add("ReduceMax", add("Abs", x), [-1])
        quantized = add("QuantizeLinear", add("Div", x, maxima), step, zero_point)
        product = add("com.microsoft.MatMulIntegerToFloat", quantized, integers, step, scales, zero_point)
        return add("Mul", product, maxima)

    def create_model(self, inputs: list[onnx.ValueInfoProto], embeddings: Value, size: int) -> onnx.ModelProto:
        """Return the graph as a model whose output is "embeddings" (rows, size)."""
        nodes = [*self.nodes, helper.make_node("Identity", [embeddings], ["embeddings"])]
        output = helper.make_tensor_value_info("embeddings", TensorProto.FLOAT, ["rows", size])
        opsets = {node.domain: 1 for node in nodes} | {"": OPSET_VERSION}
        return helper.make_model(
            helper.make_graph(nodes, "backbone", inputs, [output], self.constants),
            ir_version=_IR_VERSION,
            opset_imports=[helper.make_opsetid(*opset) for opset in opsets.items()],
        )


def build_int8_graph(
    build_graph: Callable[[GraphBuilder], onnx.ModelProto], calibration_inputs: Mapping[str, np.ndarray]
) -> onnx.ModelProto:
    """Run the float32 graph on `calibration_inputs`, and build it again with int8 layers that suit their inputs."""
    builder = GraphBuilder()
    model = build_graph(builder)
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, builder.linear_inputs))
    _, *linear_inputs = create_session(model.SerializeToString(), 1)(calibration_inputs)
    return build_graph(GraphBuilder([InputStatistics(x.mean(0), np.abs(x).max(0)) for x in linear_inputs]))
