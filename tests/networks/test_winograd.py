"""The Winograd convolution, against PyTorch's direct one in float64."""

import copy
from functools import partial

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import conv2d

from lifelong.networks.network import Network
from lifelong.networks.winograd import WinogradConvolution, WinogradMode
from lifelong.runtime.device import cpu_supports


def assert_close_in_norm(actual, expected):
    assert actual.shape == expected.shape
    assert (actual - expected).norm() <= 5e-5 * expected.norm()


def compute_derivatives(convolve, x, weight, create_graph=False):
    """Return the output and the gradients of a loss, or with `create_graph` those of a gradient penalty."""
    x, weight = x.clone().requires_grad_(), weight.clone().requires_grad_()
    output = convolve(x, weight)
    gradients = torch.autograd.grad(output.square().sum(), (x, weight), create_graph=create_graph)
    if create_graph:
        gradients = torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), (x, weight))
    return output, *gradients


def uses_winograd(function):
    with pytest.MonkeyPatch.context() as patch:
        calls, apply = [], WinogradConvolution.apply
        patch.setattr(WinogradConvolution, "apply", lambda *arguments: calls.append(1) or apply(*arguments))
        function()
    return bool(calls)


@given(st.tuples(st.integers(1, 4), st.integers(1, 5), st.integers(1, 11), st.integers(1, 11)), st.booleans())
@example((19, 3, 16, 16), False)  # two chunks of different sizes
def test_output_and_gradients_match_direct_convolution(shape, create_graph):
    torch.manual_seed(0)
    x, weight = torch.randn(shape), torch.randn(4, shape[1], 3, 3)
    actual = compute_derivatives(WinogradConvolution.apply, x, weight, create_graph)
    expected = compute_derivatives(partial(conv2d, padding=1), x.double(), weight.double(), create_graph)
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert_close_in_norm(actual_tensor, expected_tensor)


@pytest.mark.parametrize(
    ("options", "size", "is_replaced"),
    [
        ({}, 8, True),
        ({"bias": False}, 7, True),
        ({"padding_mode": "reflect"}, 8, False),
        ({"padding": 0}, 8, False),
        ({"stride": 2}, 8, False),
        ({"dilation": 2}, 8, False),
        ({"groups": 2}, 8, False),
        ({"in_channels": 16}, 8, False),
        ({}, 5, False),
    ],
)
def test_mode_replaces_only_supported_layers(options, size, is_replaced):
    torch.manual_seed(0)
    layer = nn.Conv2d(**{"in_channels": 160, "out_channels": 96, "kernel_size": 3, "padding": 1} | options)
    layer, x = layer.to(memory_format=torch.channels_last), torch.randn(8, layer.in_channels, size, size)
    expected = layer(x)
    with WinogradMode():
        assert uses_winograd(lambda: assert_close_in_norm(layer(x), expected)) == is_replaced


@pytest.mark.skipif(not cpu_supports("avx2"), reason="needs an x86 processor")
def test_network_uses_winograd_only_to_train_channels_last_weights_in_float32():
    body, x = nn.Conv2d(80, 80, 3, padding=1), torch.randn(8, 80, 8, 8)
    contiguous = Network(copy.deepcopy(body), x.shape[1:])
    network = Network(body.to(memory_format=torch.channels_last), x.shape[1:])
    assert uses_winograd(lambda: network.train()(x))
    assert not uses_winograd(lambda: network.eval()(x))
    assert not uses_winograd(lambda: contiguous.train()(x))
    network.compute_dtype = torch.bfloat16
    assert not uses_winograd(lambda: network.train()(x))
