"""The rules for the protected subspace, against their definitions."""

import pytest
import torch
from torch.nn.functional import pad

from lifelong.nullspace import bases


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def x(seed_torch):
    """Rows (500, 7) of rank 3, with standard deviations of 10, 1 and 0.01."""
    return torch.randn(500, 3) * torch.tensor([10, 1, 0.01]) @ torch.linalg.qr(torch.randn(7, 3)).Q.T


def test_compute_energy_basis_with_lower_leak_has_higher_rank(x):
    covariance = pad(x.T @ x, (0, 2, 0, 2)).double()
    assert [bases.compute_energy_basis(covariance, leak).shape[1] for leak in (0.1, 1e-3)] == [1, 2]
    assert bases.compute_energy_basis(x.double().T @ x.double(), 0).shape[1] < 7


def test_compute_threshold_basis_protects_eigenvalues_above_multiple_of_smallest():
    assert bases.compute_threshold_basis(torch.diag(torch.tensor([100.0, 20, 5, 1])), 10).shape[1] == 2


def test_extend_basis_is_orthonormal(x):
    covariance = pad(x.T @ x, (0, 2, 0, 2))
    basis = bases.extend_basis(bases.compute_energy_basis(covariance, 0.1), covariance, 1e-3)
    torch.testing.assert_close(basis.T @ basis, torch.eye(2).double(), atol=1e-5, rtol=0)


def test_compute_soft_basis_matches_owm_recursion():
    x, projector = torch.randn(5, 8).double(), torch.eye(8).double()
    for row in x:
        projector -= torch.outer(projector @ row, projector @ row) / (0.3 + row @ projector @ row)
    basis = bases.compute_soft_basis(x.T @ x, 0.3)
    torch.testing.assert_close(torch.eye(8).double() - basis @ basis.T, projector)


def test_compute_shared_basis_matches_svd_of_concatenated_null_spaces():
    previous, current = (torch.linalg.qr(torch.randn(10, 10).double()).Q for _ in range(2))
    basis = bases.compute_shared_basis(previous[:, :4], current[:, :6], size_fraction=0.8)
    null_basis = torch.linalg.svd(torch.cat([previous[:, 4:], current[:, 6:]], 1)).U[:, :4]
    torch.testing.assert_close(torch.eye(10).double() - basis @ basis.T, null_basis @ null_basis.T)


def test_compute_channel_block_basis_matches_threshold_rule_on_block_diagonal_covariance():
    inputs = torch.randn(50, 12, generator=torch.Generator().manual_seed(0)) * torch.arange(1, 13)
    covariance, columns = inputs.T @ inputs, torch.arange(12).view(3, 4).T[[0, 1, 3]]
    blocks = torch.block_diag(*(covariance[block][:, block] for block in columns))
    active_basis, active = bases.compute_threshold_basis(blocks, 30).float(), columns.flatten()
    expected = torch.eye(12)
    expected[active[:, None], active] = active_basis @ active_basis.T
    basis = bases.compute_channel_block_basis(covariance, columns, 30)
    assert 3 < basis.shape[1] < 11
    torch.testing.assert_close(basis @ basis.T, expected)
