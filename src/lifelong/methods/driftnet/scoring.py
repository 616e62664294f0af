"""Scoring of minima on a reservoir, with the tolerance that each problem type needs."""

from collections.abc import Iterable

import torch
from torch import Tensor

from lifelong.data.schema import ProblemType
from lifelong.methods.driftnet.criteria import Criterion, compute_correctness, compute_hits
from lifelong.methods.trained import Trained
from lifelong.routing.experts import Expert
from lifelong.training.batch import Batch

_COUNT_SMOOTHING = 2.0  # with many classes a window has only a few rows of each, and their counts are mostly noise


def compute_row_weights(minimum: Expert, y: Tensor) -> Tensor:
    """Return a weight (rows,) that is 1 for the common classes in the minimum's training rows, and less for the rare.

    Near a task boundary a minimum learns the neighboring task's classes from a few rows, and would link the two tasks.
    """
    counts = torch.tensor(minimum["class_counts"], dtype=torch.float32)
    typical_count = counts.square().sum() / counts.sum()  # the mean over rows
    weights = ((counts + _COUNT_SMOOTHING) / (typical_count + _COUNT_SMOOTHING)).clamp(max=1).square()
    return (y[:, None] == minimum["class_indices"]).float() @ weights


class MinimumScorer:
    """Scores classifiers on a reservoir, and runs each minimum only once."""

    def __init__(self, method: Trained, reservoir: Batch, criterion: Criterion) -> None:
        self.run_expert, self.reservoir, self.criterion = method.run_expert, reservoir, criterion
        self.tolerance: float | Tensor = 0.0
        self._weighs_rows = (
            method.increment.is_stream and criterion is compute_correctness and not reservoir.y.is_floating_point()
        )
        self._cache: dict[int, tuple[Tensor, Expert]] = {}  # the reference to the minimum keeps its id unique

    def fit_tolerance(self, minima: list[Expert], training_samples: Iterable[Batch]) -> None:
        """Adapt the tolerance to new minima, given a sample of each one's training rows."""

    def get_outputs(self, minimum: Expert) -> Tensor:
        if id(minimum) not in self._cache:
            self._cache[id(minimum)] = self.run_expert(minimum, self.reservoir.x), minimum
        return self._cache[id(minimum)][0]

    def score(self, minima: list[Expert]) -> tuple[Tensor, Tensor]:
        """Return the performance vectors (minima, reservoir rows) and the accuracies (minima,)."""
        vectors, accuracies = [], []
        for minimum in minima:
            arguments = self.get_outputs(minimum), minimum["class_indices"], self.reservoir.y, self.tolerance
            vector = self.criterion(*arguments)
            vectors.append(vector * compute_row_weights(minimum, self.reservoir.y) if self._weighs_rows else vector)
            accuracies.append(compute_hits(*arguments).mean())
        return torch.stack(vectors), torch.stack(accuracies)


class RegressionScorer(MinimumScorer):
    """The tolerance is half of the targets' standard deviation, or once fitted three times the median error."""

    def __init__(self, method: Trained, reservoir: Batch, criterion: Criterion) -> None:
        super().__init__(method, reservoir, criterion)
        self.tolerance = float(reservoir.y.std(correction=0)) / 2

    def fit_tolerance(self, minima: list[Expert], training_samples: Iterable[Batch]) -> None:
        samples = zip(minima, training_samples, strict=True)
        errors = torch.cat([self.run_expert(minimum, x)[:, 0] - y for minimum, (x, y) in samples])
        self.tolerance = 3 * float(errors.abs().median())


class GenerationScorer(MinimumScorer):
    """A row is correct if its token loss is below that of the backbone without an adapter."""

    @torch.no_grad()
    def __init__(self, method: Trained, reservoir: Batch, criterion: Criterion) -> None:
        super().__init__(method, Batch(reservoir.x, torch.zeros(len(reservoir.y))), criterion)
        embedder = method.lora_backbone.embedder
        losses = method.lora_backbone.map_batches(embedder.compute_outputs, embedder.model, reservoir.x)
        self.tolerance = losses[:, 0].cpu()

    def fit_tolerance(self, minima: list[Expert], training_samples: Iterable[Batch]) -> None:
        """Require half of the best improvement, because any adapter lowers the loss a little."""
        self.tolerance = (self.tolerance + torch.cat(list(map(self.get_outputs, minima)), 1).amin(1)) / 2


SCORERS: dict[ProblemType, type[MinimumScorer]] = {
    ProblemType.CLASSIFICATION: MinimumScorer,
    ProblemType.REGRESSION: RegressionScorer,
    ProblemType.GENERATION: GenerationScorer,
}
