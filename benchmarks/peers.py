"""Speed and accuracy against adaptive-classifier, sentence-transformers and River. Run `make peers` first."""

from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.parquet as pq
from harness import Metrics, measure_peer_workload, measure_workload, record_measurements
from sklearn.datasets import make_classification

from lifelong.bench.benchmarks import load_benchmark
from lifelong.data.source import Chunk

RIVER_CLASSIFIERS = ("ARFClassifier", "AMFClassifier", "HoeffdingTreeClassifier", "GaussianNB", "SoftmaxRegression")


def write_parquet_files(directory: str, *tables: pa.Table | Chunk) -> list[Path]:
    paths = [Path(directory) / f"{index}.parquet" for index in range(len(tables))]
    for table, path in zip(tables, paths, strict=True):
        pq.write_table(pa.table(table), path)
    return paths


def measure_increments(data_directory: Path) -> Metrics:
    """Time a process that learns Banking77 in 7 increments and predicts its test rows, and then single texts."""
    tasks = load_benchmark("banking77", [], data_directory, 0).tasks
    with TemporaryDirectory() as directory:
        increment_paths = write_parquet_files(directory, *(task.train for task in tasks))
        paths = [data_directory / "banking77" / "test.parquet", *increment_paths]
        metrics = {
            "lifelong": measure_workload("run_lifelong_increments", *paths),
            "peer": measure_peer_workload("run_adaptive_classifier_increments", *paths),
        }
    for library_metrics in metrics.values():
        library_metrics["seconds"] -= library_metrics.pop("latency_test_seconds")
    return metrics


def measure_label_addition(data_directory: Path) -> Metrics:
    """Time adding CLINC150's last 10 labels to a model of the first 140, and then predicting all test rows."""
    tasks = load_benchmark("clinc150", [140, 10], data_directory, 0).tasks
    test = pq.read_table(data_directory / "clinc150" / "test.parquet")
    with TemporaryDirectory() as directory:
        paths = write_parquet_files(directory, test, *(task.train for task in tasks))
        return {
            "lifelong": measure_workload("run_lifelong_addition", *paths),
            "peer": measure_peer_workload("run_refit_addition", *paths),
        }


def measure_table(data_directory: Path) -> Metrics:
    """Time learning 100,000 rows and predicting 10,000, against River's most accurate classifier on 3,000 rows."""
    x, y = make_classification(113_000, 12, n_informative=8, n_classes=5, class_sep=1.2, random_state=7)
    table = pa.table({f"x{index}": column for index, column in enumerate(x.T)} | {"label": y})
    with TemporaryDirectory() as directory:
        trial_paths = write_parquet_files(directory, table[:1000], table[1000:4000])
        accuracies = {
            name: measure_peer_workload("run_river_table", *trial_paths, name)["accuracy"] for name in RIVER_CLASSIFIERS
        }
        best_classifier = max(accuracies, key=accuracies.__getitem__)
        paths = write_parquet_files(directory, table[-10_000:], table[:100_000])
        return {
            "lifelong": measure_workload("run_lifelong_table", *paths),
            "peer": measure_peer_workload("run_river_table", *paths, best_classifier),
            "trial": accuracies,
            "best": best_classifier,
        }


if __name__ == "__main__":
    record_measurements(
        {
            "peer_increments": measure_increments,
            "peer_addition": measure_label_addition,
            "peer_table": measure_table,
        }
    )
