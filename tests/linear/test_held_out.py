"""Held-out scores, against refitting without the rows."""

import pytest
import torch

from lifelong.encoders.layout import FeatureLayout
from lifelong.linear.held_out import RowSample, compute_row_keys, find_near_duplicates, hold_out_groups
from lifelong.linear.records import HeldOutRecords, summarize_scores
from lifelong.linear.ridge import factorize


def create_matrix(*shape, seed=0):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("max_weight", [1, 4])
@pytest.mark.parametrize("group", [[3], [5, 0, 9]])
def test_hold_out_groups_equals_refitting_without_group(group, max_weight):
    x, y, penalty = create_matrix(20, 30), create_matrix(20, 2, seed=1), torch.linspace(1, 3, 30).double()
    weights = torch.linspace(1, max_weight, 20).double()
    x, y = (values - weights @ values / weights.sum() for values in (x, y))
    root = factorize(x.T * weights @ x, penalty)
    residuals = y - x @ root.solve(x.T * weights @ y)
    fit = hold_out_groups(x, residuals, weights, [torch.tensor(group)], root, float(weights.sum()))
    weights[group] = 0
    x, y = (values - weights @ values / weights.sum() for values in (x, y))
    inverse, row = torch.linalg.inv(x.T * weights @ x + penalty.diag()), x[group[0]]
    torch.testing.assert_close(fit.residuals[0], y[group[0]] - row @ inverse @ (x.T * weights @ y), atol=1e-3, rtol=0)
    assert float(fit.leverages[0]) == pytest.approx(float(row @ inverse @ row), rel=1e-3)


def test_find_near_duplicates_groups_only_close_rows_of_one_class():
    x = create_matrix(12, 40).float()
    x[[7, 11]] = x[1] + 0.05 * x[[7, 11]]
    groups = find_near_duplicates(x, (torch.arange(12) == 11).long(), 3, FeatureLayout((40,), embedding_size=40))
    assert [group.tolist() for group in groups] == [[0], [1, 7], [2]]


def test_row_sample_is_independent_of_row_order():
    x, forward, backward = create_matrix(50, 4).float(), RowSample(), RowSample()
    forward.add_rows(x, torch.arange(50))
    for indices in torch.arange(50).flip(0).split(7):
        backward.add_rows(x[indices], indices)
    assert torch.equal(forward.y, backward.y)


def test_remove_keys_with_rounding_errors_removes_exactly_those_records():
    x, records = torch.nn.functional.normalize(create_matrix(500, 384)), HeldOutRecords()
    records.extend({"keys": compute_row_keys(x), "row_counts": torch.arange(500), "sampling_weights": torch.ones(500)})
    records.remove_keys(compute_row_keys(x[:200] * (1 + 1e-6 * create_matrix(200, 384, seed=1))))
    assert records.columns["row_counts"].tolist() == list(range(200, 500))


@pytest.mark.parametrize("class_count", [1, 2, 13, 150])
def test_summarize_scores_approximates_softmax_denominator(class_count):
    scores, own = 2 * create_matrix(8, class_count).float(), torch.arange(8) % class_count
    summary, multiplicities = summarize_scores(scores, own)
    assert torch.equal(summary[:, 0], scores[range(8), own])
    assert (multiplicities.sum(1) == class_count).all()
    torch.testing.assert_close((summary + multiplicities.log()).logsumexp(1), scores.logsumexp(1), atol=0.05, rtol=0)
