"""Incremental Gaussian statistics, against their definition."""

import torch

from lifelong.linear.gaussian import add_rows, compute_distances, create_statistics


def test_compute_distances_after_chunked_updates_matches_definition():
    torch.manual_seed(0)
    x, y = torch.randn(90, 4).double() + 1e6, torch.arange(90) % 3
    statistics = add_rows(add_rows(create_statistics(4), x[:2], y[:2]), x[2:], y[2:])
    means = torch.stack([x[y == class_index].mean(0) for class_index in range(3)])
    covariance = (x - means[y]).T @ (x - means[y]) / 90 + 0.1 * torch.eye(4)
    expected = [[(row - mean) @ covariance.inverse() @ (row - mean) for mean in means] for row in x]
    distances, log_determinant = compute_distances(statistics, x, 0.1)
    torch.testing.assert_close(distances, torch.tensor(expected), atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(log_determinant, covariance.logdet())
