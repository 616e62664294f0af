"""Naive Bayes on term counts, against its formula."""

import torch

from lifelong.linear.naive_bayes import fit_naive_bayes


def test_score_held_out_equals_weights_without_row():
    counts = 40 * torch.randint(3, (12, 30), generator=torch.Generator().manual_seed(0)).float()
    y = torch.arange(12) % 3
    sums = torch.zeros(3, 30).index_add(0, y, counts)
    model = fit_naive_bayes(sums, 12)
    for row, class_index, scores in zip(counts, y, model.score_held_out(counts, y, counts), strict=True):
        smoothed = sums.index_add(0, class_index, -row[None]) + model.pseudocount * model.background
        log_ratios = (smoothed / smoothed.sum(1, keepdim=True) / model.background).log()
        torch.testing.assert_close(scores, 0.02 / 127 * log_ratios @ row)
