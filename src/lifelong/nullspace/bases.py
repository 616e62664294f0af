"""Rules that derive the protected subspace of a layer from the uncentered covariance of its inputs.

A *basis* B has shape (inputs, rank), and defines the projector I − B Bᵀ. *Energy* is the covariance's trace.
"""

import torch
from torch import Tensor


def decompose_covariance(covariance: Tensor, use_float64: bool = True) -> tuple[Tensor, Tensor]:
    """Return the eigenvalues in descending order and their eigenvectors, omitting inputs that were always zero."""
    active = (covariance.diagonal() > 0).nonzero()[:, 0]
    dtype = torch.float64 if use_float64 else covariance.dtype
    values, vectors = torch.linalg.eigh(covariance[active][:, active].to(dtype))
    padded_vectors = vectors.new_zeros(len(covariance), len(active)).index_copy_(0, active, vectors.flip(1))
    return values.flip(0).clamp(min=0), padded_vectors


def count_protected_directions(eigenvalues: Tensor, max_residual_energy: float, dtype: torch.dtype) -> int:
    """Return the smallest number of leading eigenvalues that leaves at most `max_residual_energy`.

    Eigenvalues within the rounding error of `dtype` count as zero, so a limit of 0 gives the true rank.
    """
    nonzero = eigenvalues[eigenvalues > 10 * torch.finfo(dtype).eps * eigenvalues[:1].sum()]
    return int((nonzero.flip(0).cumsum(0) > max_residual_energy).sum())


def compute_energy_basis(covariance: Tensor, leak: float) -> Tensor:
    """Protect all but the fraction `leak` of the energy."""
    values, vectors = decompose_covariance(covariance, use_float64=leak < 1e-3)
    return vectors[:, : count_protected_directions(values, leak * float(values.sum()), covariance.dtype)]


def compute_threshold_basis(covariance: Tensor, factor: float) -> Tensor:
    """Apply the published rule: protect the directions whose eigenvalue exceeds `factor` times the smallest.

    If an input was always zero, the smallest eigenvalue is zero, and every direction with energy is protected.
    """
    values, vectors = decompose_covariance(covariance)
    if len(values) < len(covariance):
        return compute_energy_basis(covariance, 0)
    return vectors[:, values > factor * values[-1]]


def compute_channel_block_basis(covariance: Tensor, channel_columns: Tensor, factor: float) -> Tensor:
    """Apply the published rule to the diagonal blocks of some input channels, and protect every other column.

    `channel_columns` (channels, kernel positions) has the columns of each channel. Correlations between channels are
    ignored, so the result does not protect the old outputs. LRFR's released program trains each task with it.
    """
    values, vectors = torch.linalg.eigh(covariance[channel_columns[:, :, None], channel_columns[:, None, :]].double())
    values = values.clamp(min=0)
    basis = torch.eye(len(covariance), dtype=covariance.dtype)
    basis[channel_columns[:, :, None], channel_columns[:, None, :]] = vectors.to(basis.dtype)
    is_protected = torch.ones(len(covariance), dtype=torch.bool)
    is_protected[channel_columns] = values > factor * values.min()
    return basis[:, is_protected]


def extend_basis(basis: Tensor, covariance: Tensor, leak: float) -> Tensor:
    """Apply GPM's rule: append the residual's leading directions until all but `leak` of the energy is covered."""
    basis = basis.to(covariance.device, torch.float64)
    projector = torch.eye(len(basis), dtype=basis.dtype, device=basis.device) - basis @ basis.T
    values, vectors = decompose_covariance(projector @ covariance.double() @ projector)
    max_residual_energy = max(leak, 10 * torch.finfo(covariance.dtype).eps) * float(covariance.trace())
    return torch.cat(
        [basis, vectors[:, : count_protected_directions(values, max_residual_energy, covariance.dtype)]], 1
    )


def compute_soft_basis(covariance: Tensor, alpha: float) -> Tensor:
    """Return the basis of OWM's projector α (αI + C)⁻¹, which is the closed form of its recursive update."""
    values, vectors = decompose_covariance(covariance)
    return vectors * (values / (values + alpha)).sqrt()


def compute_shared_basis(previous: Tensor, current: Tensor, size_fraction: float) -> Tensor:
    """Apply AdNS's rule: the null space is the best low-rank approximation of two concatenated null spaces.

    Their left singular vectors are the eigenvectors of the sum of the two projectors, 2I − P Pᵀ − Q Qᵀ. The result's
    null space has `size_fraction` of their mean dimension.
    """
    bases = torch.cat([previous.to(current.device, torch.float64), current.double()], 1)
    null_dimension = int(size_fraction * (len(bases) - bases.shape[1] / 2))
    return torch.linalg.eigh(bases @ bases.T).eigenvectors[:, null_dimension:]
