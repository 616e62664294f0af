"""Ridge penalties of a text classifier in closed form, from how well each band of features separates the classes.

They are about as accurate as those that maximize the marginal likelihood, and need no factorization. They are powers of
two, so a few more rows rarely change them, and the solution can then be updated by low rank. Because they depend only
on the sums, the result is the same in whichever order the rows arrived.
"""

import torch
from torch import Tensor

from lifelong.linear.centered_sums import CenteredSums
from lifelong.linear.feature_map import EMBEDDING_KERNEL, BandedFeatureMap
from lifelong.linear.ridge import MIN_FEATURE_VARIANCE, MIN_PENALTY

_TYPICAL_SEPARATION = 0.25
_MIN_SEPARATION = 0.002
_PRIOR_EXPONENT = 0.9
_TYPICAL_CLASS_COUNT, _MAX_CLASS_COUNT = 8, 100


def estimate_separations(sums: CenteredSums, band_indices: Tensor, band_squares: Tensor) -> Tensor:
    """Return the fraction of each band's variance that is between classes, per unit of the targets' variance.

    It is Kelley's ε², which is unbiased, so it is near 0 for a band of noise. `band_squares` is each band's scatter.
    """
    class_count, residual_count = len(sums.counts), sums.row_count - len(sums.counts)
    if class_count == 1 or residual_count < 1:
        return torch.full_like(band_squares, _TYPICAL_SEPARATION)
    explained = band_indices.bincount(sums.compute_between_class_squares()) / band_squares
    unbiased = explained - (class_count - 1) * (1 - explained) / residual_count
    return (unbiased * sums.row_count / sums.total_squares).clamp(_MIN_SEPARATION, 2) + 1 / sums.row_count


def estimate_penalty(sums: CenteredSums, feature_map: BandedFeatureMap) -> Tensor:
    """Return the penalty (features,)."""
    band_indices = feature_map.band_indices
    band_squares = band_indices.bincount(sums.scatter_diagonal.clamp(min=0) + MIN_FEATURE_VARIANCE * sums.row_count)
    separations = estimate_separations(sums, band_indices, band_squares)
    shares = torch.tensor([band.kind.initial_share for band in feature_map.bands], dtype=torch.float64)
    overall = separations @ shares / shares.sum()
    prior_variances = (overall / _TYPICAL_SEPARATION) ** _PRIOR_EXPONENT * shares * separations / overall
    # Linear least squares masks classes when there are many, so the kernel's share grows with their number.
    is_kernel = torch.tensor([band.kind == EMBEDDING_KERNEL for band in feature_map.bands])
    prior_variances[is_kernel] *= (min(len(sums.counts), _MAX_CLASS_COUNT) / _TYPICAL_CLASS_COUNT) ** 0.5
    return (band_squares / sums.row_count / prior_variances).clamp(min=MIN_PENALTY).log2().round().exp2()[band_indices]
