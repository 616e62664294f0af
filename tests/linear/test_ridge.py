"""The ridge solver, against explicit matrix inverses."""

import pytest
import torch

from lifelong.linear.ridge import compute_low_rank_factor, solve_ridge, solve_with_tuned_penalties


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.mark.parametrize(("row_count", "feature_count"), [(200, 60), (50, 600)])
def test_solve_ridge_matches_normal_equations(row_count, feature_count):
    x, y = torch.randn(row_count, feature_count).double(), torch.randn(row_count, 3).double()
    penalty, scatter = 20 + 50 * torch.rand(feature_count).double(), (x.T @ x).triu()
    factor = compute_low_rank_factor(scatter, row_count)
    assert (factor is None) == (row_count > feature_count)
    fit = solve_ridge(scatter, x.T @ y, float(y.square().sum()), penalty, factor)
    inverse = (x.T @ x + penalty.diag()).inverse()
    leverages = (x @ inverse @ x.T).diag()
    torch.testing.assert_close(fit.weights, inverse @ x.T @ y, atol=1e-5, rtol=0)
    assert fit.residual_squares == pytest.approx(float((y - x @ fit.weights).square().sum()), rel=1e-4)
    assert fit.degrees_of_freedom == pytest.approx(1 + float(leverages.sum()), rel=0.03)
    assert (x @ fit.leverage_sketch).square().sum(1).numpy() == pytest.approx(leverages.numpy(), rel=0.5)


def test_compute_low_rank_factor_with_rank_above_row_count_returns_none():
    x = 100 * torch.randn(90, 600).double()
    assert compute_low_rank_factor(x.T @ x, 50) is None


def test_solve_with_tuned_penalties_with_noise_bands_outperforms_uniform_penalty():
    x = 100 * torch.randn(300, 200).double()
    true_weights = torch.cat([torch.randn(50, 1), torch.zeros(150, 1)]).double()
    y = x @ true_weights + 200 * torch.randn(300, 1)
    fit = solve_with_tuned_penalties(x.T @ x, x.T @ y, float(y.square().sum()), 300, torch.arange(200) // 50)
    uniform_fits = [(x.T @ x + 10.0**exponent * torch.eye(200)).inverse() @ x.T @ y for exponent in range(2, 8)]
    assert (fit.weights - true_weights).norm() < 0.7 * min((weights - true_weights).norm() for weights in uniform_fits)
