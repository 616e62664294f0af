"""Prediction with labels that have been split: a parent's probability goes to the child with the nearest mean.

The method's own scores separate the children poorly, because the parent's rows are negative examples of all of them.
"""

from typing import Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from lifelong.core.model import Model
from lifelong.core.registry import ClassRegistry
from lifelong.methods.protocols import SupportsUnlearning

_MARGIN = 16.0  # the logit by which a row at one child's mean prefers it to a typical sibling


@runtime_checkable
class SupportsSplit(SupportsUnlearning, Protocol):
    """A method whose `get_class_state` returns a class's count and its sum of these features."""

    class_families: dict[int, int]  # the result of `find_family_roots`; a family is calibrated as one class

    def compute_features(self, x: Tensor) -> Tensor: ...


def _list_families(registry: ClassRegistry) -> list[tuple[int, list[int]]]:
    """Return the index of each split class, and those of its children."""
    return [
        (index, registry.get_child_indices(index)) for index, entry in enumerate(registry.classes) if entry["children"]
    ]


def find_family_roots(registry: ClassRegistry, new_family: tuple[int, list[int]] | None) -> dict[int, int]:
    """Return the outermost split class of each class that has one. `new_family` is a split in progress."""
    families = _list_families(registry)
    roots: dict[int, int] = {}
    for index, child_indices in sorted(families, key=lambda family: (len(family[1]), -family[0])):
        inner_indices = [other for other, children in families if other != index and set(children) < set(child_indices)]
        roots |= dict.fromkeys(child_indices + inner_indices, index)
    if new_family:
        index, child_indices = new_family
        roots |= dict.fromkeys(child_indices, roots.get(index, index))
    return roots


def compute_child_means(model: Model) -> list[Tensor]:
    """Return the mean features (children, features) of each family."""
    if model.is_inference_only or not isinstance(method := model.method, SupportsSplit):
        return model.registry.child_means
    return [
        torch.stack([(total / count.clamp(min=1e-9)).float() for count, total in map(method.get_class_state, indices)])
        for _, indices in _list_families(model.registry)
    ]


def distribute_split_classes(model: Model, x: Tensor, probabilities: Tensor) -> Tensor:
    """Add the probability (rows, classes) of each split class to its children. `x` holds the encoded rows."""
    if not (families := _list_families(model.registry)) or not isinstance(model.method, SupportsSplit):
        return probabilities
    features = model.method.compute_features(x)
    probabilities = pad(probabilities, (0, len(model.registry.classes) - probabilities.shape[1]))
    for (index, child_indices), means in zip(families, compute_child_means(model), strict=True):
        center = means.mean(0)
        offsets = means - center
        squares = offsets.square().sum(1)
        typical_square = (2 * squares.sum() / max(1, len(means) - 1)).clamp(min=1e-6)  # between two children's means
        shares = (_MARGIN * (2 * (features - center) @ offsets.T - squares) / typical_square).softmax(1)
        membership = one_hot(torch.tensor(child_indices), probabilities.shape[1]).float()
        probabilities = probabilities + (shares * probabilities[:, index, None]) @ membership
    return probabilities
