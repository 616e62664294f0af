"""Ablation of drift in DriftNet: with and without added noise, and with one or five minima per group."""

from pathlib import Path

from harness import Metrics, concatenate_splits, record_measurements

from lifelong import Learner
from lifelong.bench.benchmarks import load_benchmark, subsample_benchmark

NOISE_SETTINGS = {"batches_only": {}, "noisy": {"relative_noise": 0.1, "dropout": 0.5, "input_noise": 0.01}}
RECIPE = {"backbone": "cnn", "width": 32, "epochs": 6, "rate": 0.002, "weight_decay": 0.2, "augment": "mirror"}


def measure_ablation(data_directory: Path) -> Metrics:
    """Measure per-example accuracy on CIFAR-10 in 5 tasks, with 10,000 training and 2,000 test rows."""
    tasks = subsample_benchmark(load_benchmark("cifar10", [], data_directory, 0), 10_000, 2000).tasks
    test = concatenate_splits([task.test for task in tasks], "image", "label")
    accuracies = {}
    for noise_name, noise_settings in NOISE_SETTINGS.items():
        learner = Learner("driftnet", minima=5, voters=5, **RECIPE, **noise_settings)
        for task in tasks:
            learner.learn(task.train)
        knowledge_base = learner.get_model().method.knowledge_base
        for minimum_count in (5, 1):
            knowledge_base.groups = [group[-minimum_count:] for group in knowledge_base.groups]
            for router in ("evidence", "variance", "entropy"):
                learner.configure(router=router)
                accuracies[f"{noise_name}, {minimum_count}, {router}"] = learner.evaluate(test)["accuracy"]
    return accuracies


if __name__ == "__main__":
    record_measurements({"ablation": measure_ablation})
