"""The default method: a closed-form head on frozen features."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from lifelong.data.schema import ProblemType
from lifelong.encoders.layout import FeatureLayout
from lifelong.linear.head import MAX_UPDATE_ROW_COUNT, ClassSimilarity, RidgeHead
from lifelong.linear.held_out import RowSample
from lifelong.linear.multi_label import MultiLabelHead
from lifelong.linear.naive_bayes import count_terms
from lifelong.methods.base import Method, MethodTags, ModelSpec
from lifelong.methods.protocols import ExportModule, WindowScores
from lifelong.routing.experts import MethodOutput
from lifelong.settings import setting
from lifelong.storage.state import saved
from lifelong.training.batch import Batch
from lifelong.training.increment import Increment


@dataclass(kw_only=True, eq=False)
class Analytic(Method):
    """Accumulate sums over frozen features, and solve for the head that training on all rows at once would give.

    It follows RanPAC (McDonnell et al., 2023) and KLDA. Those select the penalty on stored or held-out rows;
    this method selects it from the sums.
    """

    tags = MethodTags(paper="after RanPAC, KLDA", stored_state="sums", is_trainable=False)

    features: int | None = setting(
        None, "Number of random features; by default 3328 for text, up to 6144", minimum=32, maximum=16384, fixed=True
    )
    fast: bool = setting(False, "For text, use static token embeddings instead of the transformer", fixed=True)
    half_life: int | None = setting(None, "The number of later rows that halve a row's weight", minimum=10)
    class_weight: str = setting(
        "none", "Whether to predict as if labels were equally common", choices=("none", "balanced")
    )
    head: RidgeHead = saved()
    # Maps each descendant of a split class to the index of its root. The caller sets it before learning.
    class_families: dict[int, int] = field(default_factory=dict, init=False)

    def initialize(self, spec: ModelSpec) -> None:
        super().initialize(spec)
        head_type = MultiLabelHead if spec.problem_type is ProblemType.MULTI_LABEL else RidgeHead
        self.head = head_type(
            layout=spec.layout, feature_count=self.features, seed=spec.seed, device=spec.runtime.device
        )

    def learn(self, increment: Increment) -> None:
        first_chunk, sample = increment.resume_position or 0, RowSample()
        add_rows = self.head.add_rows_and_update if increment.row_count <= MAX_UPDATE_ROW_COUNT else self.head.add_rows
        for chunk_count, batch in enumerate(increment.iterate_batches(first_chunk), first_chunk + 1):
            add_rows(*batch)
            sample.add_rows(*batch)
            if sample.seen_count == increment.row_count:  # before the checkpoint, which holds no rows to score
                self.head.record_held_out_scores(sample, self.class_families)
                sample = RowSample()
            if increment.is_checkpoint_due():
                increment.save_checkpoint(chunk_count)
        self.head.record_held_out_scores(sample, self.class_families)  # in a resumed run, the rows since the checkpoint

    def unlearn(self, increment: Increment) -> None:
        for batch in increment.iterate_batches(0):
            self.head.add_rows(*batch, sign=-1)

    def add_weighted_batches(self, batches: Iterable[tuple[Batch, Tensor]]) -> None:
        sample = RowSample()
        for (x, y), weights in batches:
            self.head.add_weighted_rows(x, y, weights)
            sample.add_rows(x[weights > 0], y[weights > 0], weights[weights > 0])
        self.head.record_held_out_scores(sample, self.class_families)

    def extend_layout(self, layout: FeatureLayout) -> None:
        self.spec = replace(self.spec, layout=layout)
        self.head.extend_layout(layout)

    def compute_features(self, x: Tensor) -> Tensor:
        return torch.cat([self.head.random_features.transform(x.cpu()), count_terms(self.head.layout, x.cpu())], 1)

    def compute_variance_ratio(self, x: Tensor) -> float | None:
        self.head.solve()
        if not (centroids := self.head.solution and self.head.solution["centroids"]):
            return None
        variance = float(self.head.random_features.transform(x.cpu()).var(0).sum())
        return float(centroids["typical_distances"].min()) / max(variance, 1.0)

    def scale_weights(self, factor: float) -> None:
        self.head.scale_weights(factor)

    def _weight_classes(self, values: Tensor, in_distribution_scores: Tensor) -> MethodOutput:
        """Apply `class_weight` by Bayes' rule, so that the sums do not depend on it."""
        if self.class_weight == "balanced" and not self.spec.is_regression:
            values = self.head.balance_probabilities(values)
        return MethodOutput(values, in_distribution_scores)

    def predict(self, x: Tensor, task_id: int | None, pool_size: int) -> MethodOutput:
        return self._weight_classes(*self.head.predict(x))

    def get_label_threshold(self) -> float:
        assert isinstance(self.head, MultiLabelHead)
        return self.head.get_threshold()

    def score_windows(self, x: Tensor) -> WindowScores:
        return WindowScores(*self.head.score_windows(x))

    def create_held_out_predictor(self) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        return self.head.create_held_out_predictor()

    def build_export_module(self) -> ExportModule:
        return ExportModule(lambda x: self._weight_classes(*self.head.predict_batch(x)))

    def get_merge_signature(self) -> dict[str, object]:
        return {"features": self.head.moments.feature_count, "feature layout": self.head.layout}

    def add_state(self, other: Self, class_mapping: Tensor) -> None:
        self.head.add_head(other.head, class_mapping)

    def forget(self, class_index: int) -> None:
        self.head.forget(class_index)

    def merge_classes(self, source_index: int, target_index: int) -> bool:
        self.head.merge_classes(source_index, target_index)
        return True

    def finalize(self) -> None:
        self.head.solve()

    def compute_class_similarity(self) -> ClassSimilarity:
        return self.head.compute_class_similarity()

    def get_class_state(self, class_index: int) -> list[Tensor]:
        return self.head.moments.get_class_state(class_index)

    def restore_class(self, class_index: int, state: list[Tensor]) -> None:
        self.head.moments.restore_class(class_index, state)
        self.head.solution = None
