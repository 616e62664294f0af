"""The DriftNet paper's retrieval: run every expert, and select the group with the lowest uncertainty."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from lifelong.routing.experts import ExpertGroup, MethodOutput, RunExpert, rank_experts, run_group

type UncertaintyMeasure = Callable[[Tensor], Tensor]
"""Maps a group's outputs (experts, rows, classes) to its uncertainty (rows,)."""


def compute_soft_variance(outputs: Tensor) -> Tensor:
    """Return the trace of the covariance of the experts' outputs.

    A single expert would always have zero variance, so it gets the variance of a label sampled from its output.
    """
    if len(outputs) > 1:
        return outputs.var(0).sum(1)
    if outputs.shape[2] == 1:
        return torch.full(outputs.shape[1:2], torch.finfo().max ** 0.5)
    return 1 - outputs[0].square().sum(1)


def compute_hard_variance(outputs: Tensor) -> Tensor:
    """Return the soft variance of the experts' one-hot predictions."""
    return compute_soft_variance(one_hot(outputs.argmax(2), outputs.shape[2]).float() if len(outputs) > 1 else outputs)


def compute_entropy(outputs: Tensor) -> Tensor:
    """Return the entropy of the experts' mean output."""
    return torch.special.entr(outputs.mean(0)).sum(1)


UNCERTAINTY_MEASURES: dict[str, UncertaintyMeasure] = {
    "variance": compute_soft_variance,
    "hard": compute_hard_variance,
    "entropy": compute_entropy,
}


def pool_scores(scores: Tensor, pool_size: int) -> Tensor:
    """Replace each row of `scores` (rows, groups) by the sum over its pool of `pool_size` consecutive rows."""
    if pool_size == 1:
        return scores
    pool_indices = torch.arange(len(scores)) // pool_size
    totals = scores.new_zeros(int(pool_indices[-1]) + 1, scores.shape[1]).index_add_(0, pool_indices, scores)
    return totals[pool_indices]


def predict_by_uncertainty(
    groups: list[ExpertGroup],
    run_expert: RunExpert,
    x: Tensor,
    class_count: int,
    measure: UncertaintyMeasure,
    pool_size: int,
) -> MethodOutput:
    """Return, for each row, the mean output of the least uncertain group."""
    values, group_indices = torch.zeros(len(x), class_count), torch.zeros(len(x), dtype=torch.int64)
    min_uncertainty = torch.full((len(x),), torch.inf)
    for index, group in enumerate(groups):
        if group:
            class_indices, outputs = run_group(group, run_expert, x)
            uncertainty = pool_scores(measure(outputs)[:, None], pool_size)[:, 0]
            is_lower = uncertainty < min_uncertainty
            min_uncertainty[is_lower], group_indices[is_lower] = uncertainty[is_lower], index
            zeros = torch.zeros(int(is_lower.sum()), class_count)
            values[is_lower] = zeros.index_copy_(1, class_indices, outputs.mean(0)[is_lower])
    return MethodOutput(values, group_indices=group_indices)


def select_skill_by_uncertainty(
    groups: list[ExpertGroup],
    predict_first_token: RunExpert,
    x: Tensor,
    class_count: int,
    measure: UncertaintyMeasure,
    pool_size: int,
) -> MethodOutput:
    """Select the group of each prompt from its experts' distributions over the first token of the answer."""

    def compute_uncertainty(group: ExpertGroup) -> Tensor:
        if not group:
            return torch.full((len(x),), torch.inf)
        outputs = (torch.stack([predict_first_token(expert, batch) for expert in group]) for batch in x.split(64))
        return torch.cat(list(map(measure, outputs)))

    group_indices = pool_scores(torch.stack(list(map(compute_uncertainty, groups)), 1), pool_size).argmin(1)
    skills = torch.tensor([int(rank_experts(group)[0]["class_indices"][0]) if group else 0 for group in groups])
    return MethodOutput(one_hot(skills[group_indices], class_count).float(), group_indices=group_indices)
