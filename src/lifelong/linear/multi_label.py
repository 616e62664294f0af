"""A ridge head whose rows have any number of labels: one regression on each label's indicator.

All rows are one class of the shared moments. A row is a negative example of each label that it does not have, including
those that arrive later, so the head is the one that learning all rows at once would give.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from lifelong.encoders.layout import FeatureLayout
from lifelong.linear import calibration, records
from lifelong.linear.centered_sums import TargetSums
from lifelong.linear.head import ClassSimilarity, RidgeHead
from lifelong.linear.held_out import RowSample, create_records
from lifelong.linear.label_link import (
    LabelLink,
    LabelStatistics,
    compute_logits,
    create_link,
    estimate_label_statistics,
)
from lifelong.linear.solution import SolverResult
from lifelong.storage.state import Tree, create_state_error, saved

_BLOCK_SIZE = 512  # rows
_MIN_TOTAL_WEIGHT = 1e-9  # a label with less has decayed, or holds only the rounding error of a subtraction


@dataclass(kw_only=True, eq=False)
class MultiLabelHead(RidgeHead):
    """Targets are boolean matrices (rows, classes). Sums of integers are exact in float64."""

    label_counts: Tensor = saved(lambda: torch.zeros(0, dtype=torch.float64))  # (classes,)
    label_sums: Tensor = saved(training_only=True)  # (classes, features)
    link: LabelLink | None = saved()  # valid if `solution` is set

    def __post_init__(self) -> None:
        super().__post_init__()
        self.label_sums = torch.zeros(0, self.moments.feature_count, dtype=torch.float64)

    def load_state_dict(self, state: Tree, is_checkpoint: bool = False, path: str = "state") -> None:
        super().load_state_dict(state, is_checkpoint, path)
        counts, sums = self.label_counts, self.label_sums
        is_inference_only = self.solution is not None and not len(sums)
        if counts.ndim != 1 or sums.shape != (0 if is_inference_only else len(counts), self.moments.feature_count):
            raise create_state_error(f"{path}.label_sums", "its shape does not match the labels and the features")
        if any(values.dtype != torch.float64 or not values.isfinite().all() for values in (counts, sums)):
            raise create_state_error(f"{path}.label_sums", "the counts and the sums must be finite float64 values")
        if self.solution is not None and (
            self.link is None
            or not torch.equal(self.link["class_indices"], self._get_label_indices())
            or self.link["coefficients"].shape != (3, len(self.solution["bias"]))
        ):
            raise create_state_error(f"{path}.link", "it does not match the solution")

    def _set_label_sums(self, counts: Tensor, sums: Tensor) -> None:
        is_empty = counts < _MIN_TOTAL_WEIGHT
        self.label_counts, self.label_sums = counts.masked_fill(is_empty, 0), sums.masked_fill(is_empty[:, None], 0)
        self.solution, self.link = None, None

    def _add_label_sums(self, class_indices: Tensor, counts: Tensor, sums: Tensor) -> None:
        added_count = max(0, max(class_indices.tolist(), default=-1) + 1 - len(self.label_counts))
        self._set_label_sums(
            pad(self.label_counts, (0, added_count)).index_add(0, class_indices, counts),
            pad(self.label_sums, (0, 0, 0, added_count)).index_add(0, class_indices, sums),
        )

    def _add_targets(self, x: Tensor, y: Tensor, weights: Tensor) -> None:
        counts = weights.new_zeros(y.shape[1])
        sums = weights.new_zeros(y.shape[1], self.moments.feature_count)
        for inputs, indicators, row_weights in zip(
            *(part.cpu().split(_BLOCK_SIZE) for part in (x, y, weights)), strict=True
        ):
            targets = indicators.T * row_weights
            counts += targets.sum(1)
            sums.addmm_(targets.to_sparse(), self.random_features.transform_to_int8(inputs).double())
        self._add_label_sums(torch.arange(len(counts)), counts, sums)

    def add_rows(self, x: Tensor, y: Tensor, sign: int = 1) -> None:
        self._add_targets(x, y, torch.full((len(x),), sign, dtype=torch.float64))
        super().add_rows(x, torch.zeros(len(x), dtype=torch.int64), sign)

    def add_weighted_rows(self, x: Tensor, y: Tensor, weights: Tensor) -> None:
        self._add_targets(x, y, weights)
        super().add_weighted_rows(x, torch.zeros(len(x), dtype=torch.int64), weights)

    def scale_weights(self, factor: float) -> None:
        super().scale_weights(factor)
        self._set_label_sums(self.label_counts * factor, self.label_sums * factor)

    def extend_layout(self, layout: FeatureLayout) -> None:
        super().extend_layout(layout)
        self.label_sums = pad(self.label_sums, (0, self.moments.feature_count - self.label_sums.shape[1]))

    def add_head(self, other: RidgeHead, class_mapping: Tensor) -> None:
        assert isinstance(other, MultiLabelHead)
        super().add_head(other, torch.zeros(1, dtype=torch.int64))
        self._add_label_sums(class_mapping[: len(other.label_counts)], other.label_counts, other.label_sums)

    def merge_classes(self, source_index: int, target_index: int) -> None:
        """Merge two labels that no row has both of."""
        source = slice(source_index, source_index + 1)
        self._add_label_sums(torch.tensor([target_index]), self.label_counts[source], self.label_sums[source])
        self.forget(source_index)

    def forget(self, class_index: int) -> None:
        """Erase a label exactly. Its rows remain, with their other labels."""
        self._set_label_sums(self.label_counts.index_fill(0, torch.tensor(class_index), 0), self.label_sums)

    def _get_label_indices(self) -> Tensor:
        """Return the classes that have rows, or the first if none has, because the solver needs an output."""
        counts = self.label_counts
        return counts.nonzero()[:, 0] if counts.any() else torch.arange(len(counts))[:1]

    def _get_target_sums(self) -> TargetSums:
        indices = self._get_label_indices()
        return TargetSums(self.label_sums[indices], self.label_counts[indices], float(self.label_counts.sum()))

    def _compute_centered_means(self, mean: Tensor) -> Tensor:
        """Return the mean features (labels, features) of each label's rows, relative to `mean`."""
        sums, counts, _ = self._get_target_sums()
        return sums / counts[:, None].clamp(min=_MIN_TOTAL_WEIGHT) - mean

    def estimate_statistics(self, result: SolverResult) -> LabelStatistics:
        solution, counts = result.solution, self.label_counts[self._get_label_indices()]
        offsets = (self._compute_centered_means(solution["mean"]) * solution["weights"][: len(counts)]).sum(1)
        row_count = float(result.counts.sum())
        return estimate_label_statistics(counts, offsets + solution["bias"], row_count, result.degrees_of_freedom)

    def _calibrate(self, result: SolverResult) -> None:
        has_embedding = self.layout.embedding_size > 0
        self.link = create_link(self._get_label_indices(), self.estimate_statistics(result), has_embedding)
        super()._calibrate(result)

    def record_held_out_scores(self, sample: RowSample, families: dict[int, int]) -> None:
        """Record only leverages, which calibrate `unknown`, by scoring the sample as a regression on zeros."""
        if sample.count_scored_rows(float(self.moments.counts.sum())):
            result = self._solve_moments()
            sketch = result.solution["weights"][len(result.solution["bias"]) :]
            regression = replace(
                result,
                solution=result.solution | {"weights": pad(sketch, (0, 0, 1, 0))},
                terms=[term._replace(weights=torch.zeros_like(term.weights[:, :1])) for term in result.terms],
            )
            sample = replace(sample, y=torch.zeros(len(sample.x)))
            self.records.extend(create_records(sample, regression, self.random_features, self.layout, {}))
            self._calibrate(result)

    def get_threshold(self) -> float:
        self.solve()
        assert self.link is not None
        return self.link["threshold"]

    def predict_batch(self, x: Tensor, class_groups: Tensor | None = None) -> tuple[Tensor, Tensor]:
        assert self.solution is not None and self.link is not None
        scores, leverage_ratios, distances = self._score_batch(x)
        if fitted := self.solution["calibration"]:
            in_distribution_scores = records.compute_in_distribution_scores(fitted, scores[:, :1], distances)
        else:
            in_distribution_scores = calibration.compute_distance_score(leverage_ratios, uses_distance_only=True)
        probabilities = compute_logits(self.link["coefficients"], scores).sigmoid()
        values = x.new_zeros(x.shape[0], len(self.label_counts))
        return values.index_copy(1, self.link["class_indices"], probabilities), in_distribution_scores

    def balance_probabilities(self, probabilities: Tensor) -> Tensor:
        """Scale the odds (rows, classes) of each label as if it had the mean number of rows."""
        counts = self.label_counts.clamp(min=1).float()
        scaled = probabilities * counts[self._get_label_indices()].mean() / counts
        return scaled / (scaled + 1 - probabilities)

    def compute_class_similarity(self) -> ClassSimilarity:
        self.solve()
        assert self.solution is not None
        indices, solution = self._get_label_indices(), self.solution
        means = pad(self._compute_centered_means(solution["mean"]).float(), (0, 1), value=1)
        return ClassSimilarity(
            indices, means, torch.cat([solution["weights"][: len(indices)], solution["bias"][:, None]], 1)
        )
