"""DriftNet with heads on text, without task names or task boundaries."""

from pathlib import Path

import numpy as np
from harness import Metrics, concatenate_splits, record_measurements

from lifelong import Learner
from lifelong.analysis import compute_adjusted_rand_index
from lifelong.bench.benchmarks import load_benchmark, select_rows
from lifelong.data.source import count_rows


def measure_recurring_tasks(data_directory: Path) -> Metrics:
    """Learn Banking77's first three tasks in the order A, B, C, A, B. Each increment has half of a task's rows."""
    tasks = load_benchmark("banking77", [], data_directory, 0).tasks
    learner, first_task_accuracies = Learner("driftnet"), []
    for increment_index, task_index in enumerate([0, 1, 2, 0, 1]):
        train = tasks[task_index].train
        learner.learn(select_rows(train, np.arange(increment_index // 3, count_rows(train), 2)))
        first_task_accuracies.append(learner.evaluate(tasks[0].test)["accuracy"])
    return {"groups": len(learner.info()["groups"]), "accuracy_on_a": first_task_accuracies}


def measure_single_stream(data_directory: Path) -> Metrics:
    """Learn CLINC150 as 50 tasks of 300 rows in one call. Gradual transitions shift each row by about 40 indices."""
    tasks, rng, metrics = load_benchmark("clinc150", [50], data_directory, 0).tasks, np.random.default_rng(0), {}
    train = concatenate_splits([task.train for task in tasks], "text", "label")
    row_tasks = np.repeat(np.arange(len(tasks)), [count_rows(task.train) for task in tasks])
    shuffled_indices = np.argsort(row_tasks + rng.random(len(row_tasks)))  # shuffled within each task
    for transition, shift_deviation in {"abrupt": 0, "gradual": 40}.items():
        positions = np.arange(len(row_tasks)) + rng.normal(0, shift_deviation, len(row_tasks))
        row_indices = shuffled_indices[np.argsort(positions)]
        learner = Learner("driftnet")
        learner.learn(select_rows(train, row_indices), stream=True)
        stream_tasks = row_tasks[row_indices]
        group_tasks = [
            [np.bincount(stream_tasks[slice(*minimum["row_range"])]).argmax() for minimum in group]
            for group in learner.get_model().method.expert_groups
        ]
        metrics[transition] = {
            "groups": len(group_tasks),
            "ari": compute_adjusted_rand_index(group_tasks),
            "accuracy": learner.evaluate(data_directory / "clinc150" / "test.parquet")["accuracy"],
        }
    return metrics


if __name__ == "__main__":
    record_measurements({"returning": measure_recurring_tasks, "one_stream": measure_single_stream})
