"""Evidence retrieval: a router selects the groups for each row, and only their experts run."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lifelong.routing.experts import ExpertGroup, MethodOutput, RunExpert, count_training_rows, run_group
from lifelong.routing.routers import RidgeRouter, Router
from lifelong.routing.uncertainty import pool_scores

_MIN_RELATIVE_PROBABILITY = 0.02  # a group runs only if it has this fraction of the top group's probability


def select_top_groups(group_probabilities: Tensor, max_count: int) -> Tensor:
    """Return a mask (rows, groups) of each row's `max_count` most probable groups, without the improbable ones."""
    top = group_probabilities.topk(min(max_count, group_probabilities.shape[1]))
    top_probabilities = torch.zeros_like(group_probabilities).scatter(1, top.indices, top.values)
    return top_probabilities >= _MIN_RELATIVE_PROBABILITY * top.values[:, :1]


def compute_class_responsibilities(group: ExpertGroup, class_indices: Tensor) -> Tensor:
    """Return (experts, classes): each class is divided among its experts in proportion to their training rows."""
    row_counts = [torch.isin(class_indices, expert["class_indices"]) * count_training_rows(expert) for expert in group]
    return normalize(torch.stack(row_counts).double(), p=1, dim=0)


def _combine_experts(outputs: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean (rows, classes) of `outputs` (experts, rows, classes), and 1 minus their variance (rows,)."""
    mean = torch.einsum("re,erc->rc", weights, outputs)
    return mean, 1 - torch.einsum("re,erc->r", weights, (outputs - mean).square())


def predict_by_evidence(
    groups: list[ExpertGroup],
    run_expert: RunExpert,
    x: Tensor,
    class_count: int,
    router: Router,
    max_group_count: int,
    pool_size: int,
) -> MethodOutput:
    """Compute Σ P(group | x) · P(class | x, group) over the `max_group_count` most probable groups.

    Each group's probability is discounted by the variance among its experts. If all of them come from one increment,
    P(class | x, group) is their unweighted mean.
    """
    pair_log_probabilities, in_distribution_scores = router.predict_log_proba(x)
    pair_groups, pair_classes = torch.tensor(router.group_class_pairs).T
    pair_probabilities = pair_log_probabilities.double().exp() + 1e-30
    totals = torch.zeros(len(x), len(groups), dtype=torch.float64).index_add_(1, pair_groups, pair_probabilities)
    logits = pool_scores(totals.clamp(min=1e-6).log(), pool_size) if pool_size > 1 else totals.log()
    is_empty = torch.tensor([not group for group in groups])
    group_probabilities = logits.masked_fill(is_empty, -torch.inf).softmax(1).float()
    is_selected = select_top_groups(group_probabilities, max_group_count)
    values, group_weights = torch.zeros(len(x), class_count), torch.zeros_like(group_probabilities)
    agreements = torch.ones_like(group_probabilities)
    for index in is_selected.any(0).nonzero()[:, 0].tolist():
        group, rows = groups[index], is_selected[:, index].nonzero()[:, 0]
        class_indices, outputs = run_group(group, run_expert, x[rows])
        pairs = (pair_groups == index).nonzero()[:, 0]
        evidence = pair_probabilities[rows[:, None], pairs]
        responsibilities = compute_class_responsibilities(group, pair_classes[pairs])
        mean, agreement = _combine_experts(outputs, normalize(evidence @ responsibilities.T, p=1, eps=1e-300).float())
        if class_count > 1:
            agreements[rows, index] = agreement
        if router.within_group_weight:
            class_evidence = evidence @ (pair_classes[pairs, None] == class_indices).double()
            mean = mean.lerp(normalize(class_evidence, p=1, eps=1e-300).float(), router.within_group_weight)
        group_weights[rows, index] = group_probabilities[rows, index] * agreements[rows, index]
        values[rows[:, None], class_indices] += group_weights[rows, index, None] * mean
    group_indices = group_weights.argmax(1)
    if in_distribution_scores is not None:
        in_distribution_scores = in_distribution_scores * agreements.gather(1, group_indices[:, None])[:, 0]
    return MethodOutput(values / group_weights.sum(1, keepdim=True), in_distribution_scores, group_indices)


def build_dense_retrieval(
    groups: list[ExpertGroup], run_expert: RunExpert, class_count: int, router: RidgeRouter, max_group_count: int
) -> Callable[[Tensor], MethodOutput]:
    """Return `predict_by_evidence` in an exportable form, which runs every group on every row."""
    pair_groups, pair_classes = torch.tensor(router.group_class_pairs).T
    membership = (pair_groups[:, None] == torch.tensor([index for index, group in enumerate(groups) if group])).float()
    groups = [group for group in groups if group]
    responsibilities = [
        compute_class_responsibilities(group, pair_classes).float() * is_member
        for group, is_member in zip(groups, membership.T, strict=True)
    ]

    def predict(x: Tensor) -> MethodOutput:
        pair_probabilities, in_distribution_scores = router.head.predict_batch(x)
        pair_probabilities, zeros, results = pair_probabilities + 1e-30, x.new_zeros(x.shape[0], class_count), []
        for group, responsibility in zip(groups, responsibilities, strict=True):
            outputs = [zeros.index_copy(1, expert["class_indices"], run_expert(expert, x)) for expert in group]
            weights = pair_probabilities @ responsibility.T
            results.append(_combine_experts(torch.stack(outputs), weights / weights.sum(1, keepdim=True)))
        means, agreements = (torch.stack(tensors, 1) for tensors in zip(*results, strict=True))
        group_probabilities = pair_probabilities @ membership
        weights = group_probabilities * select_top_groups(group_probabilities, max_group_count) * agreements
        values = (weights[..., None] * means).sum(1) / weights.sum(1, keepdim=True)
        top_agreement = agreements.gather(1, weights.argmax(1, keepdim=True))[:, 0]
        return MethodOutput(values, in_distribution_scores * top_agreement)

    return predict


def select_skill_by_evidence(groups: list[ExpertGroup], x: Tensor, class_count: int, router: Router) -> MethodOutput:
    """Select the skill and the group of each prompt from the router alone, for generation."""
    pair_log_probabilities, in_distribution_scores = router.predict_log_proba(x)
    pair_groups, pair_classes = torch.tensor(router.group_class_pairs).T
    group_classes = [{index for expert in group for index in expert["class_indices"].tolist()} for group in groups]
    has_expert = torch.tensor([class_index in group_classes[group] for group, class_index in router.group_class_pairs])
    pair_probabilities = (pair_log_probabilities.exp() + 1e-30) * has_expert
    values = torch.zeros(len(x), class_count).index_add_(1, pair_classes, pair_probabilities)
    top_skill_probabilities = pair_probabilities * (pair_classes == values.argmax(1, keepdim=True))
    return MethodOutput(values, in_distribution_scores, pair_groups[top_skill_probabilities.argmax(1)])
