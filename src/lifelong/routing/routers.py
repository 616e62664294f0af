"""Routers for `router="evidence"`, which predict a row's group from statistics of each group's training inputs.

A router scores (group, class) *pairs*, because a class can belong to several groups, and the experts of a group need
not have the same classes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import InitVar, dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool1d

from lifelong.linear import calibration, gaussian
from lifelong.linear.head import ClassSimilarity, RidgeHead
from lifelong.linear.held_out import RowSample
from lifelong.routing.experts import Expert
from lifelong.storage.state import Stateful, saved

_MAX_DENSITY_FEATURES = 1024


@dataclass(kw_only=True, eq=False)
class Router(Stateful, ABC):
    within_group_weight: ClassVar[float] = 0.0  # weight of the router's class probabilities; the experts have the rest

    group_class_pairs: list[list[int]] = saved(list)

    @abstractmethod
    def add_rows(self, group_index: int, x: Tensor, class_indices: Tensor, expert: Expert) -> None:
        """Add training rows of a group. `expert` is the last one that was trained on them."""

    @abstractmethod
    def predict_log_proba(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return log probabilities (rows, pairs), and in-distribution scores (rows,) if the router has them."""

    @abstractmethod
    def forget_pair(self, pair_index: int) -> None:
        """Erase the statistics of one pair."""

    def forget(self, class_index: int) -> None:
        for pair_index, (_, pair_class) in enumerate(self.group_class_pairs):
            if pair_class == class_index:
                self.forget_pair(pair_index)

    def finalize(self) -> None:
        """Complete any deferred computation."""

    def compute_class_similarity(self) -> ClassSimilarity | None:
        return None

    def register_pairs(self, group_index: int, class_indices: Tensor) -> Tensor:
        """Return the pair index of each of a group's rows, appending the pairs that are new."""
        classes, inverse_indices = class_indices.unique(return_inverse=True)
        pairs = enumerate(self.group_class_pairs)
        pair_indices = {class_index: index for index, (group, class_index) in pairs if group == group_index}
        for class_index in classes.tolist():
            if class_index not in pair_indices:
                pair_indices[class_index] = len(self.group_class_pairs)
                self.group_class_pairs.append([group_index, class_index])
        return torch.tensor([pair_indices[class_index] for class_index in classes.tolist()])[inverse_indices]


@dataclass(kw_only=True, eq=False)
class RidgeRouter(Router):
    """For frozen features: one ridge head over all pairs, so the cost does not grow with the number of groups."""

    initial_head: InitVar[RidgeHead]
    embed: Callable[[Tensor], Tensor] = lambda x: x  # the frozen backbone, if the experts read tokens or pixels
    selects_group_only: bool = False  # if True, only the experts predict the class within a group
    head: RidgeHead = saved()

    def __post_init__(self, initial_head: RidgeHead) -> None:
        self.head = initial_head

    def add_rows(self, group_index: int, x: Tensor, class_indices: Tensor, expert: Expert) -> None:
        features, pair_indices, sample = self.embed(x), self.register_pairs(group_index, class_indices), RowSample()
        self.head.add_rows(features, pair_indices)
        if not self.head.uses_distance_only:  # records also score the choice between classes
            sample.add_rows(features, pair_indices)
            self.head.record_held_out_scores(sample, {})

    def predict_log_proba(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        pair_groups = torch.tensor(self.group_class_pairs)[:, 0] if self.selects_group_only else None
        probabilities, in_distribution_scores = self.head.predict(self.embed(x), pair_groups)
        return probabilities.log(), in_distribution_scores

    def forget_pair(self, pair_index: int) -> None:
        self.head.forget(pair_index)

    def finalize(self) -> None:
        self.head.solve()

    def compute_class_similarity(self) -> ClassSimilarity:
        pair_indices, left, right = self.head.compute_class_similarity()
        return ClassSimilarity(torch.tensor(self.group_class_pairs)[pair_indices, 1], left, right)


def _flatten_inputs(x: Tensor) -> Tensor:
    flat = x.flatten(1).float()
    return flat if flat.shape[1] <= _MAX_DENSITY_FEATURES else adaptive_avg_pool1d(flat, _MAX_DENSITY_FEATURES)


@dataclass(kw_only=True, eq=False)
class DensityRouter(Router):
    """For regression and raw vectors: a Gaussian model of each group's inputs.

    The variance floor decreases with the row count, so tasks that lie in different subspaces are separated sharply.
    """

    statistics: dict[str, gaussian.GaussianStatistics] = saved(dict)  # by group; classes are pair indices

    def add_rows(self, group_index: int, x: Tensor, class_indices: Tensor, expert: Expert) -> None:
        x, key = _flatten_inputs(x), str(group_index)
        statistics = self.statistics.get(key) or gaussian.create_statistics(x.shape[1])
        self.statistics[key] = gaussian.add_rows(statistics, x, self.register_pairs(group_index, class_indices))

    def predict_log_proba(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        x = _flatten_inputs(x)
        log_densities = torch.full((len(x), len(self.group_class_pairs)), -torch.inf, dtype=torch.float64)
        min_distances = torch.full((len(x),), torch.inf, dtype=torch.float64)
        variance = max(map(gaussian.compute_mean_variance, self.statistics.values())) or 1.0
        for statistics in self.statistics.values():
            variance_floor = variance * min(1.0, x.shape[1] / max(1.0, float(statistics["counts"].sum()))) ** 2
            distances, log_determinant = gaussian.compute_distances(statistics, x, variance_floor + 1e-10 * variance)
            pair_log_densities = log_densities[:, : distances.shape[1]]
            pair_log_densities.copy_(pair_log_densities.maximum(-(distances + log_determinant) / 2))
            min_distances = min_distances.minimum(distances.amin(1))
        scores = calibration.compute_distance_score((min_distances / x.shape[1]).float(), uses_distance_only=False)
        return log_densities.log_softmax(1).float(), scores

    def forget_pair(self, pair_index: int) -> None:
        self.statistics = {key: gaussian.remove_class(value, pair_index) for key, value in self.statistics.items()}
