"""The replay methods, and their gradient rules against numerical optimization."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize

from lifelong import Learner
from lifelong.methods.replay.gem import project_gradient
from lifelong.methods.replay.mega import rotate_gradient


@pytest.mark.parametrize(
    ("method", "settings", "min_gain"),
    [
        ("er", {}, 0.4),
        ("derpp", {}, 0.4),
        ("derpp", {"beta": 0}, 0.1),
        ("gem", {}, 0.4),
        ("mega", {}, 0.4),
        ("mega", {"variant": 1}, 0.4),
    ],
)
def test_replay_without_task_names_outperforms_empty_buffer(digits, method, settings, min_gain):
    def measure_accuracy(capacity):
        learner = Learner(method, width=64, epochs=10, memory_rows=capacity, **settings)
        for label in range(0, 10, 2):
            learner.learn(*digits.get_train(label, label + 1))
        return digits.compute_accuracy(learner, *range(10))

    assert measure_accuracy(200) > measure_accuracy(0) + min_gain


@pytest.mark.parametrize("extra_reference", ["none", "duplicate", "opposite", "zero"])
def test_project_gradient_matches_constrained_minimization(extra_reference):
    torch.manual_seed(0)
    references = torch.randn(3, 6).double()
    gradient = torch.randn(6).double() - references[0] - references[1]
    extra_references = {
        "none": references[:0],
        "duplicate": references[:1],
        "opposite": -references[:1],
        "zero": references[:1] * 0,
    }
    references = torch.cat([references, extra_references[extra_reference]])
    constraint = {"type": "ineq", "fun": lambda v: references.numpy() @ v}
    expected = minimize(lambda v: ((v - gradient.numpy()) ** 2).sum(), np.zeros(6), constraints=constraint, tol=1e-12)
    np.testing.assert_allclose(project_gradient(gradient, references, 0), expected.x, atol=1e-4)
    assert (references @ project_gradient(gradient, references, 0.5) > -1e-4).all()


def test_rotate_gradient_matches_grid_search_over_angles():
    angle, thetas = 2.0, torch.linspace(0, 2.0, 20001)
    best_theta = thetas[(0.3 * thetas.cos() + 0.8 * (angle - thetas).cos()).argmax()]
    reference = 7 * torch.tensor([np.cos(angle), np.sin(angle)]).float()
    rotated = rotate_gradient(torch.tensor([3.0, 0.0]), reference, 0.3, 0.8)
    torch.testing.assert_close(rotated, 3 * torch.stack([best_theta.cos(), best_theta.sin()]), atol=2e-3, rtol=0)
