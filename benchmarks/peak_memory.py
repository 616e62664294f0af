"""Peak memory and wall time of CLI commands, on an input and on one ten times as large."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from harness import Metrics, measure_cli, record_measurements, run_cli


def write_synthetic_table(data_directory: Path, output_directory: Path, row_count: int, label_count: int = 10) -> Path:
    y = np.arange(row_count) % label_count
    centers = np.random.default_rng(0).normal(size=(label_count, 12))
    x = (centers[y] + 0.2 * np.random.default_rng(row_count).normal(size=(row_count, 12))).round(3)
    path = output_directory / f"{row_count}.csv"
    pyarrow.csv.write_csv(pa.table({f"x{index}": column for index, column in enumerate(x.T)} | {"label": y}), path)
    return path


def write_dataset_sample(dataset: str, data_directory: Path, output_directory: Path, row_count: int) -> Path:
    table, path = pq.read_table(data_directory / dataset / "train.parquet"), output_directory / f"{row_count}.parquet"
    pq.write_table(table.take(np.random.default_rng(0).integers(len(table), size=row_count)), path)
    return path


def measure_scaling(
    write_input: Callable[[Path, Path, int], Path], base_row_count: int, data_directory: Path
) -> dict[int, Metrics]:
    """Measure `learn` and `predict` on `base_row_count` rows and on ten times as many."""
    metrics = {}
    with TemporaryDirectory() as directory:
        for row_count in (base_row_count, 10 * base_row_count):
            path, model = write_input(data_directory, Path(directory), row_count), Path(directory, f"model{row_count}")
            metrics[row_count] = {command: measure_cli(command, model, path) for command in ("learn", "predict")}
    return metrics


def measure_many_labels(data_directory: Path) -> Metrics:
    """Measure `learn` on a table of 50,000 rows with 5,000 labels."""
    with TemporaryDirectory() as directory:
        train_path, test_path = (
            write_synthetic_table(data_directory, Path(directory), row_count, label_count=5000)
            for row_count in (50_000, 5000)
        )
        model = Path(directory, "model")
        metrics = measure_cli("learn", model, train_path)
        return metrics | {"accuracy": json.loads(run_cli("evaluate", model, test_path, "--json"))["accuracy"]}


if __name__ == "__main__":
    record_measurements(
        {
            "size_table": partial(measure_scaling, write_synthetic_table, 100_000),
            "size_text": partial(measure_scaling, partial(write_dataset_sample, "clinc150"), 4500),
            "size_images": partial(measure_scaling, partial(write_dataset_sample, "cifar100"), 130),
            "many_labels": measure_many_labels,
        }
    )
