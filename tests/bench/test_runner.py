"""Resuming interrupted runs. Never change saved/bench1, which a release with model format 1 wrote."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from lifelong import Learner
from lifelong.bench.compare import compare_methods
from tests.processes import fork_cli
from tests.support import build_kill_prelude

SAVED_RUNS = Path(__file__).parents[1] / "saved" / "bench1"
SAVED_RUN_ARGUMENTS = {
    "budget": "smoke",
    "tasks": [2],
    "rows": (600, 100),
    "backbone": "mlp",
    "routers": True,
    "settings": {"features": 32, "width": 16, "batch_size": 16},
}


def read_json(path):
    return json.loads(path.read_bytes())


def test_bench_killed_during_task_resumes_to_identical_model(cli, tmp_path):
    command = ["bench", "digits", "--method", "driftnet", "--budget", "smoke", "--json"]
    command += ["--set", "features=64", "--set", "gradient_noise=0.1", "--rows", "400,100"]
    environment = os.environ | {"LIFELONG_CHECKPOINT_SECONDS": "0"}
    prelude = build_kill_prelude("increment_index", 1)
    process = fork_cli(*command, "--output", tmp_path / "resumed", prelude=prelude, env=environment)
    _, stderr = process.communicate()
    assert process.returncode == -signal.SIGKILL, stderr
    resumed, uninterrupted = cli(*command, "--output", "resumed"), cli(*command, "--output", "uninterrupted")
    assert "Resuming from the last checkpoint" in resumed.stderr
    assert json.loads(resumed.stdout)[0]["matrix"] == json.loads(uninterrupted.stdout)[0]["matrix"]
    manifests = [
        read_json(tmp_path / name / "driftnet-seed0/model/lifelong.json") for name in ("resumed", "uninterrupted")
    ]
    assert manifests[0]["files"] == manifests[1]["files"]


def test_compare_methods_stopped_format1_run_resumes_with_same_keys_and_scores(tmp_path, monkeypatch):
    monkeypatch.setenv("LIFELONG_DEVICE", "cpu")  # the device of the saved run
    output, finished = shutil.copytree(SAVED_RUNS / "stopped", tmp_path / "run"), SAVED_RUNS / "finished"
    learn, learned_methods = Learner.learn, []

    def record_learn(learner, *arguments, **options):
        learned_methods.append(learner.info()["method"])
        return learn(learner, *arguments, **options)

    monkeypatch.setattr(Learner, "learn", record_learn)
    results = compare_methods("digits", ["driftnet", "lrfr"], output=output, **SAVED_RUN_ARGUMENTS)
    assert learned_methods == ["driftnet", "lrfr"]  # only the second task of each
    for result, expected in zip(results, read_json(finished / "results.json"), strict=True):
        assert result.keys() == expected.keys()
        assert result["matrix"][0] == expected["matrix"][0]
        assert result["matrix"][1] == pytest.approx(expected["matrix"][1], abs=0.05)  # rounding depends on the CPU
        record_path = f"{result['method']}-seed0/run.json"
        assert read_json(output / record_path).keys() == read_json(finished / record_path).keys()
    for study, expected in zip(read_json(output / "studies.json"), read_json(finished / "studies.json"), strict=True):
        assert study["knowledge"].keys() == expected["knowledge"].keys()
        assert study["training"]["1"].keys() == expected["training"]["1"].keys()
