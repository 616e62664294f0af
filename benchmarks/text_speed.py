"""Latency, throughput and start-up of text models, beside MiniLM on ONNX Runtime. Run it on an idle machine."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import Metrics, measure_seconds, record_measurements, run_cli
from sklearn.datasets import make_classification
from text_workloads import ONNX_FILES

from lifelong import Learner
from lifelong.bench.downloads import read_split
from lifelong.encoders.text import TextEmbedder

ROUND_COUNT = 3


def run_text_workload(name: str, *arguments: object) -> Metrics:
    command = [sys.executable, Path(__file__).with_name("text_workloads.py"), name, *map(str, arguments)]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def measure_in_turns(workloads: dict[str, Callable[[], Metrics]]) -> Metrics:
    """Return the median of each metric over interleaved rounds, because the speed of a shared machine varies."""
    rounds = [{name: run_workload() for name, run_workload in workloads.items()} for _ in range(ROUND_COUNT)]
    return {name: {key: median(turn[name][key] for turn in rounds) for key in rounds[0][name]} for name in workloads}


def measure_inference(data_directory: Path) -> Metrics:
    """Predict Banking77's test rows in one call and singly, and one text in a new process."""
    train_path, test_path = (data_directory / "banking77" / f"{split}.parquet" for split in ("train", "test"))
    with TemporaryDirectory() as directory:
        model, export = Path(directory, "model"), Path(directory, "export")
        run_cli("learn", model, train_path)
        run_cli("export", model, "--inference-only", "--output", export)
        workloads = {
            "learner": partial(run_text_workload, "run_learner", model, test_path),
            "text_predictor": partial(run_text_workload, "run_text_predictor", export, test_path),
        }
        for precision in ONNX_FILES:
            run_text_workload("fit_onnx_peer", precision, head := Path(directory, precision), train_path)
            for order in ("file", "sorted"):
                arguments = "run_onnx_peer", precision, order, head, test_path
                workloads[f"peer_{precision}_{order}"] = partial(run_text_workload, *arguments)
        metrics = measure_in_turns(workloads)
        for name, path in (("learner", model), ("text_predictor", export)):
            predict = partial(run_cli, "predict", path, "--text", "my card is lost")
            metrics[name]["cold_seconds"] = median(measure_seconds(predict) for _ in range(5))
    return metrics


def measure_fast_preset(data_directory: Path) -> Metrics:
    """Time `fast=True` in a warm process, including the solve. The large case repeats the texts with a number each."""
    metrics = {}
    for name in ("banking77", "clinc150", "agnews", "dbpedia"):
        train, test = (read_split(data_directory / name, split) for split in ("train", "test"))
        cases = {name: (train["text"], train["label"])}
        if name == "banking77":
            texts = [f"{text} {number}" for number in range(10) for text in train["text"]]
            cases["banking77_times_10"] = texts, 10 * list(train["label"])
        Learner(fast=True).learn(train["text"][::100], train["label"][::100])
        for case, (texts, labels) in cases.items():
            learner = Learner(fast=True)
            learn_seconds = measure_seconds(partial(learner.learn, texts, labels))
            learn_seconds += measure_seconds(partial(learner.predict, texts[:1]))
            metrics[case] = {
                "learn_rate": len(texts) / learn_seconds,
                "predict_rate": len(texts) / measure_seconds(partial(learner.predict, texts), 2),
                "accuracy": learner.evaluate(test["text"], test["label"])["accuracy"],
            }
    return metrics


def measure_int8_accuracy(data_directory: Path) -> Metrics:
    """Compare the predictions of one model with its backbone in int8 and in float32."""
    cases = {
        "banking77": ("banking77", 1, None),
        "clinc150": ("clinc150", 1, None),
        "banking77_300_rows": ("banking77", 33, None),
        "banking77_1000_rows_multilingual": ("banking77", 10, TextEmbedder.multilingual_backbone),
    }
    metrics = {}
    for case, (name, step, backbone) in cases.items():
        train, test = (read_split(data_directory / name, split) for split in ("train", "test"))
        learner = Learner(backbone=backbone, device="cpu")
        learner.learn(train["text"][::step], train["label"][::step])
        int8_labels, embedder = np.array(learner.predict(test["text"])), learner.get_model().encoder.embedder
        embedder.approximate = embedder
        float32_labels = np.array(learner.predict(test["text"]))
        metrics[case] = {
            "int8": np.mean(int8_labels == test["label"]),
            "float32": np.mean(float32_labels == test["label"]),
            "agreement": np.mean(int8_labels == float32_labels),
        }
    return metrics


@contextmanager
def occupy_core() -> Iterator[None]:
    """Keep one core busy until the end of the block."""
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def measure_busy_core(data_directory: Path) -> Metrics:
    """Time commands on an idle machine and beside a busy process, with the default waiting policy and OpenMP's own."""
    x, y = make_classification(10_000, 12, n_informative=8, n_classes=5, random_state=0)
    images = pq.read_table(data_directory / "cifar10-jpeg" / "test.parquet").take(list(range(0, 10_000, 5)))
    cases = {
        "text": (pq.read_table(data_directory / "banking77" / "test.parquet"), []),
        "table": (pa.table({f"x{index}": column for index, column in enumerate(x.T)} | {"label": y}), []),
        "cnn": (images, ["--method", "er", "--backbone", "cnn", "--set", "epochs=2"]),
    }
    policies = {"default": {}, "spinning": {"GOMP_SPINCOUNT": "300000"}}  # libgomp's default
    metrics: Metrics = {}
    with TemporaryDirectory() as directory:
        for name, (table, options) in cases.items():
            pq.write_table(table, path := Path(directory, "rows.parquet"))
            command = [sys.executable, "-m", "lifelong", "learn", Path(directory, "model"), path, "--dry-run", *options]
            for policy, variables in policies.items():
                learn = partial(subprocess.run, command, env=os.environ | variables, check=True, capture_output=True)
                idle_seconds = measure_seconds(learn, 2)
                with occupy_core():
                    metrics[f"{name}_{policy}"] = {"idle": idle_seconds, "busy": measure_seconds(learn)}
    return metrics


if __name__ == "__main__":
    record_measurements(
        {
            "text_inference": measure_inference,
            "text_fast": measure_fast_preset,
            "text_int8": measure_int8_accuracy,
            "busy_core": measure_busy_core,
        }
    )
