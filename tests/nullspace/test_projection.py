"""Each form of the projection, against a dense projector."""

import pytest
import torch

from lifelong.nullspace.projection import LayerProjection, compute_inactive_update


@pytest.mark.parametrize("rank", [0, 2, 10, 19, 20])
def test_layer_projection_with_inactive_update_matches_dense_projector(rank):
    torch.manual_seed(0)
    basis = torch.linalg.qr(torch.randn(20, 20)).Q[:, :rank]
    columns, update = torch.arange(0, 20, 2), torch.randn(3, 10)
    expected = torch.zeros(3, 20).index_copy(1, columns, update) @ (torch.eye(20) - basis @ basis.T)
    active_update = LayerProjection(basis, columns).project(update)
    actual = compute_inactive_update(update, basis, columns).index_copy(1, columns, active_update)
    torch.testing.assert_close(actual, expected)
