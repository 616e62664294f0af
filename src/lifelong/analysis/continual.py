"""Metrics for a run over a sequence of tasks."""

from collections.abc import Sequence
from statistics import fmean
from typing import TypedDict

import numpy as np

type ScoreMatrix = Sequence[Sequence[float | None]]


class UncertaintyComparison(TypedDict):
    """Mean in-distribution (`inside`) and out-of-distribution (`outside`) uncertainty, with two-sided p-values."""

    inside: float
    outside: float
    student_t_p: float
    mann_whitney_p: float


def compute_average_accuracy(matrix: ScoreMatrix) -> float:
    """Compute ACC, the mean score over all tasks after the last task is learned.

    >>> compute_average_accuracy([[0.75, None], [0.5, 1.0]])
    0.75

    Args:
        matrix: `matrix[t][i]` is the accuracy or loss on task i after learning task t, or None if i > t.

    Returns:
        The mean of the last row, ignoring None.
    """
    return fmean(score for score in matrix[-1] if score is not None)


def compute_backward_transfer(matrix: ScoreMatrix) -> float | None:
    """Compute BWT, the mean change in each earlier task's score since that task was learned.

    >>> compute_backward_transfer([[0.75, None], [0.5, 1.0]])
    -0.25

    Args:
        matrix: `matrix[t][i]` is the accuracy or loss on task i after learning task t, or None if i > t.

    Returns:
        The mean change, or None for a single task. For accuracies, a negative value indicates forgetting.
    """
    scores = np.array(matrix, dtype=float)
    return float((scores[-1] - scores.diagonal())[:-1].mean()) if len(matrix) > 1 else None


def compute_adjusted_rand_index(group_tasks: Sequence[Sequence[int]]) -> float:
    """Compute the agreement between the grouping of minima and the tasks that they were trained on.

    Args:
        group_tasks: For each group, the task index of each of its minima.

    Returns:
        The adjusted Rand index, which is 1 for a perfect grouping and near 0 for a random one.
    """
    from sklearn.metrics import adjusted_rand_score

    group_indices = [group_index for group_index, tasks in enumerate(group_tasks) for _ in tasks]
    return float(adjusted_rand_score([task for tasks in group_tasks for task in tasks], group_indices))


def compute_retrieval_accuracy(
    group_tasks: Sequence[Sequence[int]], retrieved_groups: Sequence[int], task_index: int
) -> float:
    """Compute how often a task's test rows are routed to a group that was trained on that task.

    Args:
        group_tasks: For each group, the task index of each of its minima.
        retrieved_groups: The index of the group that was retrieved for each test row.
        task_index: The task that the test rows belong to.

    Returns:
        The fraction of rows whose group has more than half of its minima trained on `task_index`.
    """
    correct_groups = {index for index, tasks in enumerate(group_tasks) if 2 * tasks.count(task_index) > len(tasks)}
    return fmean(group_index in correct_groups for group_index in retrieved_groups)


def compare_uncertainty(in_distribution: np.ndarray, out_of_distribution: np.ndarray) -> UncertaintyComparison:
    """Test whether a group's uncertainty differs between its task and other tasks.

    Args:
        in_distribution: The uncertainty on each row of the group's task, with shape (rows,).
        out_of_distribution: The uncertainty on each row of other tasks, with shape (rows,).

    Returns:
        The two means (`inside`, `outside`), and the two-sided p-values of Student's t-test (`student_t_p`) and the
        Mann-Whitney U test (`mann_whitney_p`).
    """
    from scipy.stats import mannwhitneyu, ttest_ind

    return {
        "inside": float(in_distribution.mean()),
        "outside": float(out_of_distribution.mean()),
        "student_t_p": float(ttest_ind(in_distribution, out_of_distribution).pvalue),
        "mann_whitney_p": float(mannwhitneyu(in_distribution, out_of_distribution).pvalue),
    }


def compute_standard_error(values: Sequence[float]) -> float | None:
    """Compute the standard error of the mean.

    Args:
        values: Independent measurements, such as one score per seed.

    Returns:
        The sample standard deviation divided by the square root of the count, or None for fewer than two values.
    """
    return float(np.std(values, ddof=1) / len(values) ** 0.5) if len(values) > 1 else None
