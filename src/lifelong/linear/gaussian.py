"""Class-conditional Gaussians with a shared covariance, estimated from running sums."""

from typing import TypedDict

import torch
from torch import Tensor
from torch.linalg import solve_triangular
from torch.nn.functional import pad


class GaussianStatistics(TypedDict):
    counts: Tensor  # (classes,)
    means: Tensor  # (classes, features)
    scatter: Tensor  # (features, features): the within-class scatter matrix


def create_statistics(feature_count: int) -> GaussianStatistics:
    zeros = torch.zeros(feature_count, feature_count, dtype=torch.float64)
    return {"counts": zeros[0, :0], "means": zeros[:0], "scatter": zeros}


def add_rows(statistics: GaussianStatistics, x: Tensor, class_indices: Tensor) -> GaussianStatistics:
    """Return the statistics with `x` (rows, features) added by Chan's update, which is stable under a large mean."""
    class_count = max(len(statistics["counts"]), int(class_indices.max()) + 1)
    added_count = class_count - len(statistics["counts"])
    counts, means = pad(statistics["counts"], (0, added_count)), pad(statistics["means"], (0, 0, 0, added_count))
    x, new_counts = x.double(), class_indices.bincount(minlength=class_count).double()
    new_means = torch.zeros_like(means).index_add_(0, class_indices, x) / new_counts.clamp(min=1)[:, None]
    centered, shift = x - new_means[class_indices], new_means - means
    new_fraction = new_counts / (counts + new_counts).clamp(min=1)
    return {
        "counts": counts + new_counts,
        "means": means + new_fraction[:, None] * shift,
        "scatter": statistics["scatter"] + centered.T @ centered + (shift.T * counts * new_fraction) @ shift,
    }


def remove_class(statistics: GaussianStatistics, class_index: int) -> GaussianStatistics:
    """Return the statistics with one class's count and mean zeroed."""
    is_kept = torch.arange(len(statistics["counts"])) != class_index
    return statistics | {"counts": statistics["counts"] * is_kept, "means": statistics["means"] * is_kept[:, None]}


def compute_distances(statistics: GaussianStatistics, x: Tensor, variance_floor: float) -> tuple[Tensor, Tensor]:
    """Return squared Mahalanobis distances (rows, classes), and the log determinant of the covariance.

    `variance_floor` is added to the diagonal. The distance to a class with no rows is infinite.
    """
    counts, means = statistics["counts"], statistics["means"]
    covariance = statistics["scatter"] / counts.sum().clamp(min=1)
    factor = torch.linalg.cholesky(covariance + variance_floor * torch.eye(len(covariance), dtype=torch.float64))
    origin = means[counts.argmax()]
    whitened = (solve_triangular(factor, (points - origin).T, upper=False).T for points in (x, means))
    return torch.cdist(*whitened).square().masked_fill(counts == 0, torch.inf), 2 * factor.diagonal().log().sum()


def compute_mean_variance(statistics: GaussianStatistics) -> float:
    return float(statistics["scatter"].diagonal().mean() / statistics["counts"].sum().clamp(min=1))


def fit_discriminant(statistics: GaussianStatistics, feature_count: int, shrinkage: float) -> tuple[Tensor, Tensor]:
    """Return the weights (features, classes) and bias of LDA on the first `feature_count` features."""
    covariance = statistics["scatter"][:feature_count, :feature_count] / statistics["counts"].sum().clamp(min=1)
    variance_floor = shrinkage * covariance.diagonal().mean() + 1e-4
    means = statistics["means"][:, :feature_count].T
    weights = torch.linalg.solve(covariance + variance_floor * torch.eye(feature_count), means)
    bias = (-(means * weights).sum(0) / 2).masked_fill(statistics["counts"] == 0, -1e9)
    return weights.float(), bias.float()
