"""Comparisons of methods through `compare_methods` and `lifelong bench`."""

import json

import pytest

from lifelong.bench.compare import compare_methods
from lifelong.errors import ConfigError
from tests.support import make_blobs, write_csv

SMALL_SETTINGS = {"features": 256, "width": 64}


def test_compare_methods_digits_baselines_reach_expected_accuracy():
    names = ["driftnet", "finetune", "stable", "er", "gen", "joint", "limits"]
    results = {
        result["method"]: result for result in compare_methods("digits", names, budget="smoke", settings=SMALL_SETTINGS)
    }
    accuracy = {name: result["accuracy"] for name, result in results.items()}
    assert accuracy["finetune"] < 0.3 and accuracy["stable"] < 0.6
    assert min(accuracy[name] for name in ("driftnet", "er", "gen", "joint")) > 0.85
    assert accuracy["limits"] > 0.97
    assert results["finetune"]["bwt"] < -0.7
    assert [name for name in names if results[name]["protocol"] != "per-example"] == ["limits"]
    assert results["driftnet"]["ari"] == 1 and results["driftnet"]["retrieval"] > 0.9


def test_compare_methods_task_scenario_reports_task_known_protocol():
    names = ["finetune", "analytic"]
    for result in compare_methods("digits", names, scenario="task", budget="smoke", settings=SMALL_SETTINGS):
        assert result["protocol"] == "task-known"
        assert result["accuracy"] > 0.85


def test_compare_methods_regression_is_solved_by_driftnet_and_not_by_stable(monkeypatch):
    monkeypatch.setenv("LIFELONG_DEVICE", "cpu")  # the variance router's loss varies widely with the generator
    settings = {"epochs": 8, "burn_in": 0.6}
    driftnet, stable = compare_methods("regression", ["driftnet", "stable"], budget="smoke", settings=settings)
    assert driftnet["loss"] < 0.03 and stable["loss"] > 2
    assert driftnet["ari"] == 1
    losses = {(entry["router"], entry["pool"]): entry["loss"] for entry in driftnet["routers"]}
    assert losses["variance", 1] > losses["variance", 16] and losses["variance", 1] > 10 * losses["evidence", 1]


@pytest.mark.parametrize(
    ("arguments", "parameter"), [({"rows": [5]}, "rows"), ({"pool": 16}, "pool"), ({"tasks": [11]}, "tasks")]
)
def test_compare_methods_invalid_argument_raises_config_error(arguments, parameter):
    with pytest.raises(ConfigError) as raised:
        compare_methods("digits", ["analytic"], **arguments)
    assert raised.value.parameter == parameter


@pytest.mark.parametrize("has_cache_variable", [False, True])
def test_compare_methods_caches_features_in_output_unless_variable_is_set(
    has_cache_variable, text_backbone, tmp_path, monkeypatch
):
    if has_cache_variable:
        monkeypatch.setenv("LIFELONG_CACHE", str(tmp_path / "cache"))
    for split in ("train", "test"):
        write_csv(tmp_path / f"{split}.csv", [("rain sun", "weather"), ("soup rice", "food")], ("text", "label"))
    options = {"backbone": str(text_backbone), "settings": {"features": 32}, "output": tmp_path / "run"}
    compare_methods(str(tmp_path), ["analytic"], **options)
    expected_directory = tmp_path / ("cache" if has_cache_variable else "run/features")
    assert {path.parent for path in tmp_path.rglob("*.sqlite")} == {expected_directory}


def test_bench_directory_with_uneven_tasks_averages_seeds_and_rejects_changed_runs(cli, tmp_path):
    for seed, split in enumerate(("train", "test")):
        write_csv(tmp_path / f"{split}.csv", make_blobs(*"abcdef", seed=seed), ("x", "y", "kind"))
    command = ["bench", ".", "--tasks", "3,1,2", "--label", "kind", "--seeds", 2]
    command += ["--set", "features=64", "--output", "run"]
    (result,) = json.loads(cli(*command, "--json").stdout)
    assert result["rows"] == [[75, 75], [25, 25], [50, 50]]
    assert result["matrix"] == [[1, None, None], [1, 1, None], [1, 1, 1]]
    assert result["versions"]["torch"] and result["hardware"]["threads"] and not result["pretrained"]
    assert "100.00 ± 0.00" in cli(*command).stdout
    assert "other settings" in cli(*command, "--scenario", "task", exit_code=2).stderr
    write_csv(tmp_path / "train.csv", make_blobs(*"abcdef", seed=9), ("x", "y", "kind"))
    assert "other settings or data" in cli(*command, exit_code=2).stderr
    message = cli("bench", ".", "--tasks", 7, "--label", "kind", exit_code=2).stderr
    assert "--tasks must be positive and need at most the 6 labels of the data, got 7" in message


def test_bench_image_benchmark_trains_from_scratch(cli, shared_data_directory):
    command = ["bench", "cifar10", "--data-dir", shared_data_directory]
    (result,) = json.loads(cli(*command, "--budget", "smoke", "--rows", "200,100", "--json").stdout)
    assert (result["method"], result["pretrained"], len(result["matrix"])) == ("driftnet", False, 5)
    assert "Pass a pretrained model as --backbone" in cli(*command, "--method", "analytic", exit_code=2).stderr
