"""The sums of a head, centered for a regression with an intercept."""

from typing import NamedTuple

from torch import Tensor

from lifelong.linear.moments import Moments


class TargetSums(NamedTuple):
    """The sums over the rows for a regression on real targets."""

    sum_xy: Tensor  # (outputs, features), in float64
    sum_y: Tensor  # (outputs,)
    sum_yy: float  # over all outputs


class CenteredSums(NamedTuple):
    """All but the scatter matrix, so they take little time to compute. Tensors are float64."""

    class_indices: Tensor  # the classes that have rows
    counts: Tensor  # (classes,)
    row_count: float  # the total weight
    mean: Tensor  # (features,)
    target_mean: Tensor  # (outputs,)
    cross: Tensor  # (features, outputs)
    total_squares: float  # of the targets
    scatter_diagonal: Tensor  # (features,)
    term_sums: Tensor  # (classes, terms), in the type of `Moments.sums`
    is_classifier: bool  # whether the outputs are the classes

    def compute_between_class_squares(self) -> Tensor:
        """Return the part (features,) of a classifier's scatter diagonal that the class means explain."""
        return self.cross.square() @ (1 / self.counts)


def center_sums(moments: Moments, target_sums: TargetSums | None) -> CenteredSums:
    """Center the sums for one-hot targets or, if `target_sums` is given, for a regression."""
    class_indices = moments.counts.nonzero()[:, 0]
    counts, sums = moments.counts[class_indices].double(), moments.sums.index_select(0, class_indices)
    sums, term_sums = sums[:, : moments.feature_count].double(), sums[:, moments.feature_count :]
    row_count = float(counts.sum())
    mean = sums.sum(0) / row_count
    sum_xy, sum_y, sum_yy = target_sums or (sums, counts, row_count)
    return CenteredSums(
        class_indices=class_indices,
        counts=counts,
        row_count=row_count,
        mean=mean,
        target_mean=sum_y / row_count,
        cross=sum_xy.addr(sum_y, mean, alpha=-1).T,
        total_squares=max(sum_yy - float(sum_y @ sum_y) / row_count, 1e-12),
        scatter_diagonal=moments.compute_scatter_diagonal(mean),
        term_sums=term_sums,
        is_classifier=target_sums is None,
    )


def center_added_rows(values: Tensor, new_mean: Tensor, new_row_count: float) -> Tensor:
    """Return U such that UᵀU is what the rows `values` added to a scatter matrix, given the totals that include them.

    This is the update of Chan et al. (1979), with the shift of the mean folded into the rows.
    """
    added_mean = values.double().mean(0)
    shift = (added_mean - new_mean) * (new_row_count / (new_row_count - len(values))) ** 0.5
    return values - added_mean + shift
