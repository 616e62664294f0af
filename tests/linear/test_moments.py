"""The running sums, against direct matrix products."""

import pytest
import torch

from lifelong.linear import moments
from lifelong.linear.moments import Moments


@pytest.mark.parametrize("has_integer_kernel", [True, False])
@pytest.mark.parametrize("row_count", [1, 7, 3000])
def test_add_rows_after_subtraction_is_exact(monkeypatch, has_integer_kernel, row_count):
    torch.manual_seed(0)
    monkeypatch.setattr(moments, "cpu_supports", lambda _: has_integer_kernel)
    x, y = torch.randint(100, 128, (row_count + 5, 300)), torch.randint(3, (row_count + 5,))
    sums = Moments(feature_count=300)
    sums.add_rows(x.float(), y)
    sums.add_rows(x[row_count:].float(), y[row_count:], sign=-1)
    x = x[:row_count]
    assert torch.equal(sums.gram_blocks[0].long(), (x.T @ x)[:256])
    centered = x.double() - x.double().mean(0)
    torch.testing.assert_close(sums.compute_scatter().triu(), (centered.T @ centered).triu())


def test_add_rows_with_terms_keeps_them_out_of_scatter():
    x = torch.randint(-127, 128, (9, 310), generator=torch.Generator().manual_seed(0))
    sums, y, indices = Moments(feature_count=300, term_count=10), torch.arange(9) % 2, torch.tensor([3, 255, 256, 299])
    for rows in (slice(5), slice(5, 6), slice(6, 9)):
        sums.add_rows(x[rows], y[rows])
    assert torch.equal(sums.sums.long(), torch.stack([x[::2].sum(0), x[1::2].sum(0)]))
    mean, expected = x[:, :300].double().mean(0), 8 * x[:, :300].double().T.cov().triu()
    torch.testing.assert_close(sums.compute_scatter().triu(), expected)
    torch.testing.assert_close(sums.compute_scatter_diagonal(mean), expected.diagonal())
    torch.testing.assert_close(sums.compute_scatter_submatrix(mean, indices), expected[indices][:, indices])


def test_add_rows_beyond_int32_does_not_overflow():
    sums = Moments(feature_count=2)
    for _ in range(40):
        sums.add_rows(torch.full((4096, 2), 127.0), torch.zeros(4096, dtype=torch.int64))
    assert sums.gram_blocks[0][0, 0] == 40 * 4096 * 127**2 > 2**31


def test_add_weighted_rows_and_scale_weights_match_dense_formulas():
    generator, moments = torch.Generator().manual_seed(0), Moments(feature_count=300)
    x, y = torch.randint(-127, 128, (40, 300), generator=generator), torch.arange(40) % 3
    weights = torch.rand(40, generator=generator).double()
    moments.add_rows(x[:10], y[:10])
    moments.scale_weights(0.5)
    moments.add_weighted_rows(x[10:], y[10:], weights[10:])
    weights[:10] = 0.5
    centered = x - weights @ x.double() / weights.sum()
    torch.testing.assert_close(moments.counts, y.bincount(weights))
    torch.testing.assert_close(moments.compute_scatter().triu(), (centered.T * weights @ centered).triu())
    moments.add_weighted_rows(x[y == 1], y[y == 1], -weights[y == 1])
    assert not moments.counts[1] and not moments.sums[1].any()
