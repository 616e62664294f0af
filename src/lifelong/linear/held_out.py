"""Held-out scores of rows that a ridge head has learned, computed without refitting it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, one_hot

from lifelong.encoders.layout import FeatureLayout
from lifelong.linear.naive_bayes import count_terms
from lifelong.linear.random_features import FeatureMap
from lifelong.linear.records import Columns, summarize_scores
from lifelong.linear.ridge import InverseRoot
from lifelong.linear.solution import SolverResult, compute_leverage_ratios

_MAX_SAMPLE_SIZE = 8192  # rows among which near-duplicates are searched
_MAX_GROUP_SIZE = 64
# The number of a head's rows that would be scored at the sampling rate of a small and of a large increment.
_MIN_SCORED_COUNT, _MAX_SCORED_COUNT = 256, 2048
_KEY_FREQUENCY = 8.0  # rounding errors of an embedding then move a key by about 1e-5
_CLASS_DISTANCE_FRACTION = 0.2  # of the typical squared distance between two rows of a class
_NEIGHBOR_DISTANCE_FRACTION, _NEIGHBOR_RANK = 0.15, 5  # of the squared distance to this nearest neighbor


def compute_row_keys(x: Tensor) -> Tensor:
    """Return pseudorandom keys (rows, 2) between 0 and 1 that are continuous in `x`, so they survive rounding."""
    directions = torch.from_numpy(np.random.RandomState(0).standard_normal((x.shape[1], 2)))
    return ((x.double() @ directions * _KEY_FREQUENCY + 0.5) % 1).float()


@dataclass
class RowSample:
    """A priority sample of encoded rows, in order of their key over their weight. It exists during one increment."""

    x: Tensor = field(default_factory=lambda: torch.zeros(0))
    y: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.int64))
    keys: Tensor = field(default_factory=lambda: torch.zeros(0, 2))
    weights: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.float64))
    seen_count: int = 0

    def add_rows(self, x: Tensor, y: Tensor, weights: Tensor | None = None) -> None:
        self.seen_count += len(x)
        keys = torch.cat([self.keys, compute_row_keys(x)])
        weights = torch.cat([self.weights, torch.ones(len(x)) if weights is None else weights])
        kept_indices = (keys[:, 0] / weights).argsort(stable=True)[:_MAX_SAMPLE_SIZE]
        self.x, self.y = torch.cat([self.x, x])[kept_indices], torch.cat([self.y, y])[kept_indices]
        self.keys, self.weights = keys[kept_indices], weights[kept_indices]

    def compute_scoring_rate(self, total_weight: float) -> float:
        """Return the probability of scoring a row of weight 1, for a head whose rows have `total_weight`.

        Scoring needs a solution, so most increments of one row are not scored once the head is large.
        """
        return min(max(64 * self.seen_count, _MIN_SCORED_COUNT), _MAX_SCORED_COUNT) / total_weight

    def count_scored_rows(self, total_weight: float) -> int:
        """Return the number of leading rows to score."""
        is_scored = self.keys[:, 0] < self.weights * self.compute_scoring_rate(max(total_weight, 1))
        return min(int(is_scored.sum()), 2 * _MAX_SCORED_COUNT)


def find_near_duplicates(x: Tensor, class_indices: Tensor, query_count: int, layout: FeatureLayout) -> list[Tensor]:
    """Return the group of each of the first `query_count` rows: its index, then its near-duplicates in its class."""
    if layout.layer_sizes:
        x = torch.cat([x[:, : layout.layer_sizes[0]], x[:, layout.embedding_size :]], 1)
    groups: dict[int, tuple[Tensor, Tensor]] = {}
    neighbor_distances, class_distances = [], []
    for class_index in class_indices[:query_count].unique():
        members = (class_indices == class_index).nonzero()[:, 0]
        queries, points = members[members < query_count], x[members] - x[members].mean(0)
        distances = torch.cdist(points[: len(queries)], points).square_()
        if len(members) > 1:
            class_distances.append(distances.sum(1) / (len(members) - 1))
        nearest = distances.fill_diagonal_(-1).topk(min(_MAX_GROUP_SIZE, len(members)), largest=False)
        neighbor_distances.append(nearest.values[:, : _NEIGHBOR_RANK + 1].amax(1))
        groups.update(zip(queries.tolist(), zip(members[nearest.indices], nearest.values, strict=True), strict=True))
    threshold = _CLASS_DISTANCE_FRACTION * float(torch.cat(class_distances).median()) if class_distances else 0.0
    if layout.feature_columns:  # with few dimensions, independent rows are close together too
        threshold = min(threshold, _NEIGHBOR_DISTANCE_FRACTION * float(torch.cat(neighbor_distances).median()))
    return [indices[values <= max(threshold, 1e-5)] for indices, values in map(groups.__getitem__, range(query_count))]


class HeldOutFit(NamedTuple):
    residuals: Tensor  # (groups, outputs)
    leverages: Tensor  # (groups,): xᵀ (scatter + penalty)⁻¹ x
    training_leverages: Tensor  # (groups,): the same with the group included


def hold_out_groups(
    features: Tensor, residuals: Tensor, weights: Tensor, groups: list[Tensor], root: InverseRoot, total_weight: float
) -> HeldOutFit:
    """Evaluate the first row of each group under the fit that excludes the group, by the Woodbury identity.

    `features` (rows, features) are centered, `residuals` (rows, outputs) are those of the full fit, `weights` (rows,)
    are the rows' weights in it, and each of `groups` holds indices into these. A group must not have `total_weight`.
    """
    whitened = torch.cat([root.multiply_transposed(part.T.to(root.device)).T.cpu() for part in features.split(1024)])
    sizes = torch.tensor(list(map(len, groups)))
    fit = HeldOutFit(*(whitened.new_empty(len(groups), *shape) for shape in (residuals.shape[1:], (), ())))
    for size in sizes.unique().tolist():  # groups of one size are solved in batches
        identity = torch.eye(size, dtype=torch.float64)
        for indices in (sizes == size).nonzero()[:, 0].split(max(1, 1024 // size)):
            members = torch.stack([groups[index] for index in indices.tolist()])
            points = whitened[members]
            hat = points @ points.mT + 1 / total_weight  # the second term is the intercept's
            system = (identity * (1 + 1e-6) - hat * weights[members][:, None]).mT
            inverse_rows = torch.linalg.solve(system, identity[:, :1].expand(len(indices), -1, -1))
            fit.residuals[indices] = (inverse_rows * residuals[members]).sum(1)
            remaining_weights = total_weight - weights[members].sum(1)
            fit.leverages[indices] = (inverse_rows[..., 0] * hat[..., 0]).sum(1) - 1 / remaining_weights
            fit.training_leverages[indices] = points[:, 0].square().sum(1)
    return fit


class _Groups(NamedTuple):
    """The scored rows with their near-duplicates. Indices refer to the rows of `features`."""

    features: Tensor  # (rows, features), centered
    term_counts: Tensor  # (rows, terms)
    weights: Tensor  # (rows,)
    own: Tensor  # (rows,): the position of each row's class in the solution
    members: list[Tensor]  # of each group, with the scored row first
    first: Tensor  # (groups,)
    total_weights: Tensor  # (groups,)

    def sum_by_group(self, values: Tensor) -> Tensor:
        """Return the weighted sums (groups, size) of `values` (rows, size)."""
        indices, offsets = torch.cat(self.members), torch.tensor([0, *map(len, self.members[:-1])]).cumsum(0)
        return embedding_bag(indices, values, offsets, mode="sum", per_sample_weights=self.weights[indices].float())


def _compute_scores(result: SolverResult, groups: _Groups) -> tuple[Tensor, HeldOutFit]:
    """Return the held-out scores (groups, classes), and the held-out fit of the solution's first term."""
    counts, total_weight = result.counts, float(result.counts.sum())
    targets = one_hot(groups.own, len(counts)) - counts / total_weight  # zero in a regression, which needs no scores
    scores, fits = (counts / total_weight).expand(len(groups.members), -1), []
    for term in result.terms:
        is_whole = len(term.feature_indices) == groups.features.shape[1]
        inputs = groups.features if is_whole else groups.features[:, term.feature_indices]
        residuals = targets - inputs @ term.weights.float()
        fits.append(hold_out_groups(inputs, residuals, groups.weights, groups.members, term.root, total_weight))
        scores = scores + term.factor * (targets[groups.first] - fits[-1].residuals)
    own = groups.own[groups.first]
    held_out_gains, gains = (
        1 + result.pseudocount / own_counts.clamp(min=1)
        for own_counts in (counts[own] - groups.total_weights, counts[own])
    )
    scores = (scores * result.gains).scatter_reduce(1, own[:, None], (held_out_gains / gains)[:, None], "prod")
    if result.naive_bayes:
        held_out_sums = groups.sum_by_group(groups.term_counts)
        scores += result.naive_bayes.score_held_out(groups.term_counts[groups.first], own, held_out_sums)
    if nearest_mean := result.nearest_mean:
        inputs = groups.features[:, nearest_mean.feature_indices]
        scores += nearest_mean.score_held_out(
            inputs[groups.first], own, groups.sum_by_group(inputs), groups.total_weights
        )
    return scores.float(), fits[0]


def compute_leave_one_out_scores(
    result: SolverResult, features: Tensor, term_counts: Tensor, class_indices: Tensor, weights: Tensor
) -> Tensor:
    """Return the scores (rows, classes in the solution) of learned rows, each under the fit that excludes it."""
    solution, indices = result.solution, torch.arange(len(features))
    own = torch.searchsorted(solution["class_indices"], class_indices)
    groups = _Groups(features - solution["mean"], term_counts, weights, own, list(indices.split(1)), indices, weights)
    return _compute_scores(result, groups)[0]


def _compute_distances(result: SolverResult, groups: _Groups, predicted: Tensor, fit: HeldOutFit) -> Tensor:
    """Return the distance that a prediction would compute for each scored row, had its group not been learned."""
    solution, rows = result.solution, groups.features[groups.first]
    if centroids := solution["centroids"]:
        counts, is_own = result.counts[predicted], (groups.own[groups.first] == predicted).double()
        remaining_counts = counts - is_own * groups.total_weights
        means = centroids["means"][predicted].mul_((counts / remaining_counts).float()[:, None])
        means.addcmul_(groups.sum_by_group(groups.features), (is_own / remaining_counts).float()[:, None], value=-1)
        inflation = (1 + 1 / remaining_counts.clamp(min=1)) / (1 + 1 / counts.clamp(min=1))
        ratios = means.sub_(rows).square_().sum(1) / (centroids["typical_distances"][predicted] * inflation)
    else:  # scaling the sketched leverage gives the record the same sketching noise as a prediction has
        sketched = compute_leverage_ratios(solution, rows @ solution["weights"][len(result.counts) :].T)
        ratios = sketched * fit.leverages / fit.training_leverages.clamp(min=1e-12)
    return ratios.clamp(min=1e-3).log()


def _pool_family_scores(scores: Tensor, own: Tensor, families: Tensor) -> Tensor:
    """Give each row's class the best score of its family, and the family's other classes a score of at most 0."""
    is_relative = families[own, None] == families
    best_scores = scores.masked_fill(~is_relative, -torch.inf).amax(1, keepdim=True)
    return scores.clamp(max=0).where(is_relative, scores).scatter(1, own[:, None], best_scores)


def create_records(
    sample: RowSample, result: SolverResult, feature_map: FeatureMap, layout: FeatureLayout, families: dict[int, int]
) -> Columns:
    """Score the leading rows of `sample`, each without its near-duplicates. `result` must include all of its rows.

    Classes that `families` maps to the same index count as one.
    """
    class_indices, counts, total_weight = result.solution["class_indices"], result.counts, float(result.counts.sum())
    y = torch.zeros_like(sample.y).long() if sample.y.is_floating_point() else sample.y
    row_counts = counts.new_zeros(int(max(y.max(), class_indices[-1])) + 1).index_copy(0, class_indices, counts)[y]
    members = find_near_duplicates(sample.x, y, sample.count_scored_rows(total_weight), layout)
    weights, max_weights = sample.weights.numpy(), 0.999 * row_counts.numpy()  # NumPy is faster on tiny arrays
    members = [group for group in members if weights[indices := group.numpy()].sum() < max_weights[indices[0]]]
    if not members:  # no class would keep a row
        return {}
    scored, group_sizes = torch.stack([group[0] for group in members]), torch.tensor(list(map(len, members)))
    used, positions = torch.cat(members).unique(return_inverse=True)
    groups = _Groups(
        features=feature_map.transform(sample.x[used]).sub_(result.solution["mean"]),
        term_counts=count_terms(layout, sample.x[used]),
        weights=sample.weights[used],
        own=torch.searchsorted(class_indices, y[used]),
        members=list(positions.split(group_sizes.tolist())),
        first=torch.searchsorted(used, scored),
        total_weights=torch.tensor([weights[group.numpy()].sum() for group in members]),
    )
    (scores, fit), own = _compute_scores(result, groups), groups.own[groups.first]
    predicted, family_indices = scores.argmax(1), [families.get(index, index) for index in class_indices.tolist()]
    summary, multiplicities = summarize_scores(_pool_family_scores(scores, own, torch.tensor(family_indices)), own)
    return {
        "keys": sample.keys[scored],
        "class_indices": y[scored],
        "predicted_indices": class_indices[predicted],
        "scores": summary.half(),
        "multiplicities": multiplicities.short(),
        "distances": _compute_distances(result, groups, predicted, fit).half(),
        "expected_scores": result.expected_scores[own].float(),
        "row_counts": torch.full((len(own),), total_weight),
        "sampling_weights": sample.weights[scored].clamp(min=1 / sample.compute_scoring_rate(total_weight)).float(),
        "group_sizes": group_sizes.short(),
    }
