"""The routers' in-distribution scores."""

import numpy as np
import pytest
from sklearn.datasets import make_classification

from lifelong import Learner


@pytest.mark.parametrize("method", ["driftnet", "lrfr"])
def test_ridge_router_with_near_duplicate_rows_flags_few_known_rows_and_most_outliers(method):
    x, y = make_classification(1300, 24, n_informative=12, n_classes=4, class_sep=2, random_state=0)
    rng, repeat_counts = np.random.default_rng(0), np.where(np.arange(300) < 60, 5, 1)
    train_x, train_y = x[:300].repeat(repeat_counts, 0), y[:300].repeat(repeat_counts)
    learner = Learner(method, features=512, epochs=5)
    learner.learn(train_x + rng.normal(0, 0.01, train_x.shape), train_y)

    def compute_unknown_fraction(rows):
        return np.concatenate([chunk.unknown for chunk in learner.predictions(rows)]).mean()

    assert 0.02 < compute_unknown_fraction(x[300:]) < 0.09
    assert compute_unknown_fraction(rng.normal(0, 12, (200, 24))) > 0.9
