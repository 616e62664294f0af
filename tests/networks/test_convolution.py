"""Strided 1x1 convolutions with few input channels, which overflow a oneDNN buffer in channels-last format."""

import copy
import os
import subprocess
import sys

import numpy as np
import torch
from torch import nn

from lifelong import Learner
from lifelong.networks.architectures import build_body
from lifelong.networks.network import Network


class FunctionalConvolution(nn.Module):
    def __init__(self, channel_count):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, channel_count, 1, 1))

    def forward(self, x):
        return nn.functional.conv2d(x, weight=self.weight, stride=2)


def check_gradients(body, input_shape):
    """Compare float32 gradients with float64 gradients, which PyTorch computes without oneDNN."""
    memory_format = torch.channels_last if len(input_shape) == 3 else torch.channels_last_3d
    x = torch.randn(10, *input_shape).to(memory_format=memory_format)
    reference = copy.deepcopy(body).double()
    Network(body, input_shape).compute_features(x).square().mean().backward()
    reference.eval()(x.double()).square().mean().backward()
    for actual, expected in zip(body.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(actual.grad.double(), expected.grad, atol=1e-4, rtol=1e-3)


def check_narrow_convolutions():
    torch.manual_seed(0)
    for thread_count in (1, 2):
        torch.set_num_threads(thread_count)
        for channel_count in (1, 3, 7, 8, 15):
            input_shape = (channel_count, 32, 32)
            check_gradients(nn.Conv2d(channel_count, 8, 1, 2), input_shape)
            check_gradients(nn.Conv2d(channel_count, 8, 1, (1, 2)).to(memory_format=torch.channels_last), input_shape)
            check_gradients(FunctionalConvolution(channel_count), input_shape)
            check_gradients(nn.ConvTranspose2d(8, channel_count, 1, 2, output_padding=1), (8, 16, 16))
            check_gradients(nn.Conv3d(channel_count, 8, 1, 2), (channel_count, 16, 16, 16))
    torch.set_num_threads(1)
    for name in ("resnet18", "preact18"):
        check_gradients(build_body(name, None, (3, 32, 32), width=3, batch_norm=False), (3, 32, 32))
    # EWC also differentiates under vmap.
    images = np.random.default_rng(0).integers(0, 256, (20, 32, 32, 3), dtype=np.uint8)
    Learner("ewc", backbone="resnet18", width=3, epochs=1, precision="float32", device="cpu").learn(images, [0, 1] * 10)


def test_narrow_strided_pointwise_convolutions_have_correct_gradients():
    # oneDNN reads the variable once per process, and the overflow can crash or deadlock that process.
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    subprocess.run([sys.executable, "-X", "faulthandler", __file__], env=environment, check=True, timeout=120)


if __name__ == "__main__":
    check_narrow_convolutions()
