"""Flat parameters."""

import torch
from torch import nn

from lifelong.training.parameters import FlatParameters


def test_compute_gradient_rms_matches_per_parameter_loop():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Linear(5, 2)).to(memory_format=torch.channels_last)
    weights = FlatParameters(network.parameters())
    weights.gradient.normal_()
    for actual, parameter in zip(weights.split(weights.compute_gradient_rms()), network.parameters(), strict=True):
        torch.testing.assert_close(actual, parameter.grad.square().mean().sqrt().expand_as(actual))
