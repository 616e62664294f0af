"""The flat optimizer, against `torch.optim`."""

import pytest
import torch

from lifelong.training.optimizer import FlatOptimizer, orthogonalize_matrix
from lifelong.training.parameters import FlatParameters


@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_flat_optimizer_matches_torch_optim(name):
    torch.manual_seed(0)
    layer, reference_layer = (torch.nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last) for _ in range(2))
    reference_layer.load_state_dict(layer.state_dict())
    weights = FlatParameters(layer.parameters())
    optimizer = FlatOptimizer(name, weights, 0.9, 0.1)
    options = {"lr": 0.01, "weight_decay": 0.1}
    reference_optimizer = (
        torch.optim.AdamW(reference_layer.parameters(), **options)
        if name == "adamw"
        else torch.optim.SGD(reference_layer.parameters(), momentum=0.9, **options)
    )
    for x in torch.randn(5, 2, 3, 6, 6):
        weights.gradient.zero_()
        reference_optimizer.zero_grad()
        for module in (layer, reference_layer):
            module(x).square().mean().backward()
        optimizer.step(weights.values, weights.gradient, 0.01)
        reference_optimizer.step()
    torch.testing.assert_close(layer.state_dict(), reference_layer.state_dict())


@pytest.mark.parametrize("shape", [(12, 40), (40, 12), (16, 16)])
def test_orthogonalize_matrix_applies_polynomial_to_singular_values(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    left, values, right = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(orthogonalize_matrix(matrix), left * values @ right)


def test_muon_matches_torch_muon_on_kernel_and_adamw_on_bias():
    torch.manual_seed(0)
    layer = torch.nn.Conv2d(4, 8, 3).to(memory_format=torch.channels_last)
    matrix, bias = layer.weight.detach().flatten(1).clone(), layer.bias.detach().clone()
    initial_matrix, weights = matrix.clone(), FlatParameters(layer.parameters())
    optimizer, options = FlatOptimizer("muon", weights, 0.9, 0.1), {"lr": 0.01, "weight_decay": 0.1}
    reference_optimizers = (
        torch.optim.Muon([matrix], momentum=0.9, adjust_lr_fn="match_rms_adamw", **options),
        torch.optim.AdamW([bias], **options),
    )
    for _ in range(5):
        weights.gradient.normal_()
        matrix.grad, bias.grad = layer.weight.grad.flatten(1).clone(), layer.bias.grad.clone()
        optimizer.step(weights.values, weights.gradient, 0.01)
        for reference_optimizer in reference_optimizers:
            reference_optimizer.step()
    torch.testing.assert_close(layer.bias.detach(), bias)
    # PyTorch iterates in bfloat16.
    assert (layer.weight.flatten(1) - matrix).norm() < 0.05 * (matrix - initial_matrix).norm()
