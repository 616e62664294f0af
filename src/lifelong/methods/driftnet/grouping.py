"""Pure functions that cluster performance vectors into groups."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

_MIN_CROSS_TASK_DISTANCE = 0.8  # minima further apart than this belong to different tasks
# Cosine distances at which two minima overlap without being duplicates. The weakest minimum that can link two tasks is
# correct on all of one and a third of the other, and lies at 0.13 and 0.71 from their minima.
_PARTIAL_OVERLAP_RANGE = (0.1, 0.71)


def compute_cosine_distances(left: Tensor, right: Tensor) -> Tensor:
    return (1 - normalize(left) @ normalize(right).T).clamp(min=0)


def find_transitional_minima(vectors: Tensor, reference_vectors: Tensor) -> Tensor:
    """Return a mask of the `vectors` that lie between tasks: each overlaps two vectors that are far apart.

    `reference_vectors` come from existing groups. Vectors are tested in order of decreasing norm, and a transitional
    one is excluded from the later tests.
    """
    all_vectors = torch.cat([vectors, reference_vectors])
    distances = compute_cosine_distances(all_vectors, all_vectors)
    is_overlapping = (distances > _PARTIAL_OVERLAP_RANGE[0]) & (distances < _PARTIAL_OVERLAP_RANGE[1])
    is_cross_task = distances > _MIN_CROSS_TASK_DISTANCE
    is_transitional = torch.zeros(len(all_vectors), dtype=torch.bool)
    for index in vectors.norm(dim=1).argsort(descending=True, stable=True).tolist():
        is_neighbor = is_overlapping[index] & ~is_transitional
        is_transitional[index] = is_cross_task[is_neighbor][:, is_neighbor].any()
    return is_transitional[: len(vectors)]


def cluster_vectors(vectors: Tensor, radius: float) -> list[list[int]]:
    """Run DBSCAN with cosine distance. Every point is a core point, so an isolated minimum is a cluster, not noise."""
    from sklearn.cluster import DBSCAN

    if not len(vectors):
        return []
    distances = compute_cosine_distances(vectors, vectors).fill_diagonal_(0).numpy()
    labels = torch.from_numpy(DBSCAN(eps=radius, min_samples=1, metric="precomputed").fit_predict(distances))
    return [(labels == label).nonzero()[:, 0].tolist() for label in labels.unique()]


def select_eviction_index(vectors: Tensor, accuracies: Tensor, is_evictable: Tensor) -> int:
    """Select the minimum nearest to another, or the earlier of a tied pair.

    A minimum with under half the median accuracy is selected first, because only its errors make it distinct.
    """
    priorities = torch.cdist(vectors, vectors).fill_diagonal_(torch.inf).amin(1)
    priorities = torch.where(accuracies < accuracies.median() / 2, accuracies - 1, priorities)
    return int(priorities.masked_fill(~is_evictable, torch.inf).argmin())


def assign_rows_to_groups(group_indices: Tensor, class_indices: Tensor) -> Tensor:
    """Return the group whose router statistics each row of a stream joins, or -1 for none.

    `group_indices` (rows,) is the group of the minimum that was trained on the row, or -1 if it was discarded. A row
    whose class is rare in that group, as at a task boundary, goes to the only group in which the class is common.
    """
    has_group = group_indices >= 0
    if not has_group.any():
        return group_indices
    counts = torch.zeros(int(group_indices.max()) + 1, int(class_indices.max()) + 1)
    counts.index_put_((group_indices[has_group], class_indices[has_group]), torch.ones(()), accumulate=True)
    frequencies = normalize(counts, p=1)
    is_common = (frequencies >= frequencies.amax(0) / 4) & (counts > 0)
    unique_groups = torch.where(is_common.sum(0) == 1, frequencies.argmax(0), -1)
    return torch.where(has_group & is_common[group_indices, class_indices], group_indices, unique_groups[class_indices])
