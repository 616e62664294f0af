"""Routing of a learned prompt to the latest expert that was trained on it.

A router cannot separate a correction from the row that it corrects, because their prompts are equal.
"""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from lifelong.routing.experts import Expert, ExpertGroup, MethodOutput


def match_prompts(groups: list[ExpertGroup], prompt_hashes: Tensor) -> list[tuple[Tensor, int, Expert]]:
    """Return row indices, with the latest expert that was trained on their prompts and its group's index."""
    experts = [(index, expert) for index, group in enumerate(groups) for expert in group if "prompt_hashes" in expert]
    experts.sort(key=lambda pair: (pair[1]["increment_index"], pair[1]["row_range"]))
    matches, is_unmatched = [], torch.ones(len(prompt_hashes), dtype=torch.bool)
    for group_index, expert in reversed(experts):
        is_match = is_unmatched & torch.isin(prompt_hashes, expert["prompt_hashes"])
        if is_match.any():
            matches.append((is_match.nonzero()[:, 0], group_index, expert))
            is_unmatched &= ~is_match
    return matches


def route_learned_prompts(groups: list[ExpertGroup], prompt_hashes: Tensor, output: MethodOutput) -> MethodOutput:
    """Return the router's `output`, with each learned prompt known and assigned to its expert's skill and group."""
    assert output.in_distribution_scores is not None and output.group_indices is not None
    values, scores = output.values.clone(), output.in_distribution_scores.clone()
    group_indices = output.group_indices.clone()
    for row_indices, group_index, expert in match_prompts(groups, prompt_hashes):
        values[row_indices] = one_hot(expert["class_indices"][0], values.shape[1]).to(values.dtype)
        scores[row_indices], group_indices[row_indices] = 1.0, group_index
    return MethodOutput(values, scores, group_indices)
