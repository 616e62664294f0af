"""Timings, each with a baseline from the same run. Run it on an idle machine."""

import time
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import Metrics, concatenate_splits, measure_cli, measure_seconds, record_measurements

from lifelong import Learner
from lifelong.analysis import compute_adjusted_rand_index
from lifelong.bench.benchmarks import load_benchmark, select_rows, subsample_benchmark
from lifelong.bench.downloads import read_split
from lifelong.data.source import Chunk
from lifelong.settings import SettingValue


def measure_overhead(data_directory: Path) -> Metrics:
    """Time learning and predicting Banking77 in a warm process, against only encoding its texts."""
    train, test = (read_split(data_directory / "banking77", split) for split in ("train", "test"))
    warm_learner = Learner()
    warm_learner.learn(train["text"][::50], train["label"][::50])
    warm_learner.predict(test["text"][:100])

    def learn_and_predict() -> None:
        learner = Learner()
        learner.learn(train)
        learner.predict(test)

    embedder = warm_learner.get_model().encoder.embedder
    encode_seconds = measure_seconds(partial(embedder.embed, train["text"] + test["text"]), 2)
    total_seconds = measure_seconds(learn_and_predict, 2)
    ratio = total_seconds / encode_seconds
    return {"encoding": encode_seconds, "learning_and_predicting": total_seconds, "ratio": ratio}


def measure_increment_growth(data_directory: Path) -> Metrics:
    """Time loading, learning a new label of 100 texts, solving and saving, at the 5th, 15th and 100th increments."""
    train = read_split(data_directory / "clinc150", "train")
    labels = np.array(train["label"])
    increments = [select_rows(train, np.flatnonzero(labels == label)) for label in np.unique(labels)]
    with TemporaryDirectory() as model:

        def update_model(*new_increments: Chunk) -> None:
            with Learner.editing(model, new=Learner) as learner:
                for increment in new_increments:
                    learner.learn(increment)

        metrics, learned_count = {}, 0
        for name, ordinal in {"fifth": 5, "fifteenth": 15, "hundredth": 100}.items():
            update_model(*increments[learned_count : ordinal - 2])
            timed_increments = increments[ordinal - 2 : ordinal + 1]  # this increment and its two neighbors
            metrics[name] = median(measure_seconds(partial(update_model, increment)) for increment in timed_increments)
            learned_count = ordinal + 1
    return metrics


def measure_group_scaling(data_directory: Path) -> Metrics:
    """Time DriftNet with heads on CLINC150's test rows, with 5 groups and with 50."""
    metrics, test = {}, read_split(data_directory / "clinc150", "test")
    for task_count in (5, 50):
        learner = Learner("driftnet", epochs=10)
        for task in load_benchmark("clinc150", [task_count], data_directory, 0).tasks:
            learner.learn(task.train)
        model = learner.get_model()
        with model.runtime.activate():
            x = model.encoder.embedder.embed(test["text"])
            metrics[f"after_encoding_{task_count}"] = measure_seconds(partial(model.method.predict, x, 0, 1), 3)
        metrics[f"whole_{task_count}"] = measure_seconds(partial(learner.predict, test))
        metrics[f"ari_{task_count}"] = compute_adjusted_rand_index(model.method.get_group_increments())
    return metrics | {"ratio": metrics["whole_50"] / metrics["whole_5"]}


def measure_network_routing(data_directory: Path) -> Metrics:
    """Time 10 groups of 10 networks on CIFAR-100, with the evidence router and with every minimum run once."""
    tasks = subsample_benchmark(load_benchmark("cifar100", [], data_directory, 0), 10_000, 1000).tasks
    learner = Learner("driftnet", backbone="cnn", width=32, epochs=6, minima=10, burn_in=0.6)
    for task in tasks:
        learner.learn(task.train)
    test = concatenate_splits([task.test for task in tasks], "image", "label")
    predict = partial(learner.predict, {"image": test["image"]})
    routed_seconds = measure_seconds(predict, 2)
    accuracies = {}
    for voter_count in (3, 10):
        learner.configure(voters=voter_count)
        accuracies[f"accuracy_with_{voter_count}_voters"] = learner.evaluate(test)["accuracy"]
    learner.configure(router="variance")
    exhaustive_seconds = measure_seconds(predict)
    return {
        "minima": sum(learner.info()["groups"]),
        "evidence": routed_seconds,
        "every_minimum": exhaustive_seconds,
        "ratio": exhaustive_seconds / routed_seconds,
    } | accuracies


def measure_lrfr_step(data_directory: Path) -> Metrics:
    """Time a step of the second task on ResNet-18 at batch size 32, with and without the default optimizations."""
    first_task, second_task, *_ = subsample_benchmark(load_benchmark("cifar100", [], data_directory, 0), 1920, 10).tasks

    def measure_step_seconds(**settings: SettingValue) -> float:
        learner = Learner("lrfr", backbone="resnet18", epochs=1, batch_size=32, rotations=False, **settings)
        learner.learn(first_task.train)
        learner.get_model().method.record_inputs = lambda network: None  # it is slow, and follows the timed steps
        step_times = []
        learner.learn(second_task.train, callbacks=[lambda context, loss: step_times.append(time.perf_counter())])
        return float(np.median(np.diff(step_times)))

    optimized_seconds = measure_step_seconds()
    baseline_seconds = measure_step_seconds(compact=False, thin=False, precision="float32")
    return {"fast": optimized_seconds, "plain": baseline_seconds, "ratio": baseline_seconds / optimized_seconds}


def measure_adapter_scaling(data_directory: Path) -> Metrics:
    """Measure MiniLM with LoRA on the four text datasets: 4 groups of 20 minima, against a model with one minimum."""
    tasks = subsample_benchmark(load_benchmark("text4", [], data_directory, 0), 2560, 240).tasks
    test = concatenate_splits([task.test for task in tasks], "text", "label")
    options = {"tune": "lora", "max_tokens": 24, "epochs": 2, "reservoir_rows": 24}
    learner, single_adapter_learner = Learner(minima=20, cap=20, **options), Learner(minima=1, **options)
    for task in tasks:
        learner.learn(task.train)
    single_adapter_learner.learn(tasks[0].test)
    metrics: Metrics = {"groups": learner.info()["groups"]}
    with TemporaryDirectory() as directory:
        pq.write_table(pa.table(test), test_path := Path(directory, "test.parquet"))
        for name, measured_learner in {"all": learner, "one": single_adapter_learner}.items():
            measured_learner.save(model := Path(directory, name))
            metrics[f"megabytes_{name}"] = measure_cli("predict", model, test_path)["megabytes"]
    for name, settings in {"default": {}, "whole_group": {"voters": 20}, "every": {"router": "variance"}}.items():
        learner.configure(**settings)
        start_time = time.perf_counter()
        metrics[name] = {"accuracy": learner.evaluate(test)["accuracy"], "seconds": time.perf_counter() - start_time}
    return metrics


if __name__ == "__main__":
    record_measurements(
        {
            "overhead": measure_overhead,
            "growth": measure_increment_growth,
            "many_groups": measure_group_scaling,
            "whole_networks": measure_network_routing,
            "lrfr_step": measure_lrfr_step,
            "many_adapters": measure_adapter_scaling,
        }
    )
