"""Calibrated probabilities, against a worked example."""

import torch

from lifelong.linear.calibration import compute_grouped_probabilities


def test_compute_grouped_probabilities_with_similar_classes_does_not_penalize_their_group():
    scores, class_groups = torch.tensor([[0.4, 0.15, 0.15, 0.15, 0.15]]), torch.tensor([7, 2, 2, 2, 2])
    by_class, by_summed_score = 0.4**2 / (0.4**2 + 4 * 0.15**2), 0.4**2 / (0.4**2 + 0.6**2)
    first_group, second_group = (by_class * by_summed_score) ** 0.5, ((1 - by_class) * (1 - by_summed_score)) ** 0.5
    assert by_class > 0.5 > first_group / (first_group + second_group)
    expected = torch.tensor([[first_group, *[second_group / 4] * 4]]) / (first_group + second_group)
    torch.testing.assert_close(compute_grouped_probabilities(scores, 2, class_groups), expected)
