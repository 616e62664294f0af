"""The knowledge base: the stored minima, in groups."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lifelong.methods.driftnet.grouping import (
    cluster_vectors,
    compute_cosine_distances,
    find_transitional_minima,
    select_eviction_index,
)
from lifelong.methods.driftnet.scoring import MinimumScorer
from lifelong.routing.experts import Expert, ExpertGroup, find_undertrained, rank_experts, remove_class
from lifelong.settings import Component, setting
from lifelong.storage.state import saved

_REFERENCES_PER_GROUP = 2  # minima of an existing group that are scored on new rows


@dataclass(kw_only=True, eq=False)
class KnowledgeBase(Component):
    radius: float = setting(0.5, "DBSCAN's ε, as a cosine distance", minimum=1e-6, maximum=2)
    cap: int = setting(10, "Maximum number of minima per group", minimum=1)

    groups: list[ExpertGroup] = saved(list)

    def select_references(self, class_indices: Tensor) -> list[tuple[int, Expert]]:
        """Return the top minima, with their group index, of each group that has any of these classes."""
        return [
            (index, minimum)
            for index, group in enumerate(self.groups)
            for minimum in rank_experts(group, class_indices)[:_REFERENCES_PER_GROUP]
        ]

    def add_minima(self, minima: list[Expert], scorer: MinimumScorer, related_classes: Tensor) -> list[int]:
        """Cluster new minima into groups, and return the group index of each, or -1 if it is discarded.

        Existing groups that have one of `related_classes` can gain members, but are never merged.
        """
        references = self.select_references(related_classes)
        all_vectors, accuracies = scorer.score([*minima, *(minimum for _, minimum in references)])
        vectors, reference_vectors = all_vectors.split([len(minima), len(references)])
        is_useful, transitional_mask = (
            accuracies[: len(minima)] > 0,
            find_transitional_minima(vectors, reference_vectors),
        )
        group_indices = [-1] * len(minima)
        for is_transitional in (False, True):
            candidates = (is_useful & (transitional_mask == is_transitional)).nonzero()[:, 0]
            for cluster in cluster_vectors(vectors[candidates], self.radius):
                member_indices = candidates[cluster].tolist()
                members = [minima[index] for index in member_indices]
                # A transitional cluster is kept only if it ends the stream, or has a class that no group has.
                if is_transitional and members[-1] is not minima[-1] and self._covers_classes(members):
                    continue
                distances = compute_cosine_distances(vectors[member_indices], reference_vectors).amin(0)
                # It is close to both of its tasks and must join neither, so it gets a smaller radius.
                if references and distances.min() <= (self.radius / 5 if is_transitional else self.radius):
                    group_index = references[int(distances.argmin())][0]
                else:
                    group_index = len(self.groups)
                    self.groups.append([])
                self.groups[group_index] += members
                self._evict_excess(self.groups[group_index], scorer)
                for index in member_indices:
                    group_indices[index] = group_index
        return group_indices

    def _covers_classes(self, minima: list[Expert]) -> bool:
        covered = {index for group in self.groups for minimum in group for index in minimum["class_indices"].tolist()}
        return all(covered.issuperset(minimum["class_indices"].tolist()) for minimum in minima)

    def _evict_excess(self, group: ExpertGroup, scorer: MinimumScorer) -> None:
        """Evict undertrained minima and then redundant ones, but never the top one or the only one with a class."""
        while len(group) > self.cap:
            classes, best = [minimum["class_indices"].tolist() for minimum in group], rank_experts(group)[0]
            coverage = Counter(index for indices in classes for index in indices)
            is_redundant = torch.tensor([all(coverage[index] > 1 for index in indices) for indices in classes])
            is_evictable = is_redundant & torch.tensor([minimum is not best for minimum in group])
            if not is_evictable.any():
                return
            is_preferred = is_evictable & torch.tensor(find_undertrained(group))
            del group[select_eviction_index(*scorer.score(group), is_preferred if is_preferred.any() else is_evictable)]

    def forget(self, class_index: int) -> None:
        groups = ([remove_class(minimum, class_index) for minimum in group] for group in self.groups)
        self.groups = [[minimum for minimum in group if len(minimum["class_indices"])] for group in groups]

    def get_summary(self) -> dict[str, Any]:
        return {"groups": [len(group) for group in self.groups if group]}
