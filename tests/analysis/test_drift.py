"""Drift statistics on synthetic features."""

import numpy as np
import pytest

from lifelong.analysis.drift import compute_drift


def test_compute_drift_within_plane_has_dimension_two():
    rng = np.random.default_rng(0)
    offsets = np.concatenate([np.zeros((1, 20, 2)), 3 * rng.standard_normal((200, 20, 2))])
    plane_basis = np.linalg.qr(rng.standard_normal((6, 2)))[0].T
    drift = compute_drift(rng.standard_normal((20, 6)) + offsets @ plane_basis)
    assert drift.dimension == 2
    assert drift.rate == pytest.approx(np.mean([np.cov(offsets[1:, index].T).trace() for index in range(20)]))


def test_compute_drift_of_constant_features_has_zero_rate():
    assert compute_drift(np.ones((5, 3, 2))).rate == 0
