"""A nearest-class-mean score on the backbone's embedding, which is added to the scores of the ridge head.

With few rows of a class, the direction of its mean has less variance than the ridge weights, and does not shrink with
the class's size. The score's factor therefore falls as the rows per class grow.
"""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import normalize, one_hot

from lifelong.linear.centered_sums import CenteredSums

_MAX_FACTOR = 0.7
_DECAY_ROW_COUNT = 12  # the rows per class at which the squared factor has halved
_MIN_NORM = 1.0  # one step of the 8-bit features; a shorter sum is rounding error, and has no direction


@dataclass(frozen=True)
class NearestMean:
    feature_indices: Tensor
    class_sums: Tensor  # (features, classes), of the centered features
    counts: Tensor  # (classes,)
    factor: float

    def compute_weights(self) -> Tensor:
        """Return the weights (features, classes) for centered features."""
        return self.factor * normalize(self.class_sums, dim=0, eps=_MIN_NORM)

    def score_held_out(self, x: Tensor, class_indices: Tensor, group_sums: Tensor, group_weights: Tensor) -> Tensor:
        """Score the centered `x` (rows, features), each row without a group of rows of its class.

        `group_sums` (rows, features) and `group_weights` (rows,) are the totals of each row's group.
        """
        x, group_sums, group_weights = x.double(), group_sums.double(), group_weights[:, None]
        is_own, remaining_weights = one_hot(class_indices, len(self.counts)), self.counts.sum() - group_weights
        # Removing a group moves the overall mean, so each class's centered sum gains a multiple of the group's sum.
        multiples = (self.counts - is_own * group_weights) / remaining_weights - is_own
        x = x + group_sums / remaining_weights
        products = x @ self.class_sums + multiples * (x * group_sums).sum(1, keepdim=True)
        cross_terms = 2 * group_sums @ self.class_sums + multiples * group_sums.square().sum(1, keepdim=True)
        squared_norms = self.class_sums.square().sum(0) + multiples * cross_terms
        return self.factor * products * squared_norms.clamp(min=_MIN_NORM**2).rsqrt()


def fit_nearest_mean(sums: CenteredSums, feature_indices: Tensor) -> NearestMean:
    """Fit a classifier's `sums` at `feature_indices`. A typical row's score for a class is about a scaled cosine."""
    typical_norm = float(sums.scatter_diagonal[feature_indices].sum().clamp(min=0) / sums.row_count) ** 0.5
    factor = _MAX_FACTOR / (1 + sums.row_count / len(sums.counts) / _DECAY_ROW_COUNT) ** 0.5
    return NearestMean(feature_indices, sums.cross[feature_indices], sums.counts, factor / max(typical_norm, _MIN_NORM))
