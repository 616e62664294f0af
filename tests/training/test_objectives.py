"""Losses, against per-row loops."""

import pytest
import torch
from torch.nn.functional import cosine_similarity

from lifelong.training.objectives import compute_contrastive_loss


@pytest.mark.parametrize("seed", range(3))
def test_compute_contrastive_loss_matches_per_row_formula(seed):
    torch.manual_seed(seed)
    features, y = torch.randn(12, 5), torch.randint(0, 6, (12,))
    centered, total = features - features.mean(0), 0.0
    for row in range(len(y)):
        weights = {
            other: (cosine_similarity(centered[row], centered[other], 0) / 0.1).exp()
            for other in range(len(y))
            if other != row
        }
        losses = [-(weight / sum(weights.values())).log() for other, weight in weights.items() if y[other] == y[row]]
        total += sum(losses) / max(1, len(losses))
    torch.testing.assert_close(compute_contrastive_loss(features, y), total / len(y))
