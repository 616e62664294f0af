"""The int8 product, against integer arithmetic in NumPy."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from lifelong.encoders.onnx_graph import build_int8_graph, quantize_weights
from lifelong.runtime.onnx import create_session


def apply_linear(x, weight, follows_gelu, calibration_x=None):
    def build_graph(graph):
        inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["tokens", x.shape[1]])]
        output = graph.add_linear(graph.add_node("Identity", "x"), weight, 0 * weight[:, 0], follows_gelu)
        return graph.create_model(inputs, output, len(weight))

    model = build_int8_graph(build_graph, {"x": x if calibration_x is None else calibration_x})
    return create_session(model.SerializeToString(), 1)({"x": x})[0]


@pytest.mark.parametrize(("value", "follows_gelu"), [(5, False), (5, True), (-0.17, True)])
def test_add_linear_with_extreme_values_does_not_saturate(value, follows_gelu):
    x, weight = np.full((3, 64), value, np.float32), np.ones((2, 64), np.float32) * np.float32([[1], [-2]])
    np.testing.assert_allclose(apply_linear(x, weight, follows_gelu), x @ weight.T, rtol=1e-4)
    integers = quantize_weights(weight)[0].astype(int)
    assert np.abs(255 * (integers[::2] + integers[1::2])).max() < 2**15  # also on hardware that cannot saturate


def test_add_linear_with_rows_of_different_scales_matches_per_row_quantization():
    generator = np.random.default_rng(0)
    x = generator.standard_normal((4, 32), np.float32) * np.float32([[1e-3], [1], [1e3], [0]])
    weight = generator.uniform(-1, 1, (8, 32)).astype(np.float32)
    weight[0] = 1  # with the calibration rows, no channel is rescaled
    integers, scales = quantize_weights(weight)
    steps = np.abs(x).max(1, keepdims=True).clip(1e-20) / 127
    actual = apply_linear(x, weight, False, calibration_x=np.float32([[1] * 32, [-1] * 32]))
    np.testing.assert_allclose(actual, np.rint(x / steps) @ integers * scales * steps, rtol=1e-4)


def test_add_linear_with_outlier_channel_keeps_other_channels():
    generator = np.random.default_rng(0)
    x, weight = (generator.standard_normal((50, 32), np.float32) for _ in range(2))
    x[:, 0], weight[:, 0] = 1000, 1e-3  # a shared scale would round all other channels to zero
    assert np.abs(apply_linear(x, weight, False) - x @ weight.T).max() < 0.5
