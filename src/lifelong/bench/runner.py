"""A run of one method on a benchmark with one seed. An interrupted run resumes from its directory."""

import json
import platform
import time
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, cast
from urllib.parse import quote

import numpy as np
import torch

from lifelong import progress
from lifelong.analysis import continual
from lifelong.analysis.generation import GenerationMetrics
from lifelong.bench.benchmarks import Benchmark, select_rows
from lifelong.bench.records import RUN_FILE, Environment, RouterResult, RunMetrics, RunPlan, RunRecord, SweepPoint
from lifelong.bench.studies import TrainingRecorder, analyze_knowledge_base
from lifelong.data.schema import ProblemType
from lifelong.data.source import count_rows
from lifelong.errors import ConfigError
from lifelong.learner import Learner
from lifelong.methods import load_method
from lifelong.methods.base import TaskUsage
from lifelong.methods.protocols import SupportsExpertGroups
from lifelong.runtime.device import Runtime, cpu_supports
from lifelong.settings import Settings
from lifelong.storage.atomic import write_atomically
from lifelong.storage.directory import ModelDirectory

_PAPER_POOL_SIZE = 16
# The processor extensions that change a timing severalfold.
_SPEED_EXTENSIONS = ("avx2", "avx512_f", "avx_vnni", "avx512_vnni", "avx512_bf16", "amx_bf16", "amx_int8", "neon")


@dataclass(frozen=True, kw_only=True)
class Run:
    """The configuration of a run. The field names are keys of `RunPlan`."""

    method: str
    backbone: str | None
    tune: str | None
    settings: Settings
    seed: int
    budget: str
    scenario: str
    pool: int
    sweep: SweepPoint

    @property
    def name(self) -> str:
        sweep_parts = (quote(f"{key}={value}", safe="=") for key, value in self.sweep.items())
        return "-".join([self.method, *sweep_parts, f"seed{self.seed}"])

    @property
    def has_task_names(self) -> bool:
        """Whether the method receives task names. In the task scenario, other methods' outputs are masked instead."""
        usage = load_method(self.method).tags.task_usage
        return usage is TaskUsage.REQUIRED or (self.scenario == "task" and usage is not TaskUsage.UNUSED)

    @property
    def protocol(self) -> str:
        if self.has_task_names or self.scenario == "task":
            return "task-known"
        return "pooled" if self.pool > 1 else "per-example"


class TaskScore(NamedTuple):
    value: float  # accuracy, loss or perplexity
    retrieval_accuracy: float


def describe_environment(runtime: Runtime) -> Environment:
    """Return the package versions and the hardware, which a result depends on."""
    versions = {name: version(name) for name in ("lifelong", "torch", "transformers", "numpy")}
    return {
        "versions": versions | {"python": platform.python_version()},
        "hardware": {
            "processor": torch.cpu.get_capabilities().get("cpu_name"),
            "extensions": " ".join(filter(cpu_supports, _SPEED_EXTENSIONS)),
            "threads": torch.get_num_threads(),
            "gpu": torch.cuda.get_device_name(runtime.device) if runtime.device.type == "cuda" else None,
        },
    }


def score_task(learner: Learner, benchmark: Benchmark, task_index: int, run: Run) -> TaskScore:
    """Evaluate `learner` on the test rows of one task."""
    task, target_column = benchmark.tasks[task_index], benchmark.target_column
    test, task_name = task.test, task_index if run.has_task_names else None
    if run.pool > 1:  # files are often sorted by label, and a pool with a single label would leak it
        test = select_rows(test, np.random.default_rng(0).permutation(count_rows(test)))
    if benchmark.is_generation:  # each skill is named after its task index, and identifies its group
        metrics = cast(GenerationMetrics, learner.evaluate(test, write=False, pool=run.pool, task=task_name))
        return TaskScore(metrics["perplexity"], metrics["knowledge"].get(str(task_index), 0.0))
    chunks = list(learner.predictions(test, pool=run.pool, task=task_name))
    values = np.concatenate([chunk.values for chunk in chunks])
    group_indices = np.concatenate([chunk.groups for chunk in chunks]).tolist()
    group_tasks = learner.get_model().method.get_group_increments()
    retrieval_accuracy = continual.compute_retrieval_accuracy(group_tasks, group_indices, task_index)
    if benchmark.problem_type is ProblemType.REGRESSION:
        return TaskScore(float(np.mean((values[:, 0] - np.array(test[target_column], float)) ** 2)), retrieval_accuracy)
    classes = np.array(list(map(str, learner.classes_)))
    if run.scenario == "task":
        values = np.where(np.isin(classes, list(map(str, task.train[target_column]))), values, -1)
    is_correct = classes[values.argmax(1)] == np.array(list(map(str, test[target_column])))
    return TaskScore(float(is_correct.mean()), retrieval_accuracy)


def _score_tasks(learner: Learner, benchmark: Benchmark, run: Run, task_count: int) -> tuple[list[float], RunMetrics]:
    """Return the scores of the first `task_count` tasks, and the mean retrieval accuracy if the method routes rows."""
    scores = [score_task(learner, benchmark, index, run) for index in range(task_count)]
    metrics = RunMetrics()
    if not run.has_task_names and learner.get_model().method.get_group_increments():
        metrics["retrieval"] = float(np.mean([score.retrieval_accuracy for score in scores]))
    return [score.value for score in scores], metrics


def _compare_routers(learner: Learner, benchmark: Benchmark, run: Run) -> list[RouterResult]:
    """Evaluate the final model with every router, both per example and pooled as in the paper."""
    results, routers = [], ["evidence", "variance"]
    if benchmark.problem_type is not ProblemType.REGRESSION:
        routers += ["hard", "entropy"]
    for router, pool_size in product(routers, (1, _PAPER_POOL_SIZE)):
        learner.configure(router=router)
        scores, metrics = _score_tasks(learner, benchmark, replace(run, pool=pool_size), len(benchmark.tasks))
        result = {"router": router, "pool": pool_size, benchmark.score_name: float(np.mean(scores)), **metrics}
        results.append(cast(RouterResult, result))
    return results


def _open_record(benchmark: Benchmark, run: Run, directory: Path, runtime: Runtime) -> RunRecord:
    """Return the record of the run to resume in `directory`, or an empty one."""
    row_counts = [[count_rows(task.train), count_rows(task.test)] for task in benchmark.tasks]
    data = {"benchmark": benchmark.name, "rows": row_counts, "data": benchmark.compute_digest()}
    plan, path = cast(RunPlan, asdict(run) | data), directory / RUN_FILE
    if not (path.exists() and ModelDirectory(directory / "model").has_model()):
        return {"plan": plan, "matrix": [], "training": {}, "seconds": 0.0, **describe_environment(runtime)}
    record: RunRecord = json.loads(path.read_bytes())
    # A record from another release can list settings that have no effect on the method.
    specs = load_method(run.method).get_setting_specs()
    settings = {name: value for name, value in record["plan"]["settings"].items() if name in specs}
    if record["plan"] | {"settings": settings} != plan:
        raise ConfigError(f"{directory} holds a run with other settings or data. Pass another `output`.")
    return record


def _learn_task(learner: Learner, benchmark: Benchmark, task_index: int, run: Run, record: RunRecord) -> None:
    task = benchmark.tasks[task_index]
    task_name = task_index if run.has_task_names or benchmark.is_generation else None
    recorder = TrainingRecorder(learner, task.test)
    target: dict[str, Any] = {benchmark.problem_type.keyword: benchmark.target_column}
    learner.learn(task.train, task=task_name, again=True, trust_labels=True, callbacks=[recorder], **target)
    record["training"][str(task_index)] = recorder.build_study()


def _record_scores(learner: Learner, benchmark: Benchmark, run: Run, record: RunRecord) -> None:
    """Append the next row of the score matrix, and update the entries that describe the model."""
    learned_count, model, info = len(record["matrix"]) + 1, learner.get_model(), learner.info()
    scores, metrics = _score_tasks(learner, benchmark, run, learned_count)
    record["matrix"].append([*scores, *[None] * (len(benchmark.tasks) - learned_count)])
    if "retrieval" in metrics:
        record["retrieval"] = metrics["retrieval"]
    record["backbone"], record["settings"] = info["backbone"], info["settings"]
    record["pretrained"] = bool(model.require_encoder().pretrained)


def execute_run(benchmark: Benchmark, run: Run, directory: Path, compare_routers: bool, runtime: Runtime) -> RunRecord:
    """Learn and evaluate the tasks in order, saving the model and the record in `directory` after each."""
    record, model_path = _open_record(benchmark, run, directory, runtime), directory / "model"
    resources: dict[str, Any] = {"device": runtime.device, "cache_directory": runtime.cache_directory}
    keywords: dict[str, Any] = resources | run.settings | {"keep_versions": 1}
    create_learner = partial(Learner, run.method, backbone=run.backbone, tune=run.tune, seed=run.seed, **keywords)
    load_learner = partial(Learner.load, model_path, **resources)
    method_type, task_count, matrix = load_method(run.method), len(benchmark.tasks), record["matrix"]
    has_expert_groups = isinstance(method_type.create({}), SupportsExpertGroups)

    def save_record() -> None:
        directory.mkdir(parents=True, exist_ok=True)
        write_atomically(directory / RUN_FILE, json.dumps(record, indent=1).encode())

    save_record()
    with progress.open_bar(f"{run.method}, seed {run.seed}", task_count) as advance:
        advance(len(matrix))
        for task_index in range(len(matrix), task_count):
            start_time = time.perf_counter()
            with Learner.editing(model_path, new=create_learner, **resources) as learner:
                if len(learner.info()["history"]) == task_index:  # otherwise only the evaluation was interrupted
                    _learn_task(learner, benchmark, task_index, run, record)
            _record_scores(learner, benchmark, run, record)
            record["seconds"] += time.perf_counter() - start_time
            if has_expert_groups:
                record["ari"] = continual.compute_adjusted_rand_index(learner.get_model().method.get_group_increments())
            save_record()
            advance(1)
    if run.has_task_names and method_type.tags.task_usage is TaskUsage.ROUTED and "without_task_names" not in record:
        scores, _ = _score_tasks(load_learner(), benchmark, replace(run, scenario="class", pool=1), task_count)
        record["without_task_names"] = float(np.mean(scores))
        save_record()
    if compare_routers and "router" in record["settings"] and "routers" not in record:
        record["routers"] = _compare_routers(load_learner(), benchmark, run)
        save_record()
    if has_expert_groups and run.seed == 0 and "knowledge" not in record:
        with runtime.activate():
            record["knowledge"] = analyze_knowledge_base(load_learner().get_model(), benchmark)
        save_record()
    if drift_rates := [study["drift"]["rate"] for study in record["training"].values() if "drift" in study]:
        record["drift_rate"] = float(np.mean(drift_rates))
    if benchmark.is_generation:
        record["first_task_rise"] = cast(float, matrix[-1][0]) / cast(float, matrix[0][0]) - 1
    record[benchmark.score_name] = continual.compute_average_accuracy(matrix)
    record["bwt"] = continual.compute_backward_transfer(matrix)
    return record
