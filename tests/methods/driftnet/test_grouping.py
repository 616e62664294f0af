"""The clustering of performance vectors."""

import torch

from lifelong.methods.driftnet.grouping import (
    assign_rows_to_groups,
    cluster_vectors,
    find_transitional_minima,
    select_eviction_index,
)


def make_performance_vectors(*correct_counts):
    """Return a vector (40,) for each pair, which gives a minimum's correct rows in each of two tasks of 20 rows."""
    return (torch.arange(20) < torch.tensor(correct_counts)[..., None]).flatten(1).float()


def test_find_transitional_minima_separates_two_linked_clusters():
    vectors = make_performance_vectors((20, 0), (19, 0), (20, 8), (20, 20), (8, 20), (0, 20))
    assert len(cluster_vectors(vectors, 0.5)) == 1
    is_transitional = find_transitional_minima(vectors, vectors[:0])
    assert is_transitional.tolist() == [False, False, True, True, True, False]
    assert cluster_vectors(vectors[~is_transitional], 0.5) == [[0, 1], [2]]


def test_select_eviction_index_prefers_low_accuracy_and_then_near_duplicate():
    vectors = make_performance_vectors((20, 9), (9, 20), (10, 20), (2, 0))
    is_evictable = torch.ones(4, dtype=torch.bool)
    assert select_eviction_index(vectors, vectors.mean(1), is_evictable) == 3
    assert select_eviction_index(vectors[:3], vectors[:3].mean(1), is_evictable[:3]) == 1


def test_assign_rows_to_groups_moves_boundary_rows_to_group_of_their_class():
    group_indices = torch.tensor([0] * 10 + [-1, -1] + [1] * 5)
    class_indices = torch.tensor([0] * 9 + [1] + [0, 1] + [1] * 5)
    assert assign_rows_to_groups(group_indices, class_indices).tolist() == class_indices.tolist()
