"""The nearest-class-mean term, against its formula."""

import pytest
import torch
from torch.nn.functional import normalize, one_hot

from lifelong.encoders.layout import FeatureLayout
from lifelong.linear.head import RidgeHead
from lifelong.linear.nearest_mean import NearestMean


def fit_rows(x, y, weights, class_count):
    """Return the term with a factor of 1, and the weighted mean of `x`."""
    mean, memberships = weights @ x / weights.sum(), one_hot(y, class_count) * weights[:, None]
    return NearestMean(torch.arange(x.shape[1]), (x - mean).T @ memberships, memberships.sum(0), 1.0), mean


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("group", [[1], [1, 5, 9]])
def test_score_held_out_equals_refitting_without_group(group, class_count):
    x = 50 * torch.randn(20, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    y, weights = torch.arange(20) % class_count, torch.linspace(1, 3, 20).double()
    term, mean = fit_rows(x, y, weights, class_count)
    group_sum, group_weight = weights[group] @ (x[group] - mean), weights[group].sum()
    scores = term.score_held_out(x[1:2] - mean, y[1:2], group_sum[None], group_weight[None])
    weights[group] = 0
    refitted, mean = fit_rows(x, y, weights, class_count)
    torch.testing.assert_close(scores, (x[1:2] - mean) @ refitted.compute_weights())


def test_head_with_one_class_has_no_direction():
    head = RidgeHead(layout=FeatureLayout((8,), embedding_size=8, feature_version=2), feature_count=64, seed=0)
    head.add_rows(normalize(torch.randn(7, 8, generator=torch.Generator().manual_seed(0))), torch.zeros(7).long())
    head.solve()
    assert head.solution["weights"][0].abs().max() < 1e-9
