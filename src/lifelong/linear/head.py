"""A ridge classifier or regressor on random features, solved from running sums."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, normalize, pad

from lifelong.encoders.layout import FeatureLayout
from lifelong.linear import calibration, records
from lifelong.linear.centered_sums import CenteredSums, TargetSums, center_sums
from lifelong.linear.feature_map import (
    ADDED_COLUMN_FEATURE_COUNT,
    BandedFeatureMap,
    build_feature_map,
    select_feature_count,
)
from lifelong.linear.held_out import RowSample, compute_leave_one_out_scores, compute_row_keys, create_records
from lifelong.linear.moments import Moments
from lifelong.linear.naive_bayes import count_terms, get_term_count
from lifelong.linear.random_features import FeatureMap, build_random_features
from lifelong.linear.records import HeldOutRecords
from lifelong.linear.ridge import RidgeFit
from lifelong.linear.separation import estimate_penalty
from lifelong.linear.solution import (
    Solution,
    SolverResult,
    Tuning,
    compute_centroid_distances,
    compute_leverage_ratios,
    create_solution,
    fit_ridge,
    update_ridge,
)
from lifelong.storage.state import Stateful, Tree, create_state_error, saved

MAX_UPDATE_ROW_COUNT = 16
_MAX_UNTUNED_GROWTH = 1.05  # of the row count, while small updates keep the calibration and a table's penalties
_PREDICTION_BATCH_SIZE = 512


class ClassSimilarity(NamedTuple):
    """The similarity of classes i and j is `left[i] @ right[j]`, relative to `left[i] @ right[i]`."""

    class_indices: Tensor
    left: Tensor
    right: Tensor


@dataclass(kw_only=True, eq=False)
class RidgeHead(Stateful):
    layout: FeatureLayout
    feature_count: int | None  # None selects it by layout
    seed: int
    device: torch.device = torch.device("cpu")  # for accumulating and solving; prediction runs on the CPU
    uses_distance_only: bool = False  # a row between two classes then still counts as in-distribution
    uses_fitted_link: bool = True  # if False, records calibrate only the in-distribution scores
    moments: Moments = saved()
    target_sums: Tensor | None = saved()  # for a regression: Σ y·x, Σ y and Σ y², concatenated
    records: HeldOutRecords = saved(HeldOutRecords)
    solution: Solution | None = saved()  # derived from the sums on first use
    _last_result: SolverResult | None = field(default=None, init=False, repr=False)  # holds the factorization

    def __post_init__(self) -> None:
        feature_count = self.feature_count or select_feature_count(self.layout)
        feature_count += ADDED_COLUMN_FEATURE_COUNT * self.layout.added_column_count
        self.moments = Moments(feature_count=feature_count, term_count=get_term_count(self.layout), device=self.device)

    def load_state_dict(self, state: Tree, is_checkpoint: bool = False, path: str = "state") -> None:
        super().load_state_dict(state, is_checkpoint, path)
        sums, counts = self.target_sums, self.moments.counts
        if sums is not None and (sums.shape != (self.moments.feature_count + 2,) or not sums.isfinite().all()):
            raise create_state_error(
                f"{path}.target_sums", "it must have a finite value for each feature, and two more"
            )
        if self.solution is None and counts.any() and not self.moments.gram_blocks:
            raise create_state_error(f"{path}.solution", "it is missing, and so are the sums that determine it")
        tuning, expected = self.solution and self.solution["tuning"], ((self.moments.feature_count,), torch.float64)
        if tuning and (tuning["penalty"].shape, tuning["penalty"].dtype) != expected:
            raise create_state_error(f"{path}.solution.tuning", "it must have a float64 penalty for each feature")
        self.records.validate(counts, f"{path}.records")
        if (
            self.solution is None
            and counts.any()
            and len(self.random_features.band_indices) != self.moments.feature_count
        ):
            raise create_state_error(f"{path}.moments", "it does not have the features of the encoder's layout")

    @property
    def random_features(self) -> FeatureMap:
        build = build_random_features if self.layout.feature_version == 1 else build_feature_map
        return build(self.layout, self.moments.feature_count, self.seed)

    def _compute_int8_features(self, x: Tensor) -> Tensor:
        """Return what the rows `x` add to their classes' sums: the features, followed by the term counts."""
        return torch.cat([self.random_features.transform_to_int8(x), count_terms(self.layout, x).to(torch.int8)], 1)

    def add_rows(self, x: Tensor, y: Tensor, sign: int = 1) -> None:
        """Add rows, or subtract them if `sign` is -1. `y` holds class indices, or float regression targets."""
        self.solution = None
        for inputs, class_indices in zip(x.cpu().split(4096), y.cpu().split(4096), strict=True):
            features = self._compute_int8_features(inputs)
            if class_indices.is_floating_point():
                targets, class_indices = class_indices.double(), torch.zeros_like(class_indices, dtype=torch.int64)
                self._add_regression_targets(features, targets, sign)
            self.moments.add_rows(features, class_indices, sign)
        if sign < 0:
            self._remove_records(x)

    def add_rows_and_update(self, x: Tensor, y: Tensor) -> None:
        """Add a few rows, and update the solution by low rank if its penalty is known without tuning."""
        has_table = self.layout.feature_version > 1 and bool(self.layout.feature_columns)
        is_updatable = (has_table or self._has_closed_form_penalty()) and y.ndim == 1
        if is_updatable:
            self.solve()  # so that the result does not depend on whether a prediction came first
        previous, previous_result = self.solution, self._get_current_result()
        self.add_rows(x, y)
        if not is_updatable or not previous or not (tuning := previous["tuning"]):
            return
        sums, feature_map = center_sums(self.moments, self._get_target_sums()), self.random_features
        has_same_classes = torch.equal(sums.class_indices, previous["class_indices"])
        is_recent = has_same_classes and sums.row_count <= _MAX_UNTUNED_GROWTH * tuning["row_count"]
        if has_table and not is_recent:
            return
        penalty = tuning["penalty"] if has_table else self._estimate_penalty(sums)
        if previous_result and previous_result.fit.root.is_updatable(penalty):
            fit = update_ridge(previous_result, sums, feature_map.transform(x.cpu()), y.cpu())
        else:
            fit = fit_ridge(self.moments, sums, feature_map, penalty)
        result = self._create_result(sums, fit)
        if is_recent and previous["calibration"]:
            tuning = Tuning(penalty=fit.root.penalty, row_count=tuning["row_count"])
            self._set_solution(result.solution | {"calibration": previous["calibration"], "tuning": tuning})
        else:
            self._calibrate(result)

    def _remove_records(self, x: Tensor) -> None:
        self.records.remove_keys(compute_row_keys(x.cpu()))
        self.records.remove_empty_classes(self.moments.counts)

    def add_weighted_rows(self, x: Tensor, y: Tensor, weights: Tensor) -> None:
        """Add rows with float64 `weights`, which are negative to subtract."""
        self.solution = None
        features = self._compute_int8_features(x.cpu())
        if y.is_floating_point():
            self._add_regression_targets(features, y.double(), weights)
            y = torch.zeros_like(y, dtype=torch.int64)
        self.moments.add_weighted_rows(features, y, weights)
        self._remove_records(x[weights < 0])

    def scale_weights(self, factor: float) -> None:
        self.solution, self.target_sums = None, None if self.target_sums is None else self.target_sums * factor
        self.moments.scale_weights(factor)
        self.records.scale_weights(factor)
        self.records.remove_empty_classes(self.moments.counts)

    def extend_layout(self, layout: FeatureLayout) -> None:
        """Switch to `layout`, which has further added columns. Their features are zero in the rows so far."""
        count = ADDED_COLUMN_FEATURE_COUNT * (layout.added_column_count - self.layout.added_column_count)
        self.layout, self.solution, self.moments = layout, None, self.moments.pad_features(count)
        if self.target_sums is not None:
            self.target_sums = torch.cat([pad(self.target_sums[:-2], (0, count)), self.target_sums[-2:]])

    def _add_regression_targets(self, features: Tensor, targets: Tensor, weights: Tensor | int) -> None:
        weighted, features = weights * targets, features[:, : self.moments.feature_count].double()
        self._add_target_sums(torch.cat([weighted @ features, weighted.sum()[None], (weighted @ targets)[None]]))

    def _add_target_sums(self, sums: Tensor) -> None:
        self.target_sums = sums if self.target_sums is None else self.target_sums + sums

    def add_head(self, other: "RidgeHead", class_mapping: Tensor) -> None:
        """Add the sums of a head with the same features. Its class i is class `class_mapping[i]` here."""
        self.solution = None
        self.moments.add_moments(other.moments, class_mapping)
        self.records.extend(other.records.map_classes(class_mapping))
        if other.target_sums is not None:
            self._add_target_sums(other.target_sums)

    def merge_classes(self, source_index: int, target_index: int) -> None:
        self.solution = None
        self.moments.merge_classes(source_index, target_index)
        self.records.merge_classes(source_index, target_index, len(self.moments.counts))

    def forget(self, class_index: int) -> None:
        self.solution = None
        self.moments.forget(class_index)
        self.records.remove_empty_classes(self.moments.counts)

    def _get_target_sums(self) -> TargetSums | None:
        """Return the sums of a regression's targets, or None if the targets are the classes."""
        sums = self.target_sums
        return None if sums is None else TargetSums(sums[None, :-2], sums[-2:-1], float(sums[-1]))

    def _has_closed_form_penalty(self) -> bool:
        """Return whether this is a classifier of texts alone, for which `estimate_penalty` was tuned."""
        return bool(self.layout.layer_sizes) and not self.layout.feature_columns and self._get_target_sums() is None

    def _estimate_penalty(self, sums: CenteredSums) -> Tensor:
        feature_map = self.random_features
        assert isinstance(feature_map, BandedFeatureMap)
        return estimate_penalty(sums, feature_map)

    def _get_current_result(self) -> SolverResult | None:
        """Return the result that `solution` was taken from, if this process has computed it."""
        result = self._last_result
        return result if result and self.solution and result.solution["mean"] is self.solution["mean"] else None

    def _create_result(self, sums: CenteredSums, fit: RidgeFit) -> SolverResult:
        has_centroids = self.layout.feature_version > 1 and self.layout.embedding_size > 0
        result = create_solution(self.moments, sums, fit, self.random_features, has_centroids)
        self._last_result = result if self.layout.feature_version > 1 and self.device.type == "cpu" else None
        return result

    def _solve_moments(self) -> SolverResult:
        if result := self._get_current_result():
            return result
        sums, penalty, self._last_result = center_sums(self.moments, self._get_target_sums()), None, None
        if self.solution and (tuning := self.solution["tuning"]):
            penalty = tuning["penalty"]
        elif self._has_closed_form_penalty():
            penalty = self._estimate_penalty(sums)
        return self._create_result(sums, fit_ridge(self.moments, sums, self.random_features, penalty))

    def _set_solution(self, solution: Solution) -> None:
        if solution["centroids"] and solution["calibration"]:  # then prediction does not use the leverage sketch
            solution = solution | {"weights": solution["weights"][: len(solution["bias"])].clone()}
        self.solution = solution

    def _calibrate(self, result: SolverResult) -> None:
        solution = result.solution
        fitted = self.records.fit_calibration(
            solution["class_indices"], result.counts, result.expected_scores, solution["exponent"], solution["leverage"]
        )
        self._set_solution(solution | {"calibration": fitted})

    def solve(self) -> None:
        """Compute `solution`, unless it is current or there are no rows."""
        if self.solution is None and self.moments.counts.any():
            self._calibrate(self._solve_moments())

    def record_held_out_scores(self, sample: RowSample, families: dict[int, int]) -> None:
        """Calibrate on a sample of the rows that were just added. `families` is as in `create_records`."""
        if sample.count_scored_rows(row_count := float(self.moments.counts.sum())):
            result, tuning = self._solve_moments(), self.solution and self.solution["tuning"]
            self.records.extend(create_records(sample, result, self.random_features, self.layout, families))
            if not tuning or tuning["row_count"] == row_count:  # otherwise, a small update has kept the calibration
                self._calibrate(result)

    def create_held_out_predictor(self) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        """Return a function from learned rows, their class indices and weights to their leave-one-out scores."""
        result, feature_map, class_count = self._solve_moments(), self.random_features, len(self.moments.counts)

        def predict_held_out(x: Tensor, class_indices: Tensor, weights: Tensor) -> Tensor:
            features, term_counts = feature_map.transform(x.cpu()), count_terms(self.layout, x.cpu())
            scores = compute_leave_one_out_scores(result, features, term_counts, class_indices, weights)
            return scores.new_zeros(len(x), class_count).index_copy(1, result.solution["class_indices"], scores)

        return predict_held_out

    def _score_batch(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the scores (rows, classes), the leverage ratios (rows,), and the distances that records hold."""
        solution = self.solution
        assert solution is not None
        class_count, features = len(solution["bias"]), self.random_features.transform(x).sub_(solution["mean"])
        # A table's weights are large and cancel, so a float32 product would depend on the batch by about 1e-6.
        dtype = torch.float32 if self.layout.embedding_size else torch.float64
        weights, sketch = solution["weights"][:class_count], solution["weights"][class_count:]
        scores = linear(features.to(dtype), weights.to(dtype)).float() + solution["bias"]
        if (term_weights := solution["term_weights"]) is not None:
            scores = scores + linear(count_terms(self.layout, x), term_weights)
        if len(sketch):
            ratios = compute_leverage_ratios(solution, linear(features, sketch))
        else:
            ratios = torch.ones_like(scores[:, 0])
        if centroids := solution["centroids"]:
            return scores, ratios, compute_centroid_distances(centroids, features, scores.argmax(1))
        return scores, ratios, ratios.clamp(min=1e-3).log()

    def _estimate_in_distribution_scores(self, solution: Solution, scores: Tensor, leverage_ratios: Tensor) -> Tensor:
        """Return in-distribution scores from the sums, for a head without held-out records."""
        class_count = len(solution["bias"])
        uses_distance_only = self.uses_distance_only or (class_count == 1 and self.target_sums is None)
        in_distribution_scores = calibration.compute_distance_score(leverage_ratios, uses_distance_only)
        if not uses_distance_only and self.target_sums is None:
            by_top_score = calibration.evaluate_score_cdf(scores.amax(1), solution["score_cdf"], class_count)
            in_distribution_scores = in_distribution_scores.minimum(by_top_score)
        return in_distribution_scores

    def predict_batch(self, x: Tensor, class_groups: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Predict one batch with a solved head. It has no data-dependent control flow, so it can be exported."""
        solution = self.solution
        assert solution is not None
        scores, leverage_ratios, distances = self._score_batch(x)
        if fitted := solution["calibration"]:
            in_distribution_scores = records.compute_in_distribution_scores(fitted, scores, distances)
        else:
            in_distribution_scores = self._estimate_in_distribution_scores(solution, scores, leverage_ratios)
        if self.target_sums is not None:
            return scores, in_distribution_scores
        if class_groups is not None:
            groups = class_groups[solution["class_indices"]]
            probabilities = calibration.compute_grouped_probabilities(scores, solution["exponent"], groups)
        elif fitted and self.uses_fitted_link:
            probabilities = records.compute_probabilities(fitted, scores)
        else:
            probabilities = calibration.compute_probabilities(scores, solution["exponent"])
        values = x.new_zeros(x.shape[0], len(self.moments.counts))
        return values.index_copy(1, solution["class_indices"], probabilities), in_distribution_scores

    def balance_probabilities(self, probabilities: Tensor) -> Tensor:
        """Return `probabilities` (rows, classes) as they would be if all classes were equally common."""
        return normalize(probabilities / self.moments.counts.clamp(min=1).float(), p=1)

    def score_windows(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's top score and distance. They depend only on the sums."""
        self.solve()
        batches = [x] if torch.compiler.is_exporting() else x.cpu().split(_PREDICTION_BATCH_SIZE)
        scores, _, distances = zip(*map(self._score_batch, batches), strict=True)
        return torch.cat(scores).amax(1), torch.cat(distances)

    def predict(self, x: Tensor, class_groups: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return probabilities (rows, classes) or regression values (rows, 1), and in-distribution scores (rows,).

        Pass each class's group as `class_groups` (classes,) if the probabilities only serve to select a group.
        """
        self.solve()
        batches = x.cpu().split(_PREDICTION_BATCH_SIZE)
        values, scores = zip(*(self.predict_batch(batch, class_groups) for batch in batches), strict=True)
        return torch.cat(values), torch.cat(scores)

    def compute_class_similarity(self) -> ClassSimilarity:
        """Return the mean score of each class's training rows for every class."""
        self.solve()
        assert self.solution is not None
        class_indices, solution = self.solution["class_indices"], self.solution
        sums = self.moments.sums[class_indices, : self.moments.feature_count]
        means = sums / self.moments.counts[class_indices, None] - solution["mean"]
        weights = torch.cat([solution["weights"][: len(class_indices)], solution["bias"][:, None]], 1)
        return ClassSimilarity(class_indices, pad(means, (0, 1), value=1), weights)
