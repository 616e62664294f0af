"""The uncertainty measures, against their definitions."""

import numpy as np
import pytest
import torch

from lifelong.routing.uncertainty import (
    UNCERTAINTY_MEASURES,
    compute_entropy,
    compute_hard_variance,
    compute_soft_variance,
    pool_scores,
)


def test_uncertainty_measures_match_definitions():
    torch.manual_seed(0)
    outputs = torch.randn(6, 5, 4).softmax(2)
    for row_index in range(5):
        probabilities = outputs[:, row_index].numpy()
        votes, mean = np.eye(4)[probabilities.argmax(1)], probabilities.mean(0)
        assert compute_soft_variance(outputs)[row_index] == pytest.approx(np.cov(probabilities.T).trace(), rel=1e-4)
        assert compute_hard_variance(outputs)[row_index] == pytest.approx(np.cov(votes.T).trace())
        assert compute_entropy(outputs)[row_index] == pytest.approx(-(mean @ np.log(mean)), rel=1e-4)


@pytest.mark.parametrize("measure", UNCERTAINTY_MEASURES.values())
def test_uncertainty_of_single_low_confidence_expert_exceeds_that_of_agreeing_group(measure):
    assert measure(torch.tensor([[[0.6, 0.4]]])) > measure(torch.tensor([[[0.95, 0.05]], [[0.9, 0.1]]]))


def test_pool_scores_with_partial_last_pool_sums_each_pool():
    assert pool_scores(torch.arange(5.0)[:, None], 2)[:, 0].tolist() == [1, 1, 5, 5, 4]
