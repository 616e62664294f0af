"""The time to learn one row and then predict it, and the size of a model, on 1,250 texts of Banking77."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
from harness import Metrics, record_measurements, run_cli
from serving import start_server

from lifelong import Learner

ROW_COUNT, UPDATE_COUNT = 1250, 100

type Row = dict[str, Any]


def create_model(data_directory: Path, output_directory: Path) -> list[Row]:
    """Save a model of `ROW_COUNT` texts, and return `UPDATE_COUNT` other rows."""
    rows = pd.read_parquet(data_directory / "banking77" / "train.parquet", columns=["text", "label"])
    rows, learner = rows.sample(ROW_COUNT + UPDATE_COUNT, random_state=0), Learner()
    learner.learn(rows[:ROW_COUNT])
    learner.save(output_directory)
    return rows[ROW_COUNT:].to_dict("records")


def time_updates(update: Callable[[Row], object], rows: list[Row]) -> Metrics:
    """Return wall times in seconds. The first update loads the backbone and factorizes, so it is reported apart."""
    durations = []
    for row in rows:
        start_time = time.perf_counter()
        update(row)
        durations.append(time.perf_counter() - start_time)
    return {"first": durations[0], "median": median(durations[1:]), "mean": mean(durations[1:])}


def measure_in_memory(data_directory: Path) -> Metrics:
    with TemporaryDirectory() as directory:
        rows, learner = create_model(data_directory, Path(directory)), Learner.load(directory)
        return time_updates(lambda row: (learner.learn([row]), learner.predict([row["text"]])), rows)


def measure_served(data_directory: Path) -> Metrics:
    """Time `/learn`, which responds once the model is saved, followed by `/predict`."""

    def post_update(row: Row) -> None:
        asyncio.run(server.post("/learn", iter([{"texts": [row["text"]], "labels": [row["label"]]}])))
        asyncio.run(server.post("/predict", iter([{"texts": [row["text"]]}])))

    with TemporaryDirectory() as directory:
        rows = create_model(data_directory, Path(directory))
        with start_server(directory) as server:
            return time_updates(post_update, rows)


def count_megabytes(directory: Path) -> float:
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file()) / 1e6


def measure_sizes(data_directory: Path) -> Metrics:
    """Return the megabytes of one version, of its inference-only export, and of a full default history."""
    with TemporaryDirectory() as directory:
        model, export = Path(directory, "model"), Path(directory, "export")
        rows = create_model(data_directory, model)
        run_cli("export", model, "--inference-only", "--output", export)
        sizes = {"one_version": count_megabytes(model), "inference_only": count_megabytes(export)}
        for row in rows[:4]:
            with Learner.editing(model) as learner:
                learner.learn([row])
        return sizes | {"history": count_megabytes(model)}


if __name__ == "__main__":
    record_measurements(
        {"update_in_memory": measure_in_memory, "update_served": measure_served, "model_size": measure_sizes}
    )
