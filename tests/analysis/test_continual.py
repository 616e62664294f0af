"""Metrics of a task sequence, against worked examples."""

import numpy as np
import pytest

from lifelong.analysis import continual

SCORE_MATRIX = [[0.9, None, None], [0.8, 0.7, None], [0.6, 0.8, 1.0]]


def test_compute_average_accuracy_averages_last_row():
    assert continual.compute_average_accuracy(SCORE_MATRIX) == pytest.approx(0.8)


def test_compute_backward_transfer_averages_changes_of_earlier_tasks():
    assert continual.compute_backward_transfer(SCORE_MATRIX) == pytest.approx((-0.3 + 0.1) / 2)


@pytest.mark.parametrize(("group_tasks", "expected"), [([[1, 1], [0, 0]], 1), ([[0, 0, 1, 1]], 0)])
def test_compute_adjusted_rand_index_scores_grouping(group_tasks, expected):
    assert continual.compute_adjusted_rand_index(group_tasks) == expected


def test_compute_retrieval_accuracy_requires_majority_of_task_in_group():
    assert continual.compute_retrieval_accuracy([[0, 0, 1], [1], [0, 1]], [0, 0, 1, 2], task_index=0) == 0.5


def test_compare_uncertainty_with_shifted_samples_is_significant():
    comparison = continual.compare_uncertainty(np.arange(20.0), np.arange(20.0) + 15)
    assert comparison["outside"] - comparison["inside"] == 15
    assert max(comparison["student_t_p"], comparison["mann_whitney_p"]) < 1e-4
