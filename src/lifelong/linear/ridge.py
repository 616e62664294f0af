"""Ridge regression from sums, with penalties that maximize the marginal likelihood."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import cholesky_ex, solve_triangular

from lifelong.errors import ModelFormatError

_PROBE_COUNT = 128  # Rademacher vectors in the leverage sketch
_NYSTROM_OVERSAMPLING = 32
_MAX_CORRECTION_RANK = 128  # beyond it, a new factorization costs less than applying the corrections
MIN_FEATURE_VARIANCE = 5.0  # keeps the penalty of a constant feature positive
MIN_PENALTY = 1e3  # above the rounding error of the integer sums, and negligible beside one row's 1e7


class InverseRoot(NamedTuple):
    """A matrix M with M Mᵀ = (scatter + penalty)⁻¹, as a linear operator on the device of the scatter matrix."""

    multiply_base: Callable[[Tensor], Tensor]
    multiply_base_transposed: Callable[[Tensor], Tensor]
    penalty: Tensor  # (features,), on the CPU
    device: torch.device
    corrections: tuple[Tensor, Tensor] | None = None  # (G, Z), both (features, rank): M is the base root minus G Zᵀ

    def multiply(self, values: Tensor) -> Tensor:
        product = self.multiply_base(values)
        return (
            product - self.corrections[0] @ (self.corrections[1].T @ values.double()) if self.corrections else product
        )

    def multiply_transposed(self, values: Tensor) -> Tensor:
        product = self.multiply_base_transposed(values)
        return (
            product - self.corrections[1] @ (self.corrections[0].T @ values.double()) if self.corrections else product
        )

    def is_updatable(self, penalty: Tensor) -> bool:
        """Return whether `update_fit` can continue from this root for a fit with `penalty`."""
        correction_rank = self.corrections[0].shape[1] if self.corrections else 0
        return correction_rank < _MAX_CORRECTION_RANK and torch.equal(penalty, self.penalty)

    def solve(self, values: Tensor) -> Tensor:
        """Return (scatter + penalty)⁻¹ `values`, on the CPU."""
        return self.multiply(self.multiply_transposed(values.to(self.device))).cpu()


@dataclass(frozen=True)
class RidgeFit:
    weights: Tensor  # (features, outputs); it is column-major, as are the sketch and the class sums
    leverage_sketch: Tensor  # (features, probes): ‖xᵀ sketch‖² estimates the leverage xᵀ (scatter + penalty)⁻¹ x
    feature_degrees_of_freedom: Tensor  # (features,): the diagonal of scatter (scatter + penalty)⁻¹
    degrees_of_freedom: float  # the effective number of parameters, including the intercept
    residual_squares: float  # the sum of squared training errors
    root: InverseRoot


def has_low_rank(row_count: float, feature_count: int) -> bool:
    """Return whether a scatter matrix of so few rows is solved faster through `compute_low_rank_factor`."""
    return 6 * (row_count + _NYSTROM_OVERSAMPLING) <= feature_count


def is_well_conditioned(scatter_diagonal: Tensor, penalty: Tensor) -> bool:
    """Return whether float32 suffices to factorize a scatter matrix plus `penalty`."""
    return bool(penalty.min() > 3e-7 * scatter_diagonal.sum())


def compute_low_rank_factor(scatter: Tensor, row_count: int) -> Tensor | None:
    """Return R (rank, features) with RᵀR = scatter by the Nyström method, or None if that would not save time.

    The rank can exceed `row_count`, for example after a class was forgotten, so the result is verified.
    """
    feature_count, device = len(scatter), scatter.device
    if not has_low_rank(row_count, feature_count):
        return None
    landmarks = torch.linspace(0, feature_count - 1, row_count + _NYSTROM_OVERSAMPLING).long().to(device)
    is_upper = torch.arange(feature_count, device=device) >= landmarks[:, None]
    landmark_rows = torch.where(is_upper, scatter[landmarks], scatter[:, landmarks].T)
    values, vectors = torch.linalg.eigh(landmark_rows[:, landmarks])
    is_nonzero = values > 1e-12 * values[-1] + 1e-6
    factor = (vectors[:, is_nonzero] / values[is_nonzero].sqrt()).T @ landmark_rows
    return factor if (factor.square().sum(0) - scatter.diagonal()).abs().sum() < MIN_PENALTY else None


def _factorize_low_rank(low_rank_factor: Tensor, penalty: Tensor) -> InverseRoot:
    """Apply Andrews' square-root update: M = P^-½ (I − Zᵀ L⁻ᵀ (L + I)⁻¹ Z), with Z = R P^-½ and L Lᵀ = I + Z Zᵀ."""
    scale, identity = penalty.rsqrt()[:, None], torch.eye(len(low_rank_factor)).to(low_rank_factor)
    z = low_rank_factor * scale.T
    lower = torch.linalg.cholesky(identity + z @ z.T)
    inner = solve_triangular(lower.T, solve_triangular(lower + identity, identity, upper=False), upper=True)
    return InverseRoot(
        lambda v: scale * (v - z.T @ (inner @ (z @ v))),
        lambda v: scale * v - z.T @ (inner.T @ (z @ (scale * v))),
        penalty.cpu(),
        low_rank_factor.device,
    )


def _factorize_dense(scatter: Tensor, penalty: Tensor) -> InverseRoot | None:
    """Use a Cholesky factorization, in float32 if conditioning allows. Return None if the matrix is indefinite."""
    for dtype in (
        (torch.float32, torch.float64) if is_well_conditioned(scatter.diagonal(), penalty) else (torch.float64,)
    ):
        lower = scatter.to(dtype, copy=True).T  # column-major, so that LAPACK works in place
        lower.diagonal().add_(penalty)
        lower, error_code = cholesky_ex(lower, out=(lower, lower.new_zeros((), dtype=torch.int32)))
        if not error_code:
            break
    else:
        return None
    return InverseRoot(
        lambda v: solve_triangular(lower.T, v.to(dtype), upper=True).double(),
        lambda v: solve_triangular(lower, v.to(dtype), upper=False).double(),
        penalty.cpu(),
        scatter.device,
    )


def factorize(scatter: Tensor, penalty: Tensor, low_rank_factor: Tensor | None = None) -> InverseRoot:
    """Factorize the upper triangle `scatter` plus the diagonal `penalty`, which is raised if the sum is indefinite."""
    if not (penalty.isfinite() & (penalty > 0)).all():  # raising it would never end
        raise ModelFormatError("The model's sums contradict each other. Restore the model from a backup.")
    penalty = penalty.to(scatter.device)
    if low_rank_factor is not None:
        return _factorize_low_rank(low_rank_factor, penalty)
    # Subtracted features can differ slightly from those added, for example on other hardware.
    return _factorize_dense(scatter, penalty) or factorize(scatter, penalty * 10)


def solve_ridge(
    scatter: Tensor, cross: Tensor, total_squares: float, penalty: Tensor, low_rank_factor: Tensor | None = None
) -> RidgeFit:
    """Minimize ‖Y − XW‖² + Σ penalty·W² for centered X and Y.

    `scatter` (features, features) is the upper triangle of XᵀX, `cross` (features, outputs) is XᵀY, `total_squares` is
    ‖Y‖², and `penalty` is (features,). It runs on the device of `scatter`, and returns tensors on the CPU.
    """
    return solve_factorized(factorize(scatter, penalty, low_rank_factor), cross, total_squares)


def solve_factorized(root: InverseRoot, cross: Tensor, total_squares: float) -> RidgeFit:
    cross = cross.to(root.device)
    probes = torch.rand(len(cross), _PROBE_COUNT, generator=torch.Generator().manual_seed(0)).round() * 2 - 1
    solved = root.multiply(torch.cat([root.multiply_transposed(cross), probes.to(cross) / _PROBE_COUNT**0.5], 1))
    weights, sketch = solved.cpu().T.contiguous().T.split([cross.shape[1], _PROBE_COUNT], 1)
    return _create_fit(root, weights, sketch, cross.cpu(), total_squares)


def _create_fit(root: InverseRoot, weights: Tensor, sketch: Tensor, cross: Tensor, total_squares: float) -> RidgeFit:
    per_feature = 1 - root.penalty * sketch.square().sum(1)
    residual = float(total_squares - (weights * cross).sum() - root.penalty @ weights.square().sum(1))
    degrees_of_freedom = 1 + max(0.0, float(per_feature.sum()))
    return RidgeFit(weights, sketch, per_feature, degrees_of_freedom, max(residual, 1e-9 * total_squares), root)


def update_fit(fit: RidgeFit, x: Tensor, y: Tensor, cross: Tensor, total_squares: float) -> RidgeFit:
    """Return the fit with xᵀx added to its scatter and xᵀy to its cross product, by Andrews' square-root update.

    `x` is (rows, features) and `y` is (rows, outputs), both float64. `cross` and `total_squares` are the new totals.
    The root must be on the CPU. The time is quadratic in the number of features, where a factorization's is cubic.
    """
    root, identity = fit.root, torch.eye(len(x), dtype=torch.float64)
    whitened = root.multiply_transposed(x.T)
    lower = torch.linalg.cholesky(identity + whitened.T @ whitened)
    gain = solve_triangular(lower.T, root.multiply(whitened), upper=True, left=False)
    weights = fit.weights.T.addmm(solve_triangular(lower, y - x @ fit.weights, upper=False).T, gain.T).T
    left = solve_triangular(lower + identity, gain, upper=False, left=False)
    sketch = fit.leverage_sketch.T.addmm((x @ fit.leverage_sketch).T, left.T, alpha=-1).T
    if root.corrections:
        left, whitened = torch.cat([root.corrections[0], left], 1), torch.cat([root.corrections[1], whitened], 1)
    return _create_fit(root._replace(corrections=(left, whitened)), weights, sketch, cross, total_squares)


def solve_with_tuned_penalties(
    scatter: Tensor, cross: Tensor, total_squares: float, row_count: int, band_indices: Tensor
) -> RidgeFit:
    """Call `solve_ridge` with one penalty per band of features, found by MacKay's (1992) fixed-point iteration.

    The penalties start high, because the iteration lowers them much faster than it raises them. The number of
    iterations is fixed, which bounds the time.
    """

    def sum_by_band(values: Tensor) -> Tensor:
        return torch.bincount(band_indices, values.cpu())

    variances = (sum_by_band(scatter.diagonal().double()) / band_indices.bincount() + 500) / row_count
    has_few_bands, low_rank_factor = len(variances) <= 2, compute_low_rank_factor(scatter, row_count)
    band_penalties = (variances + 0.05 * variances.mean()) * len(band_indices) * (0.5 if has_few_bands else 1.0)
    penalty = band_penalties[band_indices]
    fit = solve_ridge(scatter, cross, total_squares, penalty, low_rank_factor)
    for _ in range(2 if has_few_bands else 3):
        band_degrees = sum_by_band(fit.feature_degrees_of_freedom).clamp(min=1e-3)
        band_costs = sum_by_band(penalty * fit.weights.square().sum(1))
        if row_count - fit.degrees_of_freedom < 1 or band_costs.sum() <= 1e-9 * total_squares:
            break
        noise_variance = fit.residual_squares / (row_count - fit.degrees_of_freedom)
        # A pseudocount of 1 shrinks each ratio toward the overall ratio, which stabilizes small bands.
        ratios = noise_variance * (band_degrees + 1) / (band_costs + band_costs.sum() / band_degrees.sum())
        penalty = (penalty * ratios.clamp(1 / 30, 30)[band_indices]).clamp(min=MIN_PENALTY)
        fit = solve_ridge(scatter, cross, total_squares, penalty, low_rank_factor)
    return fit
