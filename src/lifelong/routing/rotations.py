"""The router for networks trained on pixels, where the groups share no feature space.

Each group has a *rotation expert*, trained to classify (class, rotation) pairs as in CSI (Tack et al., 2020). The
router adds two kinds of evidence:

- An expert predicts the rotation of its own task's images better than that of others. Its logit, averaged over the
  four rotations, scores each of its classes.
- An expert's features are also computed on the rows of every *later* task, so linear discriminant analysis in them
  separates its own pairs from all later ones. Chaining these decisions from the first expert to the last calibrates
  the experts against each other.

Every expert runs on the unrotated image. Only the top candidates run on the other rotations, and only near-ties run on
the mirrored image.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypedDict

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool1d

from lifelong.linear import gaussian
from lifelong.networks.head import Snapshot, zero_class_weights
from lifelong.routing.experts import Expert
from lifelong.routing.routers import Router
from lifelong.storage.state import saved
from lifelong.training.augmentation import rotate_images

_CANDIDATE_COUNT = 3
_CANDIDATE_MARGIN, _TIE_MARGIN = 10.0, 3.0  # maximum distances from the top score, in log probability
_MAX_FEATURES_PER_ROTATION = 256
_SHRINKAGE = 0.3
_DISCRIMINANT_SCALE = 0.25  # the features are not Gaussian, which makes the discriminant overconfident
_EARLIER_EXPERT_PASSES = 4  # over a new task's rows, divided among all earlier experts to keep the cost constant
_MIN_SAMPLE_SIZE = 256


class RotationExpert(TypedDict):
    weights: Snapshot
    output_indices: Tensor  # the head output of each of its pairs
    first_pair_index: int  # its pairs are consecutive
    row_count: int  # the number of its training rows
    statistics: gaussian.GaussianStatistics  # class i is the pair `first_pair_index + i`


def chain_discriminants(discriminant_scores: list[Tensor], pair_counts: list[int]) -> Tensor:
    """Return log probabilities (rows, pairs) from each expert's scores for its own and all later pairs."""
    total = torch.zeros_like(discriminant_scores[0])
    log_remainder, log_probabilities = torch.zeros(len(total), 1), []
    for expert_count, (scores, pair_count) in enumerate(zip(discriminant_scores, pair_counts, strict=True), 1):
        total = total + scores  # earlier experts score these pairs too, but not independently: hence the exponent
        current, later = (total * _DISCRIMINANT_SCALE / expert_count**0.7).log_softmax(1).tensor_split([pair_count], 1)
        log_probabilities.append(log_remainder + current)
        log_remainder, total = log_remainder + later.logsumexp(1, keepdim=True), total[:, pair_count:]
    return torch.cat(log_probabilities, 1)


@dataclass(kw_only=True, eq=False)
class RotationRouter(Router):
    within_group_weight = 0.5  # the rotation expert scores four rotations, and the other experts only one

    run_network: Callable[[Tensor, Snapshot], tuple[Tensor, Tensor]]
    is_mirror_invariant: Callable[[], bool]  # whether the experts are trained on mirrored images too
    rotation_experts: list[RotationExpert] = saved(list)
    _discriminants: dict[tuple[int, int], tuple[Tensor, Tensor]] = field(default_factory=dict, init=False)

    def _run_rotations(self, expert: RotationExpert, x: Tensor, rotations: range) -> tuple[Tensor, Tensor]:
        """Return the logits of the expert's pairs summed over `rotations`, and their concatenated features."""
        logits, rotation_features = [], []
        for rotation in rotations:
            outputs, features = self.run_network(rotate_images(x, rotation), expert["weights"])
            features = adaptive_avg_pool1d(features, min(_MAX_FEATURES_PER_ROTATION, features.shape[1]))
            logits.append(outputs[:, rotation, expert["output_indices"]])
            rotation_features.append(features.sign() * features.abs().sqrt())  # closer to Gaussian than ReLU outputs
        return torch.stack(logits).sum(0), torch.cat(rotation_features, 1)

    def _get_pairs(self, expert: RotationExpert) -> list[list[int]]:
        start = expert["first_pair_index"]
        return self.group_class_pairs[start : start + len(expert["output_indices"])]

    def _find_or_add_expert(self, group_index: int, classes: Tensor, row_count: int, source: Expert) -> RotationExpert:
        """Reuse the expert of a returning task, unless the task has new classes or more rows than it was trained on."""
        pairs = [[group_index, class_index] for class_index in classes.tolist()]
        for expert in reversed(self.rotation_experts):
            if expert["row_count"] >= row_count and all(pair in self._get_pairs(expert) for pair in pairs):
                return expert
        source_classes = source["class_indices"]
        feature_count = 4 * min(_MAX_FEATURES_PER_ROTATION, source["weights"]["head.weight"].shape[2])
        expert = RotationExpert(
            weights=source["weights"],
            output_indices=torch.searchsorted(source_classes, classes).clamp(max=len(source_classes) - 1),
            first_pair_index=len(self.group_class_pairs),
            row_count=row_count,
            statistics=gaussian.create_statistics(feature_count),
        )
        self.rotation_experts.append(expert)
        self.group_class_pairs += pairs
        return expert

    def add_rows(self, group_index: int, x: Tensor, class_indices: Tensor, expert: Expert) -> None:
        self._discriminants.clear()
        classes, inverse_indices = class_indices.unique(return_inverse=True)
        owner = self._find_or_add_expert(group_index, classes, len(x), expert)
        offsets = [self._get_pairs(owner).index([group_index, class_index]) for class_index in classes.tolist()]
        pair_indices = owner["first_pair_index"] + torch.tensor(offsets)[inverse_indices]
        earlier_experts = [
            other for other in self.rotation_experts if other["first_pair_index"] < owner["first_pair_index"]
        ]
        fraction = max(_EARLIER_EXPERT_PASSES / max(1, len(earlier_experts)), _MIN_SAMPLE_SIZE / len(x))
        class_rows = [(inverse_indices == index).nonzero()[:, 0] for index in range(len(classes))]
        for observer in [*earlier_experts, owner]:
            sample = [rows[torch.randperm(len(rows))[: math.ceil(fraction * len(rows))]] for rows in class_rows]
            for rows in (torch.arange(len(x)) if observer is owner else torch.cat(sample)).split(4096):
                features = self._run_rotations(observer, x[rows], range(4))[1]
                local_indices = pair_indices[rows] - observer["first_pair_index"]
                observer["statistics"] = gaussian.add_rows(observer["statistics"], features, local_indices)

    def _compute_discriminant_scores(self, expert: RotationExpert, features: Tensor) -> Tensor:
        key = expert["first_pair_index"], features.shape[1]
        if key not in self._discriminants:
            self._discriminants[key] = gaussian.fit_discriminant(expert["statistics"], features.shape[1], _SHRINKAGE)
        weights, bias = self._discriminants[key]
        return torch.addmm(bias, features, weights)

    def predict_log_proba(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        experts = self.rotation_experts
        pair_counts = [len(expert["output_indices"]) for expert in experts]
        logits, features = map(
            list, zip(*(self._run_rotations(expert, x, range(1)) for expert in experts), strict=True)
        )
        discriminant_scores = list(map(self._compute_discriminant_scores, experts, features))

        def compute_scores() -> Tensor:
            return chain_discriminants(discriminant_scores, pair_counts) + torch.cat(logits, 1)

        def select_candidates(max_count: int, margin: float) -> Tensor:
            """Return a mask (rows, experts) of the top `max_count` experts within `margin` of the best."""
            expert_scores = torch.stack([scores.amax(1) for scores in compute_scores().split(pair_counts, 1)], 1)
            top = expert_scores.topk(min(max_count, len(experts))).values
            return expert_scores >= top[:, -1:].maximum(top[:, :1] - margin)

        for index, rows in enumerate(select_candidates(_CANDIDATE_COUNT, _CANDIDATE_MARGIN).T):
            unrotated_logits, logits[index] = logits[index], torch.full_like(logits[index], -torch.inf)
            if rows.any():
                rotated_logits, rotated_features = self._run_rotations(experts[index], x[rows], range(1, 4))
                logits[index][rows] = (unrotated_logits[rows] + rotated_logits) / 4
                all_features = torch.cat([features[index][rows], rotated_features], 1)
                discriminant_scores[index][rows] = self._compute_discriminant_scores(experts[index], all_features)
        if self.is_mirror_invariant():
            is_tied = select_candidates(2, _TIE_MARGIN)
            for index, rows in enumerate((is_tied & (is_tied.sum(1, keepdim=True) > 1)).T):
                if rows.any():
                    mirrored_logits = self._run_rotations(experts[index], x[rows].flip(3), range(4))[0]
                    logits[index][rows] = (logits[index][rows] + mirrored_logits / 4) / 2
        return compute_scores().log_softmax(1), None

    def forget_pair(self, pair_index: int) -> None:
        self._discriminants.clear()
        for expert in self.rotation_experts:
            local_index = pair_index - expert["first_pair_index"]
            expert["statistics"] = gaussian.remove_class(expert["statistics"], local_index)
            if 0 <= local_index < len(expert["output_indices"]):
                expert["weights"] = zero_class_weights(expert["weights"], int(expert["output_indices"][local_index]))
