"""Vectorized per-example gradients, against a loop over rows."""

import torch
from torch.nn.functional import cross_entropy

from lifelong.networks.architectures import build_resnet18
from lifelong.networks.network import Network
from lifelong.training.batch import Batch
from lifelong.training.per_example import average_example_gradients


def test_average_example_gradients_matches_loop_and_restores_compute_dtype():
    torch.manual_seed(0)
    network = Network(build_resnet18((3, 8, 8), 2), (3, 8, 8)).eval()
    network.head.resize(3)
    torch.nn.init.normal_(network.head.weight)
    batch, parameters = Batch(torch.randn(5, 3, 8, 8), torch.randint(3, (5,))), list(network.parameters())
    row_gradients = [
        torch.autograd.grad(cross_entropy(network(x[None])[:, 0], y[None]), parameters)
        for x, y in zip(*batch, strict=True)
    ]
    expected = [torch.stack(gradients).square().mean(0) for gradients in zip(*row_gradients, strict=True)]
    network.compute_dtype = torch.bfloat16
    actual = average_example_gradients(network, parameters, batch, cross_entropy, torch.square)
    torch.testing.assert_close(actual, expected)
    assert network.compute_dtype == torch.bfloat16
