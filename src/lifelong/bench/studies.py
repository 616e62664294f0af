"""The diagnostics that a run records besides its scores, for the analyses of the DriftNet paper."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lifelong.analysis.continual import compare_uncertainty
from lifelong.analysis.drift import compute_drift
from lifelong.bench.benchmarks import Benchmark, select_rows
from lifelong.bench.records import GroupUncertainty, KnowledgeStudy, TrainingStudy
from lifelong.core.datasets import encode_chunk, open_dataset
from lifelong.core.model import Model
from lifelong.data.objects import open_source
from lifelong.data.schema import ColumnSelection
from lifelong.data.source import Chunk, count_rows
from lifelong.learner import Learner
from lifelong.methods.protocols import SupportsExpertGroups
from lifelong.methods.trained import Trained
from lifelong.routing.experts import run_group
from lifelong.routing.uncertainty import compute_soft_variance
from lifelong.training.batch import Batch
from lifelong.training.context import TrainingContext

_PROBE_ROW_COUNT = 32  # test rows per task
_FEATURE_SNAPSHOT_COUNT = 10  # in the second half of training
_WEIGHT_SNAPSHOT_COUNT = 100


def _round_to_list(values: ArrayLike | Tensor) -> list[Any]:
    return np.asarray(values, float).round(5).tolist()


def _encode_probe_rows(model: Model, test: Chunk) -> Batch:
    """Encode a fixed sample of test rows. A label that the model does not have gets the class index -1."""
    encoder, registry = model.require_encoder(), model.registry
    source = open_source(select_rows(test, np.random.default_rng(0).permutation(count_rows(test))[:_PROBE_ROW_COUNT]))
    selection = ColumnSelection(task=next(iter(registry.task_names), None))
    rows = next(iter(open_dataset(model, source, encoder.schema, selection, is_labeled=True)))
    class_indices = [next(iter(registry.get_class_indices(label)), -1) for label in rows.targets or []]
    return encode_chunk(encoder, (rows, torch.tensor(class_indices)))


@dataclass
class TrainingRecorder:
    """A step callback that records one task's losses and drift. It draws no random numbers, so it changes no result."""

    learner: Learner
    test: Chunk
    loss_sums: dict[int, Tensor] = field(default_factory=dict)  # by epoch
    step_counts: Counter[int] = field(default_factory=Counter)  # by epoch
    weights: list[Tensor] = field(default_factory=list)
    features: list[Tensor] = field(default_factory=list)  # each (probe rows, features)
    probe_x: Tensor | None = None

    def __call__(self, context: TrainingContext, loss: Tensor) -> None:
        model, schedule, step = self.learner.get_model(), context.schedule, context.step
        epoch, method = step * schedule.epoch_count // schedule.step_count, model.method
        self.loss_sums[epoch] = self.loss_sums.get(epoch, 0) + loss.detach()
        self.step_counts[epoch] += 1
        if not isinstance(method, Trained) or method.spec.is_generation:
            return
        if method.spec.network == "linear" and method.spec.is_regression:
            # The features of a linear network are its constant inputs, so drift is measured on the weights.
            if schedule.is_milestone(step, _WEIGHT_SNAPSHOT_COUNT):
                head = method.network.head
                self.weights.append(torch.cat([head.bias.flatten(), head.weight.flatten()]).detach().cpu())
                if 4 * step >= schedule.step_count:  # the first quarter is convergence, not drift
                    self.features.append(self.weights[-1][None])
        elif context.network is method.network and schedule.is_milestone(step, _FEATURE_SNAPSHOT_COUNT, 0.5):
            if self.probe_x is None:
                self.probe_x = _encode_probe_rows(model, self.test).x
            self.features.append(method.run_network(self.probe_x)[1])

    def build_study(self) -> TrainingStudy:
        losses = [float(total / self.step_counts[epoch]) for epoch, total in self.loss_sums.items()]
        study = TrainingStudy(losses=_round_to_list(losses))
        if self.weights:
            study["weights"] = _round_to_list(torch.stack(self.weights))
        if len(self.features) > 2 and (drift := compute_drift(torch.stack(self.features).numpy())).dimension:
            study["drift"] = {
                "rate": drift.rate,
                "dimension": drift.dimension,
                "explained": _round_to_list(drift.variances[:20] / drift.variances.sum()),
                "along": _round_to_list(drift.temporal_variances[:20]),
                "paths": _round_to_list(drift.projections[:, :8, :2].swapaxes(0, 1)),
            }
        return study


def analyze_knowledge_base(model: Model, benchmark: Benchmark) -> KnowledgeStudy:
    """Compute each minimum's performance vector and each group's uncertainty, on probe rows of every task."""
    method = model.method
    if not isinstance(method, SupportsExpertGroups) or benchmark.is_generation:
        return {}
    probes = [_encode_probe_rows(model, task.test) for task in benchmark.tasks]
    x, y = (torch.cat(tensors) for tensors in zip(*probes, strict=True))
    row_tasks = np.repeat(np.arange(len(probes)), [len(probe.y) for probe in probes])
    group_vectors, minima = [], []
    uncertainties: list[GroupUncertainty] = []
    for index, (group, group_tasks) in enumerate(zip(method.expert_groups, method.get_group_increments(), strict=True)):
        class_indices, outputs = run_group(group, method.run_expert, x)
        if y.is_floating_point():
            group_vectors.append((outputs[..., 0] - y).abs().log1p())
        else:
            group_vectors.append((class_indices[outputs.argmax(2)] == y).float())
        minima += [[index, task_index] for task_index in group_tasks]
        variances, is_in_distribution = compute_soft_variance(outputs).double().numpy(), np.isin(row_tasks, group_tasks)
        if len(group) > 1 and not is_in_distribution.all() and variances.std() > 0:
            inside, outside = variances[is_in_distribution], variances[~is_in_distribution]
            comparison = compare_uncertainty(inside, outside)
            uncertainties.append({"group": index, "own": inside.tolist(), "others": outside.tolist(), **comparison})
    vectors = torch.cat(group_vectors)
    centered = vectors - vectors.mean(0)
    components = centered @ torch.linalg.svd(centered, full_matrices=False).Vh[:2].T
    return {"minima": minima, "components": _round_to_list(components), "uncertainty": uncertainties}
