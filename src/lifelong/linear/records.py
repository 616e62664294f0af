"""Calibration from records of held-out scores.

A record describes how the head scored one row while that row and its near-duplicates were held out. The head changes
afterwards, so a record also holds what the sums predicted at the time. It is rescaled by the change in that prediction,
and its weight decays as the row count moves away from what it was.
"""

import math
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from lifelong.storage.state import Stateful, create_state_error, saved

_MAX_RECORD_COUNT = 8192
_MIN_RECORD_COUNT = 5
_MIN_COVERAGE = 0.25  # the fraction of the rows that the records must represent
_MIN_SAMPLING_WEIGHT = 1e-4
_RIVAL_COUNT = 12  # the scores of other classes in a record; the last ones represent many classes each
_KEY_TOLERANCE = 2e-4
_LINK_PRIOR_PRECISION = 0.25
_CLASS_COUNT_EXPONENT = 0.2  # a head with more classes than a record's had has flatter scores, and needs a steeper link
_DIFFICULTY_TOLERANCE = 0.1  # in mean held-out score
_LOCATION_PSEUDOCOUNT, _SCALE_PSEUDOCOUNT = 8.0, 30.0  # shrink a class's novelty distribution to that of all classes
_GAUSSIAN_PSEUDOCOUNT = 80.0
_NOVELTY_RANGE, _NOVELTY_GRID_SIZE = 12.0, 1537  # in mean absolute deviations
_COLUMN_NAMES = (
    *("keys", "class_indices", "predicted_indices", "scores", "multiplicities", "distances"),
    *("expected_scores", "row_counts", "sampling_weights", "group_sizes"),
)

type Columns = dict[str, Tensor]
"""One tensor for each field, with a row for each record:

- `keys` (2,): identify the row, so that erasing it removes the record.
- `class_indices`, `predicted_indices`: the true and the top-scoring class.
- `scores`, `multiplicities` (1 + rivals,): the result of `summarize_scores`.
- `distances`: the logarithm of the row's distance from the training data, relative to the typical distance.
- `expected_scores`: the mean held-out score of the row's class that the sums predicted.
- `row_counts`: the number of rows that the head had.
- `sampling_weights`: the number of rows that the record represents.
- `group_sizes`: the number of its near-duplicates, including itself.
"""


class Calibration(TypedDict):
    link: Tensor  # the coefficients of `_compute_link_basis`
    novelty_weights: Tensor  # (2,): of the distance and of the top score
    locations: Tensor  # (classes,): the mean novelty, by predicted class
    scales: Tensor  # (classes,)
    survival: Tensor  # the fraction of in-distribution rows above each standardized novelty on a grid


def summarize_scores(scores: Tensor, own_indices: Tensor) -> tuple[Tensor, Tensor]:
    """Reduce `scores` (rows, classes) to the own class's score and quantiles of the others, with multiplicities."""
    rival_count = scores.shape[1] - 1
    rivals = scores.scatter(1, own_indices[:, None], -torch.inf).sort(descending=True).values
    geometric = np.geomspace(1, max(rival_count, 1), _RIVAL_COUNT).round()
    edges = torch.tensor([0, *np.maximum(geometric, np.arange(1, _RIVAL_COUNT + 1))]).clamp(max=rival_count).long()
    summary = torch.cat([scores.gather(1, own_indices[:, None]), rivals[:, (edges[:-1] + edges[1:] - 1) // 2]], 1)
    multiplicities = torch.cat([torch.ones(1), edges.diff()]).expand_as(summary)
    return summary.where(multiplicities > 0, 0), multiplicities.contiguous()


def _compute_link_basis(scores: Tensor) -> Tensor:
    """Return increasing functions of the scores. A nonnegative combination of them is the logit."""
    logarithms = [softplus(scores, beta=beta).clamp(min=1e-6).log() for beta in (100, 25)]
    return torch.stack([*logarithms, 4 * scores, 4 * scores.clamp(0.3, 0.7), 4 * scores.clamp(min=0.6)], 2)


def _fit_link(basis: Tensor, multiplicities: Tensor, weights: Tensor, prior: Tensor) -> Tensor:
    """Maximize the weighted likelihood of the records' own classes, with a Gaussian prior around `prior`."""
    from scipy.optimize import minimize

    basis, log_multiplicities = basis - basis[:, :1], multiplicities.log()

    def compute_loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        link = torch.from_numpy(values)
        logits, offset = basis @ link + log_multiplicities, link - prior
        gradient = torch.einsum("rc,rcb->b", weights[:, None] * logits.softmax(1), basis)
        loss = weights @ logits.logsumexp(1) + _LINK_PRIOR_PRECISION * offset @ offset / 2
        return float(loss), (gradient + _LINK_PRIOR_PRECISION * offset).numpy()

    bounds = [(0.02, None)] + [(0, None)] * (len(prior) - 1)  # the first keeps the link strictly increasing
    return torch.from_numpy(minimize(compute_loss, prior.numpy(), jac=True, method="L-BFGS-B", bounds=bounds).x)


def _compute_trust(counts: Tensor, expected_scores: Tensor, own: Tensor, weights: Tensor) -> Tensor:
    """Return 1 if the records' classes are as difficult as all rows are, and less if they are easier or harder.

    After one file per label, for example, only the later labels have records with rivals.
    """
    difference = weights @ expected_scores[own] / weights.sum() - counts @ expected_scores / counts.sum()
    return (-((difference / _DIFFICULTY_TOLERANCE) ** 4)).exp()


def _compute_mean_and_std(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    mean = weights @ values / weights.sum()
    return mean, (weights @ (values - mean).square() / weights.sum()).sqrt().clamp(min=0.01)


def _compute_shrunk_means(
    values: Tensor, weights: Tensor, class_indices: Tensor, class_count: int, pseudocount: float
) -> tuple[Tensor, Tensor]:
    """Return each class's weighted mean, shrunk to the overall mean, and its value without each record in turn."""
    sums = class_indices.bincount(weights * values, class_count) + pseudocount * (weights @ values) / weights.sum()
    totals = class_indices.bincount(weights, class_count) + pseudocount
    return sums / totals, (sums[class_indices] - weights * values) / (totals[class_indices] - weights)


def _tabulate_survival(values: Tensor, weights: Tensor) -> Tensor:
    """Estimate the survival function on the novelty grid. `values` have a mean absolute deviation near 1.

    The tail of a few records is noisy, so their quantiles are shrunk to a Gaussian's, and then smoothed.
    """
    effective_count, order = float(weights.sum()), values.argsort()
    values, weights = values[order], weights[order]
    ranks = ((weights.cumsum(0) - weights / 2) / effective_count).clamp(1e-6, 1 - 1e-6)
    gaussian_values = torch.special.ndtri(ranks) * math.sqrt(math.pi / 2)
    values = gaussian_values.lerp(values, effective_count / (effective_count + _GAUSSIAN_PSEUDOCOUNT))
    bandwidth = 0.4 * effective_count ** (-1 / 3)
    grid = torch.linspace(-_NOVELTY_RANGE, _NOVELTY_RANGE, _NOVELTY_GRID_SIZE)
    masses = _get_grid_indices(values).bincount(weights, _NOVELTY_GRID_SIZE).float()
    return torch.sigmoid((grid[masses > 0] - grid[:, None]) / bandwidth) @ masses[masses > 0] / masses.sum()


def _get_grid_indices(values: Tensor) -> Tensor:
    return (((values / _NOVELTY_RANGE).clamp(-1, 1) + 1) * (_NOVELTY_GRID_SIZE // 2)).round().long()


def compute_probabilities(calibration: Calibration, scores: Tensor) -> Tensor:
    return (_compute_link_basis(scores) @ calibration["link"]).softmax(1)


def compute_in_distribution_scores(calibration: Calibration, scores: Tensor, distances: Tensor) -> Tensor:
    """Estimate the fraction of in-distribution inputs that are more novel than each row."""
    top_scores, predicted = scores.max(1)
    novelty = torch.stack([distances, top_scores.clamp(max=1)], 1) @ calibration["novelty_weights"]
    standardized = (novelty - calibration["locations"][predicted]) / calibration["scales"][predicted]
    return calibration["survival"][_get_grid_indices(standardized)]


@dataclass(kw_only=True, eq=False)
class HeldOutRecords(Stateful):
    columns: Columns = saved(dict, training_only=True)

    def validate(self, counts: Tensor, path: str) -> None:
        """Raise `ModelFormatError` unless the records are complete, and their classes have rows in `counts`."""
        if not (columns := self.columns):
            return
        count = columns["keys"].numel() // 2 if "keys" in columns else 0
        widths = {"keys": (2,), "scores": (1 + _RIVAL_COUNT,), "multiplicities": (1 + _RIVAL_COUNT,)}
        shapes = {name: (count, *widths.get(name, ())) for name in _COLUMN_NAMES}
        if not count or {name: values.shape for name, values in columns.items()} != shapes:
            raise create_state_error(path, "its columns are missing or have the wrong shapes")
        indices = [columns["class_indices"], columns["predicted_indices"]]
        is_valid = all(values.dtype == torch.int64 for values in indices) and all(
            v.isfinite().all() for v in columns.values()
        )
        if not is_valid or not torch.isin(indices[0], counts.nonzero()).all():
            raise create_state_error(path, "a value is not finite, or a class has no rows")

    def _select(self, selection: Tensor) -> None:
        self.columns = {name: values[selection] for name, values in self.columns.items()}
        if not len(self.columns["keys"]):
            self.columns = {}

    def extend(self, columns: Columns) -> None:
        """Add records. Beyond the limit, those with the least weight in a large head are dropped."""
        if self.columns and columns:
            columns = {name: torch.cat([values, columns[name]]) for name, values in self.columns.items()}
        self.columns = columns or self.columns
        if self.columns:
            priorities = self.columns["sampling_weights"] * self.columns["row_counts"].square()
            self._select(priorities.argsort(stable=True)[-_MAX_RECORD_COUNT:])

    def scale_weights(self, factor: float) -> None:
        if self.columns:
            self.columns = self.columns | {"sampling_weights": self.columns["sampling_weights"] * factor}
            self._select(self.columns["sampling_weights"] > _MIN_SAMPLING_WEIGHT)

    def map_classes(self, class_mapping: Tensor) -> Columns:
        """Return the records with each class index i replaced by `class_mapping[i]`."""
        names = self.columns.keys() & {"class_indices", "predicted_indices"}
        return self.columns | {name: class_mapping[self.columns[name]] for name in names}

    def merge_classes(self, source_index: int, target_index: int, class_count: int) -> None:
        """Relabel the records. A row that was assigned to the other class gets that score as its own."""
        if not self.columns:
            return
        was_wrong = self.columns["class_indices"] != self.columns["predicted_indices"]
        columns = self.map_classes(torch.arange(class_count).index_fill(0, torch.tensor(source_index), target_index))
        is_corrected = was_wrong & (columns["class_indices"] == columns["predicted_indices"])
        scores = columns["scores"].clone()
        scores[is_corrected, 0] += scores[is_corrected, 1]
        scores[is_corrected, 1] = 0
        self.columns = columns | {"scores": scores}

    def remove_empty_classes(self, counts: Tensor) -> None:
        if self.columns:
            self._select(counts[self.columns["class_indices"]] > 0)

    def remove_keys(self, keys: Tensor) -> None:
        """Remove the records of the rows with these keys (rows, 2)."""
        for part in keys.split(256):
            if not self.columns or not len(part):
                return
            differences = (self.columns["keys"][:, None] - part + 0.5) % 1 - 0.5
            self._select(differences.abs().amax(2).amin(1) > _KEY_TOLERANCE)

    def fit_calibration(
        self, class_indices: Tensor, counts: Tensor, expected_scores: Tensor, exponent: float, leverage: float
    ) -> Calibration | None:
        """Calibrate a head with these classes, or return None if the records are too few to represent its rows.

        `expected_scores` (classes,), `exponent` and the mean `leverage` are the head's estimates from its sums.
        """
        row_count, class_count = counts.sum(), len(class_indices)
        if not self.columns or len(self.columns["keys"]) < _MIN_RECORD_COUNT:
            return None
        if self.columns["sampling_weights"].sum() < _MIN_COVERAGE * row_count:
            return None
        records = {name: values.double() for name, values in self.columns.items()}
        own = torch.searchsorted(class_indices, self.columns["class_indices"])
        predicted = torch.searchsorted(class_indices, self.columns["predicted_indices"])
        predicted = predicted.where(torch.isin(self.columns["predicted_indices"], class_indices), own)
        weights = records["sampling_weights"] * (-2 * (records["row_counts"] / row_count).log().abs()).exp()
        weights = weights / records["group_sizes"]
        weights = weights * weights.sum() / (weights @ weights)  # they sum to the effective number of records
        scores, multiplicities = records["scores"], records["multiplicities"]
        has_rivals = multiplicities[:, 1] > 0

        link = torch.tensor([exponent, 0, 0, 0, 0], dtype=torch.float64)
        novelty_weights = torch.tensor([1 / _compute_mean_and_std(records["distances"], weights)[1], 0])
        top_scores = scores.masked_fill(multiplicities == 0, -torch.inf).amax(1).clamp(1e-3, 1)
        if class_count > 1 and has_rivals.any():
            trust = _compute_trust(counts, expected_scores, own[has_rivals], weights[has_rivals])
            class_fractions = (multiplicities.sum(1) / class_count).clamp(max=1)
            basis = _compute_link_basis(scores) * class_fractions[:, None, None] ** _CLASS_COUNT_EXPONENT
            link = link.lerp(_fit_link(basis, multiplicities, weights * has_rivals, link), trust)
            log_ratios = (expected_scores[own].log() - 0.05) / (records["expected_scores"].log() - 0.05)
            top_scores = top_scores ** log_ratios.sqrt()
            top_mean, top_std = _compute_mean_and_std(top_scores, weights * has_rivals)
            top_scores = top_scores.where(has_rivals, top_mean)
            # Among few classes, a low top score means that the row is ambiguous, and not that it is novel.
            # Without one of its few rows, a class scores much lower than it does for a new row. And where rows have
            # a high leverage, a near-duplicate of a row from an earlier file scores much higher.
            reliability = (1 - leverage) ** 1.5 * weights @ (1 - 1 / counts[own]) ** 3 / weights.sum()
            novelty_weights[1] = -min(1.0, (class_count - 2) / 8) * reliability / top_std

        novelty = torch.stack([records["distances"], top_scores], 1) @ novelty_weights
        locations, centers = _compute_shrunk_means(novelty, weights, predicted, class_count, _LOCATION_PSEUDOCOUNT)
        deviations = (novelty - centers).abs() + 0.01
        scales, spreads = _compute_shrunk_means(deviations, weights, predicted, class_count, _SCALE_PSEUDOCOUNT)
        return Calibration(
            link=link.float(),
            novelty_weights=novelty_weights.float(),
            locations=locations.float(),
            scales=scales.float(),
            survival=_tabulate_survival((novelty - centers) / spreads, weights),
        )
