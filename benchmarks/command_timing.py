"""Time and peak memory of every command through each interface, on a typical input and on ten times that.

It requires Linux. avalanche_speed.py and speed.py measure training speed.
"""

import base64
import json
import multiprocessing
import os
import shutil
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, closing
from functools import partial
from http.client import HTTPConnection
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from commands import COMMANDS, Request
from harness import (
    Metrics,
    measure_cli,
    measure_seconds,
    measure_workload,
    read_peak_megabytes,
    record_measurements,
    run_cli,
)
from serving import Server, start_server
from sklearn.datasets import make_classification

from lifelong import Learner
from lifelong.data.source import CHUNK_SIZE

TYPICAL_ROW_COUNTS = {"text": 300, "table": 2000, "images": 20}


def sample_rows(modality: str, data_directory: Path, row_count: int) -> pa.Table:
    """Return random rows. The label of the first one is replaced by "first" throughout."""
    if modality == "table":
        x, y = make_classification(row_count, 20, n_informative=12, n_classes=6, random_state=3)
        table = pa.table({f"x{index}": column for index, column in enumerate(x.T)} | {"label": y})
    else:
        dataset, column = {"text": ("banking77", "text"), "images": ("cifar10-jpeg", "image")}[modality]
        table = pq.read_table(data_directory / dataset / "train.parquet", columns=[column, "label"])
        table = table.take(np.random.default_rng(3).permutation(len(table))[:row_count])
    labels = list(map(str, table["label"].to_pylist()))
    return replace_labels(table, ["first" if label == labels[0] else label for label in labels])


def replace_labels(table: pa.Table, labels: list[str]) -> pa.Table:
    return table.drop_columns("label").append_column("label", pa.array(labels))


def write_inputs(modality: str, data_directory: Path, row_count: int) -> None:
    """Write the files that `COMMANDS` read to the working directory, with two models of `row_count` rows."""
    rows = sample_rows(modality, data_directory, 3 * row_count + 1)
    first, new, other, one = (rows[start : start + row_count] for start in range(0, len(rows), row_count))
    tables = {"first": first, "new": new, "other": other, "one": one, "inputs": new.drop_columns("label")}
    tables |= {"tenth": first[-row_count // 10 :], "split": replace_labels(new[:10], ["left", "right"] * 5)}
    for name, table in tables.items():
        pq.write_table(table, f"{name}.parquet")
    run_cli("learn", "model", "first.parquet", "--trust-labels")
    run_cli("learn", "other", "other.parquet", "--trust-labels", "--features-from", "model")


def measure_call(function: Callable[[], object], pid: int) -> Metrics:
    """Return the wall time of `function`, and the peak memory of the process `pid` during it."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
    return {"seconds": measure_seconds(function), "megabytes": read_peak_megabytes(pid)}


def measure_cli_commands() -> Metrics:
    return {name: measure_cli(*command.arguments.split()) for name, command in COMMANDS.items()}


def run_python_commands() -> Metrics:
    learner = Learner.load("model")
    learner.predict("tenth.parquet")  # loads the backbone
    return {name: measure_call(partial(command.call, learner), os.getpid()) for name, command in COMMANDS.items()}


def measure_python_commands() -> Metrics:
    """Run the calls in a new process, on a loaded model that is not saved."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(run_python_commands).result()


def encode_bodies(request: Request) -> list[str | None]:
    """Return one body, or several if the rows exceed the server's limit."""
    if not request.data_file:
        return [None if request.body is None else json.dumps(request.body)]
    rows = pq.read_table(request.data_file).to_pylist()
    for row in rows:
        if image := row.get("image"):
            row["image"] = base64.b64encode(image["bytes"]).decode()
    return [json.dumps({**(request.body or {}), "rows": part}) for part in batched(rows, CHUNK_SIZE)]


def measure_request(server: Server, request: Request) -> Metrics:
    bodies = encode_bodies(request)
    headers = {"Authorization": f"Bearer {server.token}", "Content-Type": "application/json"}

    def send_requests() -> None:
        with closing(HTTPConnection("localhost", server.port)) as connection:
            for body in bodies:
                connection.request("GET" if body is None else "POST", request.route, body, headers)
                response = connection.getresponse()
                content = response.read()
                assert response.status == 200, content

    return measure_call(send_requests, server.pid)


def measure_http_commands() -> Metrics:
    with start_server("model") as server:
        measure_request(server, Request("/predict", {}, "tenth.parquet"))
        requests = {name: command.request for name, command in COMMANDS.items() if command.request}
        return {name: measure_request(server, request) for name, request in requests.items()}


def measure_baseline(modality: str) -> Metrics:
    """Measure a program that stores all features, and refits a scikit-learn classifier to learn."""
    measure_operation = partial(measure_workload, "run_refit_operation", modality, "baseline.pickle", "tenth.parquet")
    measure_operation("learn", "first.parquet")
    return {
        name: measure_operation(operation, path)
        for operation in ("predict", "learn")
        for name, path in ((f"{operation}, one row", "one.parquet"), (operation, "new.parquet"))
    }


def measure_commands(modality: str, data_directory: Path) -> Metrics:
    """Return the metrics by row count, interface and command. Each interface starts from the same model."""
    interfaces = {
        "cli": measure_cli_commands,
        "python": measure_python_commands,
        "http": measure_http_commands,
        "baseline": partial(measure_baseline, modality),
    }
    metrics: Metrics = {}
    data_directory = data_directory.resolve()
    for row_count in (TYPICAL_ROW_COUNTS[modality], 10 * TYPICAL_ROW_COUNTS[modality]):
        with TemporaryDirectory() as directory, chdir(directory):
            (inputs := Path(directory, "inputs")).mkdir()
            with chdir(inputs):
                write_inputs(modality, data_directory, row_count)
            for name, measure in interfaces.items():
                with chdir(shutil.copytree(inputs, name)):
                    metrics.setdefault(str(row_count), {})[name] = measure()
    return metrics


if __name__ == "__main__":
    record_measurements(
        {f"commands_{modality}": partial(measure_commands, modality) for modality in TYPICAL_ROW_COUNTS}
    )
