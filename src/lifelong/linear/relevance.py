"""Ridge penalties by automatic relevance determination, shared between the bands of one kind and of one column.

The log prior variance of a band's weights is a sum of *effects*: one for its kind, one for each of its columns, and one
of its own. A column that is useless alone therefore also switches off its products, and thousands of bands are tuned
from little data. The effects have Gaussian priors, and maximize the marginal likelihood.
"""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from lifelong.linear.feature_map import Band, BandedFeatureMap
from lifelong.linear.ridge import (
    MIN_FEATURE_VARIANCE,
    MIN_PENALTY,
    RidgeFit,
    compute_low_rank_factor,
    factorize,
    solve_factorized,
)

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_PROBE_COUNT = 64
_MAX_ITERATION_COUNT, _MAX_WIDE_ITERATION_COUNT = 4, 7
_MIN_WIDE_BAND_COUNT = 1000  # with so many bands, useless columns take longer to switch off
_TOLERANCE = 0.15  # the root mean square change of the log penalties at which they have converged
_MAX_ACCELERATION = 5.0
_MIN_CROSS_PRODUCT = 1e-4  # below it, the target is constant and says nothing about the penalties
_KIND_STD, _COLUMN_STD, _BAND_STD = 3.0, 2.0, 0.7  # of the effects' priors
_MAX_EFFECT_STEP = 3.0
_OVERRELAXATION = 1.5  # MacKay's update switches a band off slowly
_NOISE_PSEUDOCOUNT = 10  # rows of pure noise, which keep a small separable table from being interpolated


def _build_effects(bands: list[Band], kind_indices: np.ndarray) -> tuple["csr_array", np.ndarray]:
    """Return the matrix (bands, effects) that sums each band's effects, and their prior standard deviations."""
    from scipy.sparse import csr_array

    kind_count = kind_indices.max() + 1
    column_count = max(max(band.columns, default=-1) for band in bands) + 1
    entries = []
    for index, band in enumerate(bands):
        entries += [(index, kind_indices[index], 1.0), (index, kind_count + column_count + index, 1.0)]
        entries += [(index, kind_count + column, min(1.0, 2 / len(band.columns))) for column in band.columns]
    rows, columns, values = zip(*entries, strict=True)
    stds = np.repeat([_KIND_STD, _COLUMN_STD, _BAND_STD], [kind_count, column_count, len(bands)])
    return csr_array((values, (rows, columns))), stds


def compute_step(
    effects: np.ndarray, design: "csr_array", stds: np.ndarray, degrees: np.ndarray, costs: np.ndarray
) -> np.ndarray:
    """Return one step of MacKay's (1992) iteration, which scales a lone band's prior variance by `costs / degrees`.

    Per band, `degrees` is the effective number of parameters, and `costs` the penalty term over the noise variance.
    """
    from scipy.optimize import minimize

    transposed = design.T.tocsr()
    scales = (transposed.power(2) @ (degrees + costs) / (2 * _OVERRELAXATION) + 2 / stds**2) ** -0.5  # preconditioner

    def compute_loss(scaled_step: np.ndarray) -> tuple[float, np.ndarray]:
        step = scaled_step * scales
        log_ratios, standardized = design @ step / _OVERRELAXATION, (effects + step) / stds
        new_costs = costs * np.exp(-log_ratios)
        loss = _OVERRELAXATION * (degrees * log_ratios + new_costs).sum() + standardized @ standardized
        return loss, scales * (transposed @ (degrees - new_costs) + 2 * standardized / stds)

    result = minimize(compute_loss, np.zeros(len(effects)), jac=True, method="L-BFGS-B", options={"maxiter": 30})
    return result.x * scales


def _estimate_step_factor(last_changes: np.ndarray, changes: np.ndarray, last_factor: float) -> float:
    """Return the secant method's multiple of a step. With noisy labels, the plain iteration needs many equal steps."""
    remaining_fraction = float(changes @ last_changes / (last_changes @ last_changes))
    return min(max(last_factor / max(1 - remaining_fraction, 1e-3), 0.5), _MAX_ACCELERATION)


def solve_with_relevance(
    scatter: Tensor, cross: Tensor, total_squares: float, row_count: int, feature_map: BandedFeatureMap
) -> RidgeFit:
    """Solve as `solve_ridge` does, with tuned penalties. The iterations are few, which bounds the time."""
    bands, band_indices = feature_map.bands, feature_map.band_indices
    kinds = list(dict.fromkeys(band.kind for band in bands))
    kind_indices = np.array([kinds.index(band.kind) for band in bands])
    feature_kinds = torch.from_numpy(kind_indices)[band_indices]
    kind_variances = feature_kinds.bincount(scatter.diagonal().cpu() / row_count + MIN_FEATURE_VARIANCE)
    initial_penalty = (kind_variances / torch.tensor([kind.initial_share for kind in kinds]))[feature_kinds]
    design, stds = _build_effects(bands, kind_indices)
    effects, output_count = np.zeros(len(stds)), max(1, cross.shape[1] - 1)  # one-hot targets sum to 1
    low_rank_factor = compute_low_rank_factor(scatter, row_count)
    root = factorize(scatter, initial_penalty, low_rank_factor)
    probes = torch.rand(len(scatter), _PROBE_COUNT, generator=torch.Generator().manual_seed(0)).round() * 2 - 1
    min_penalty = max(MIN_PENALTY, 1e-8 * float(scatter.diagonal().sum()))
    has_columns, last_changes, factor = any(band.columns for band in bands), None, 1.0
    iteration_count = _MAX_WIDE_ITERATION_COUNT if len(bands) >= _MIN_WIDE_BAND_COUNT else _MAX_ITERATION_COUNT
    for _ in range(iteration_count if cross.abs().max() > _MIN_CROSS_PRODUCT else 0):
        # Hutchinson's estimate of the diagonal of I − P^½ (scatter + P)⁻¹ P^½ has little noise where that is small.
        scaled_probes = probes * root.penalty.sqrt()[:, None]
        weights, solved = root.solve(torch.cat([cross, scaled_probes], 1)).split([cross.shape[1], _PROBE_COUNT], 1)
        degrees = band_indices.bincount(1 - (scaled_probes * solved).mean(1)).clamp(min=1e-6)
        squares = (
            max(total_squares - float((weights * cross).sum()), 0) + total_squares * _NOISE_PSEUDOCOUNT / row_count
        )
        costs = band_indices.bincount(root.penalty * weights.square().sum(1)) * max(row_count - 1, 1) / squares
        step = compute_step(effects, design, stds, output_count * degrees.numpy(), output_count * costs.numpy())
        changes = design @ step * (degrees / degrees.sum()).sqrt().numpy()
        if last_changes is not None and not has_columns:
            factor = _estimate_step_factor(last_changes, changes, factor)
        if factor * np.linalg.norm(changes) < _TOLERANCE:
            break
        effects, last_changes = effects + (factor * step).clip(-_MAX_EFFECT_STEP, _MAX_EFFECT_STEP), changes
        penalty = initial_penalty * torch.from_numpy(np.exp(-(design @ effects)))[band_indices]
        del root  # frees the factor before the next one is allocated
        root = factorize(scatter, penalty.clamp(min=min_penalty), low_rank_factor)
    return solve_factorized(root, cross, total_squares)
