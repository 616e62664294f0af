"""Low-rank updates of a head, against solving from the sums."""

import pytest
import torch
from torch.nn.functional import normalize

from lifelong.encoders.layout import FeatureLayout
from lifelong.linear import head as head_module
from lifelong.linear.head import RidgeHead
from lifelong.linear.held_out import RowSample
from lifelong.linear.ridge import factorize, solve_factorized, update_fit

TEXT_LAYOUT = FeatureLayout((40,), 40, feature_version=2, layer_sizes=(8, 8), lexical_size=24)
TABLE_LAYOUT = FeatureLayout((40,), 0, tuple(range(20)) * 2, feature_version=2)


def create_rows(row_count, seed=0):
    """Return rows of four overlapping classes."""
    centers = torch.randn(4, 40, generator=torch.Generator().manual_seed(100))
    generator, y = torch.Generator().manual_seed(seed), torch.arange(row_count) % 4
    return 2 * normalize(centers[y] + 2 * torch.randn(row_count, 40, generator=generator)), y


def create_head(layout, x, y):
    head, sample = RidgeHead(layout=layout, feature_count=128, seed=0), RowSample()
    head.add_rows(x, y)
    sample.add_rows(x, y)
    head.record_held_out_scores(sample, {})
    return head


@pytest.fixture
def factorizations(monkeypatch):
    """The penalty argument of each factorization from now on, which is None if it was tuned."""
    penalties, fit_ridge = [], head_module.fit_ridge
    monkeypatch.setattr(head_module, "fit_ridge", lambda *args: penalties.append(args[-1]) or fit_ridge(*args))
    return penalties


def test_update_fit_repeatedly_matches_explicit_inverse():
    x, y = torch.randn(2, 30, 12, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    penalty = torch.linspace(1e-3, 3e-3, 12).double()
    fit = solve_factorized(factorize(x[:20].T @ x[:20], penalty), x[:20].T @ y[:20], 1.0)
    probes = torch.linalg.solve(fit.root.multiply(torch.eye(12).double()), fit.leverage_sketch)
    for start, end in [(20, 21), (21, 26), (26, 30)]:
        fit = update_fit(fit, x[start:end], y[start:end], x[:end].T @ y[:end], float(y[:end].square().sum()))
    inverse = (x.T @ x + penalty.diag()).inverse()
    pairs = [(fit.weights, inverse @ x.T @ y), (fit.root.solve(torch.eye(12).double()), inverse)]
    for actual, expected in [*pairs, (fit.leverage_sketch, fit.root.multiply(probes))]:
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
    assert fit.residual_squares == pytest.approx(float((y - x @ fit.weights).square().sum()), rel=1e-4)


@pytest.mark.parametrize("update_size", [1, 7])
def test_text_updates_with_new_class_equal_joint_solution(update_size, factorizations):
    (x, y), (test_x, _) = create_rows(300), create_rows(500, seed=1)
    y[:250] = y[:250].where(y[:250] != 1, 0)
    head = create_head(TEXT_LAYOUT, x[:240], y[:240])
    for inputs, targets in zip(x[240:].split(update_size), y[240:].split(update_size), strict=True):
        head.add_rows_and_update(inputs, targets)
    assert len(factorizations) <= 10  # of up to 60 updates
    joint = create_head(TEXT_LAYOUT, x, y)
    assert all(map(torch.equal, head.moments.gram_blocks, joint.moments.gram_blocks))
    torch.testing.assert_close(head.score_windows(test_x), joint.score_windows(test_x), atol=1e-3, rtol=0)
    assert torch.equal(head.predict(test_x)[0].argmax(1), joint.predict(test_x)[0].argmax(1))


@pytest.mark.parametrize("is_regression", [False, True])
def test_table_updates_equal_reloading_and_retune_after_growth(is_regression, factorizations):
    x, y = create_rows(211)
    y = y.float() if is_regression else y
    head, reloaded = create_head(TABLE_LAYOUT, x[:200], y[:200]), create_head(TABLE_LAYOUT, x[:200], y[:200])
    factorizations.clear()
    for index in range(200, 210):
        head.add_rows_and_update(x[index, None], y[index, None])
    assert not factorizations
    reloaded.add_rows_and_update(x[200:205], y[200:205])
    state, reloaded = reloaded.state_dict(), RidgeHead(layout=TABLE_LAYOUT, feature_count=128, seed=0)
    reloaded.load_state_dict(state)
    reloaded.add_rows_and_update(x[205:210], y[205:210])
    torch.testing.assert_close(head.predict(x)[0], reloaded.predict(x)[0], atol=1e-3, rtol=0)
    head.add_rows_and_update(x[210:], y[210:])
    head.solve()
    assert [penalty is None for penalty in factorizations] == [False, True]
