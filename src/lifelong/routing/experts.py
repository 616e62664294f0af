"""An expert is a set of weights for a subset of the classes: a DriftNet minimum, or an LRFR subnetwork."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from typing import NotRequired, TypedDict

import torch
from torch import Tensor

from lifelong.networks.head import HEAD_KEYS, Snapshot


class Expert(TypedDict):
    weights: Snapshot  # the head has outputs for `class_indices` only; missing keys come from the shared network
    class_indices: Tensor
    class_counts: list[int]  # its training rows of each of those classes
    increment_index: int
    row_range: list[int]  # start and stop of the rows that it was trained on, within that increment
    prompt_hashes: NotRequired[Tensor]  # in generation, of the prompts in those rows


type ExpertGroup = list[Expert]

type RunExpert = Callable[[Expert, Tensor], Tensor]
"""Returns an expert's probabilities (rows, its classes), regression values (rows, 1), or token losses (rows, 1)."""


@dataclass
class MethodOutput:
    values: Tensor  # probabilities (rows, classes), or regression values (rows, 1)
    in_distribution_scores: Tensor | None = None  # (rows,), as defined in `linear.calibration`
    group_indices: Tensor | None = None  # (rows,): the group that answered, for methods with experts


def create_expert(
    weights: Snapshot, class_indices: Tensor, row_classes: Tensor, increment_index: int, rows: range
) -> Expert:
    """Create an expert from a snapshot whose head has outputs for all classes. `row_classes` belongs to `rows`."""
    class_count = weights["head.bias"].shape[1]
    expert = Expert(
        weights=weights,
        class_indices=torch.arange(class_count),
        class_counts=row_classes.bincount(minlength=class_count).tolist(),
        increment_index=increment_index,
        row_range=[rows.start, rows.stop],
    )
    return select_outputs(expert, class_indices)


def select_outputs(expert: Expert, selection: Tensor) -> Expert:
    """Return the expert with only the head outputs in `selection`, which is a mask or indices."""
    head = {key: expert["weights"][key][:, selection] for key in HEAD_KEYS}
    return {
        **expert,
        "weights": expert["weights"] | head,
        "class_indices": expert["class_indices"][selection],
        "class_counts": torch.tensor(expert["class_counts"])[selection].tolist(),
    }


def remove_class(expert: Expert, class_index: int) -> Expert:
    return select_outputs(expert, expert["class_indices"] != class_index)


def count_training_rows(expert: Expert) -> int:
    start, stop = expert["row_range"]
    return stop - start


def find_undertrained(group: ExpertGroup) -> list[bool]:
    """Return, for each expert, whether it was trained on under a quarter of the rows of another in its group."""
    max_row_count = max(map(count_training_rows, group), default=0)
    return [4 * count_training_rows(expert) < max_row_count for expert in group]


def rank_experts(group: ExpertGroup, class_indices: Tensor | None = None) -> ExpertGroup:
    """Sort the experts from the latest to the earliest, with the undertrained ones last.

    With `class_indices`, only the experts that have one of those classes are ranked.
    """
    if class_indices is not None:
        group = [expert for expert in group if torch.isin(expert["class_indices"], class_indices).any()]
    flagged = zip(find_undertrained(group)[::-1], group[::-1], strict=True)
    return [expert for _, expert in sorted(flagged, key=itemgetter(0))]


def select_ensemble(group: ExpertGroup, ensemble_size: int) -> ExpertGroup:
    """Return the top `ensemble_size` experts, plus those needed to cover every class in `group`."""
    ensemble: ExpertGroup = []
    covered_classes: set[int] = set()
    for expert in rank_experts(group):
        if len(ensemble) < ensemble_size or not covered_classes.issuperset(expert["class_indices"].tolist()):
            ensemble.append(expert)
            covered_classes.update(expert["class_indices"].tolist())
    return ensemble


def run_group(group: ExpertGroup, run_expert: RunExpert, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sorted classes of the group, and its experts' values for them: (experts, rows, those classes)."""
    class_indices = torch.cat([expert["class_indices"] for expert in group]).unique()
    outputs = torch.zeros(len(group), len(x), len(class_indices))
    for output, expert in zip(outputs, group, strict=True):
        output[:, torch.searchsorted(class_indices, expert["class_indices"])] = run_expert(expert, x)
    return class_indices, outputs
