"""Layers as matrices, and the recording of their inputs."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lifelong import ConfigError, Learner
from lifelong.nullspace import layers
from lifelong.nullspace.layers import record_covariances, to_matrix, unfold_inputs


@given(
    st.tuples(st.integers(1, 3), st.integers(1, 3)),
    st.integers(1, 2),
    st.integers(0, 2),
    st.integers(1, 2),
    st.booleans(),
    st.sampled_from(["zeros", "reflect"]),
)
def test_unfold_inputs_times_matrix_equals_convolution(kernel_size, stride, padding, dilation, has_bias, padding_mode):
    torch.manual_seed(0)
    layer = nn.Conv2d(3, 4, kernel_size, stride, padding, dilation, bias=has_bias, padding_mode=padding_mode)
    x = torch.randn(2, 3, 7, 6)
    patches = unfold_inputs(layer, x)
    torch.testing.assert_close(patches @ to_matrix(layer.weight, layer.bias).T, layer(x).movedim(1, -1).reshape(-1, 4))
    with record_covariances({"layer": layer}) as covariances:
        for row in x:
            layer(row[None])
    expected = sum(torch.outer(patch, patch) for patch in patches)
    torch.testing.assert_close(covariances["layer"], expected, atol=1e-4, rtol=1e-4)


def test_record_covariances_during_learn_unfolds_one_batch_at_a_time(digits, monkeypatch):
    batch_sizes = []
    monkeypatch.setattr(layers, "unfold_inputs", lambda layer, x: batch_sizes.append(len(x)) or unfold_inputs(layer, x))
    Learner("gpm", backbone="mlp", width=8, epochs=1, batch_size=16).learn(digits.x, digits.y, task=0)
    assert max(batch_sizes) == 16
    assert sum(batch_sizes) >= 2 * len(digits.y)


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ([nn.Linear(64, 8), nn.PReLU(), nn.BatchNorm1d(8)], r'"1" \(PReLU\) cannot be protected'),
        ([nn.Unflatten(1, (4, 4, 4)), nn.Conv2d(4, 4, 3, groups=2)], r'"1" \(Conv2d\) cannot be protected'),
        ([nn.Linear(64, 8)], "batch normalization scales, but `backbone` has none"),
    ],
)
def test_learn_with_unsupported_backbone_raises_config_error(digits, modules, message):
    with pytest.raises(ConfigError, match=message):
        Learner("lrfr", backbone=nn.Sequential(*modules)).learn(digits.x, digits.y)
