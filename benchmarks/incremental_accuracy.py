"""Per-example accuracy of incremental learning with no stored rows and seed 0."""

import json
import os
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import Metrics, record_measurements, run_cli
from sklearn.datasets import load_breast_cancer, load_digits, make_classification
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import train_test_split

from lifelong import Learner
from lifelong.bench.benchmarks import load_benchmark
from lifelong.data.source import Chunk
from lifelong.encoders.image import ImageEmbedder

OUTPUT_DIRECTORY = Path("runs", "incremental_accuracy")  # keeps embeddings and backbones, so that a run resumes
ADAPTED_IMAGE_SIZE = 154  # costs under half as much as the default 224
ADAPTATION_ARGUMENTS = (
    "--method finetune --tune lora --set lora_layers=all --set rate=0.0002 --set epochs=1 --set augment=mirror"
)


def measure_cli_increments(dataset: str, data_directory: Path, backbone: str | None = None, **settings: Any) -> Metrics:
    """Run one `learn` command per increment, and compare with a `Learner` that receives them in reverse order."""
    tasks, test_path = load_benchmark(dataset, [], data_directory, 0).tasks, data_directory / dataset / "test.parquet"
    os.environ["LIFELONG_CACHE"] = str(OUTPUT_DIRECTORY / "cache")
    options = [f"--set={name}={value}" for name, value in settings.items()]
    options += ["--backbone", backbone] if backbone else []
    with TemporaryDirectory() as directory:
        model, increment_path = Path(directory) / "model", Path(directory) / "increment.parquet"
        for task in tasks:
            pq.write_table(pa.table(task.train), increment_path)
            run_cli("learn", model, increment_path, *options)
        evaluation = json.loads(run_cli("evaluate", model, test_path, "--json"))
        metrics = {key: evaluation[key] for key in ("accuracy", "calibration_error", "unknown")}
        learner, reverse_learner = Learner.load(model), Learner(backbone=backbone, **settings)
        for task in reversed(tasks):
            reverse_learner.learn(task.train)
        metrics["same_in_reverse"] = np.mean(np.equal(reverse_learner.predict(test_path), learner.predict(test_path)))
    return metrics


def adapt_image_backbone(rows: Chunk, output_directory: Path) -> None:
    """Write the default image backbone, with inputs of `ADAPTED_IMAGE_SIZE` pixels and an adapter trained on `rows`."""
    from transformers import AutoImageProcessor, AutoModel

    name, sizes = ImageEmbedder.default_backbone, {"size": {"shortest_edge": ADAPTED_IMAGE_SIZE}}
    with TemporaryDirectory() as directory:
        base, model, rows_path = (Path(directory, part) for part in ("base", "model", "rows.parquet"))
        AutoModel.from_pretrained(name).save_pretrained(base)
        AutoImageProcessor.from_pretrained(name, crop_size=ADAPTED_IMAGE_SIZE, **sizes).save_pretrained(base)
        pq.write_table(pa.table(rows), rows_path)
        run_cli("learn", model, rows_path, "--backbone", base, *ADAPTATION_ARGUMENTS.split())
        run_cli("export", model, "--as-backbone", "--adapter-scale", 0.5, "--output", output_directory)


def measure_adapted_increments(dataset: str, data_directory: Path, **settings: Any) -> Metrics:
    """Adapt the backbone on the first increment, and call `measure_cli_increments` with the result."""
    if not (backbone := OUTPUT_DIRECTORY / f"{dataset}-backbone").is_dir():
        adapt_image_backbone(load_benchmark(dataset, [], data_directory, 0).tasks[0].train, backbone)
    return measure_cli_increments(dataset, data_directory, str(backbone), **settings)


def measure_table_orders(data_directory: Path) -> Metrics:
    """Learn tables in several orders, against boosted trees and LDA that are fitted on all rows at once."""
    points = np.random.default_rng(1).random((6000, 4))
    datasets = {
        "digits": load_digits(return_X_y=True),
        "breast_cancer": load_breast_cancer(return_X_y=True),
        "checkerboard": (points, np.floor(3 * points[:, :2]).sum(1).astype(int) % 3),
        "clusters": make_classification(8000, 16, n_informative=10, n_classes=8, class_sep=1.5, random_state=1),
    }
    accuracies: Metrics = {}
    for dataset, (x, y) in datasets.items():
        x, test_x, y, test_y = train_test_split(x, y, test_size=0.4, random_state=2)
        all_indices, class_row_indices = np.arange(len(y)), [np.flatnonzero(y == label) for label in np.unique(y)]
        orders = {
            "at_once": [all_indices],
            "one_row_first": np.split(all_indices, [1]),
            "by_label": class_row_indices,
            "reversed": class_row_indices[::-1],
        }
        accuracies[dataset] = {}
        for order, increments in orders.items():
            learner = Learner()
            for row_indices in increments:
                learner.learn(x[row_indices], y[row_indices])
            accuracies[dataset][order] = learner.evaluate(test_x, test_y)["accuracy"]
        baselines = {"trees": HistGradientBoostingClassifier(random_state=0), "lda": LinearDiscriminantAnalysis()}
        accuracies[dataset] |= {name: baseline.fit(x, y).score(test_x, test_y) for name, baseline in baselines.items()}
    return accuracies


if __name__ == "__main__":
    record_measurements(
        {
            "cifar100": partial(measure_cli_increments, "cifar100"),
            "cifar100_adapted": partial(measure_adapted_increments, "cifar100"),
            "cifar100_adapted_wide": partial(measure_adapted_increments, "cifar100", features=12288),
            "tables": measure_table_orders,
        }
    )
