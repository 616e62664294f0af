"""A comparison of several methods, averaged over seeds."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import product, starmap
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import numpy as np

from lifelong.analysis.continual import compute_standard_error
from lifelong.bench import sweeps
from lifelong.bench.benchmarks import Benchmark, load_benchmark, subsample_benchmark
from lifelong.bench.recipes import BUDGETS, build_recipe
from lifelong.bench.records import RESULTS_FILE, STUDIES_FILE, Result, RunMetrics, RunRecord, Study
from lifelong.bench.runner import Run, execute_run
from lifelong.errors import ConfigError, format_names, get_choice
from lifelong.methods import load_method
from lifelong.networks.architectures import ARCHITECTURES
from lifelong.runtime.cluster import active_cluster
from lifelong.runtime.device import Runtime
from lifelong.storage.atomic import write_atomically

_METRIC_NAMES = tuple(RunMetrics.__annotations__)


def resolve_run(benchmark: Benchmark, run: Run, overrides: Mapping[str, object]) -> Run:
    """Validate `run`, and complete its backbone, tuning mode and settings from the recipe and `overrides`."""
    method, method_type = run.method, load_method(run.method)
    tags, specs = method_type.tags, method_type.get_setting_specs()
    is_pretrained = (run.backbone is not None and run.backbone not in ARCHITECTURES) or run.tune in ("head", "lora")
    if benchmark.has_images and not (is_pretrained or tags.is_trainable):
        raise ConfigError(
            f"Image benchmarks train from scratch, which {method} cannot do. Pass a pretrained model as `backbone`."
        )
    if benchmark.name == "regression" and not tags.is_trainable:
        raise ConfigError(f"The regression benchmark trains a linear network, which {method} cannot do.")
    if run.pool > 1 and not tags.supports_pooling:
        raise ConfigError(f"The {method} method selects no group, so `pool` must be 1, got {run.pool}.")
    recipe: dict[str, Any] = {**build_recipe(benchmark, method, run.budget, run.tune, is_pretrained), **overrides}
    if run.backbone and run.backbone != recipe.get("backbone") and "width" not in overrides and run.budget != "smoke":
        recipe.pop("width", None)  # it was tuned for the recipe's backbone
    return replace(
        run,
        backbone=run.backbone or recipe.get("backbone"),
        tune=run.tune or recipe.get("tune"),
        settings=method_type.validate_settings({name: value for name, value in recipe.items() if name in specs}),
    )


def _collect_metrics(records: Sequence[Mapping[str, Any]]) -> dict[str, list[float]]:
    """Return the values of each metric that all `records` have."""
    return {
        name: [record[name] for record in records]
        for name in _METRIC_NAMES
        if all(record.get(name) is not None for record in records)
    }


def _compute_means(metrics: Mapping[str, list[float]]) -> dict[str, float]:
    return {name: float(np.mean(values)) for name, values in metrics.items()}


def _summarize_seeds(records: list[RunRecord], protocol: str) -> Result:
    first, plan, metrics = records[0], records[0]["plan"], _collect_metrics(records)
    matrix = np.array([record["matrix"] for record in records], dtype=float).mean(0)
    result = {
        "method": plan["method"],
        "protocol": protocol,
        "budget": plan["budget"],
        "seeds": len(records),
        "bwt": None,
        **{key: first.get(key) for key in ("backbone", "pretrained", "settings", "versions", "hardware")},
        **{key: plan.get(key) for key in ("benchmark", "rows", "pool", "sweep")},
        **_compute_means(metrics),
        "standard_error": {name: compute_standard_error(values) for name, values in metrics.items()},
        "by_seed": metrics,
        "matrix": [[None if np.isnan(score) else score for score in row] for row in matrix.tolist()],
    }
    if all("routers" in record for record in records):
        result["routers"] = [
            {**entries[0], **_compute_means(_collect_metrics(entries))}
            for entries in zip(*(record["routers"] for record in records), strict=True)
        ]
    return cast(Result, result)


def _execute_job(benchmark: Benchmark, run: Run, output: Path, compare_routers: bool) -> tuple[Run, RunRecord]:
    runtime = Runtime.resolve()  # in the process that runs the job, which may be a Ray worker
    runtime = replace(runtime, cache_directory=runtime.cache_directory or output / "features")
    return run, execute_run(benchmark, run, output / run.name, compare_routers, runtime)


def compare_methods(
    name: str,
    method_names: Sequence[str],
    *,
    tasks: Sequence[int] = (),
    scenario: str = "class",
    budget: str = "cpu",
    seeds: int = 1,
    pool: int = 1,
    routers: bool = False,
    backbone: str | None = None,
    tune: str | None = None,
    settings: Mapping[str, object] | None = None,
    data_dir: Path | None = None,
    output: Path | None = None,
    label: str | None = None,
    target: str | None = None,
    answer: str | None = None,
    rows: Sequence[int] = (),
    sweep: Mapping[str, Sequence[object]] | None = None,
) -> list[Result]:
    """Run each method on a benchmark, for every seed and sweep point.

    Args:
        name: A built-in benchmark, or a directory with train and test files.
        method_names: The methods to compare.
        tasks: One task count, or the label count of each task. The default depends on the benchmark.
        scenario: "class", or "task" if the task of each test row is known.
        budget: The training recipe: "smoke", "cpu", "gpu", "paper" or "released".
        seeds: The number of seeds, which start at 0.
        pool: The number of test rows that are routed together.
        routers: Whether to evaluate the final model with every router too.
        backbone: As for `Learner`. The default comes from the recipe.
        tune: As for `Learner`. The default comes from the recipe.
        settings: Overrides of the recipe. Each method receives those that it declares.
        data_dir: A directory with local copies of the built-in datasets. By default they are downloaded.
        output: The directory for models and records, from which an interrupted comparison resumes.
        label: The label column, if `name` is a directory.
        target: The regression target column, instead of `label`.
        answer: The column of texts to generate, instead of `label`.
        rows: The approximate numbers of training and test rows to sample. The default is all rows.
        sweep: The values to try for each of some settings, "pool" or "noise".

    Returns:
        What `lifelong bench --json` prints: the means over seeds for each method and sweep point.

    Raises:
        ConfigError: An argument is invalid, or `output` holds a run with other settings or data.
        DataError: The data cannot be read or split into tasks.
        ResourceError: A download failed, or memory ran out.
    """
    overrides, points = dict(settings or {}), sweeps.expand_sweep(sweep or {})
    get_choice("scenario", scenario, dict.fromkeys(("class", "task")))
    get_choice("budget", budget, dict.fromkeys(BUDGETS))
    if len(rows) not in (0, 2):
        raise ConfigError(f"`rows` must be two numbers, such as 2000,500, got {','.join(map(str, rows))}.")
    known_keys = {key for method in method_names for key in load_method(method).get_setting_specs()}
    if unknown_keys := (overrides | sweeps.get_point_settings(points[0])).keys() - known_keys:
        raise ConfigError(
            f"None of these methods has the setting {format_names(sorted(unknown_keys))}. "
            f"Their settings are {format_names(sorted(known_keys), 60)}."
        )

    def iterate_jobs(directory: Path) -> Iterator[tuple[Benchmark, Run, Path, bool]]:
        for seed in range(seeds):
            if seed == 0 or name == "regression":  # only the regression's data depends on the seed
                is_full_size = bool(rows) or budget == "paper"
                benchmark = load_benchmark(
                    name, tasks, data_dir, seed, label, target, answer, is_full_size=is_full_size
                )
                if rows or (budget == "smoke" and (benchmark.has_images or benchmark.has_text)):
                    benchmark = subsample_benchmark(benchmark, *rows or ((48, 24) if name == "skills" else (600, 300)))
            runs = []  # all are validated before the first one starts
            for method, point in product(dict.fromkeys(method_names), points):
                run = Run(
                    method=method,
                    backbone=backbone,
                    tune=tune,
                    settings={},
                    seed=seed,
                    budget=budget,
                    scenario=scenario,
                    pool=sweeps.get_pool_size(point, pool),
                    sweep=point,
                )
                runs.append(resolve_run(benchmark, run, overrides | sweeps.get_point_settings(point)))
            yield from ((benchmark, run, directory, routers or (name == "regression" and not sweep)) for run in runs)

    seed_records: dict[tuple[str, str], list[RunRecord]] = {}  # by the first seed's run name, and the protocol
    with nullcontext(output) if output else TemporaryDirectory() as path:
        directory, cluster = Path(path).resolve(), active_cluster.get()
        # Training with LoRA may need the memory of a whole GPU.
        share_gpus = tune != "lora" and not answer and name not in ("skills", "text4")
        map_jobs = partial(cluster.map, share_gpus=share_gpus) if cluster else starmap
        for run, record in map_jobs(_execute_job, iterate_jobs(directory)):
            seed_records.setdefault((replace(run, seed=0).name, run.protocol), []).append(record)
        results = [_summarize_seeds(records, protocol) for (_, protocol), records in seed_records.items()]
        studies = [
            Study(training=first["training"], knowledge=first.get("knowledge", {}))
            for first, *_ in seed_records.values()
        ]
        directory.mkdir(parents=True, exist_ok=True)
        write_atomically(directory / STUDIES_FILE, json.dumps(studies).encode())
        write_atomically(directory / RESULTS_FILE, json.dumps(results, indent=1).encode())
    return results
