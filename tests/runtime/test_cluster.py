"""Work on a local Ray instance, against the same work in one process."""

import os
import signal

import pytest

from lifelong import ConfigError, Learner, on_ray
from lifelong.bench.compare import compare_methods
from lifelong.core import merging
from lifelong.runtime.cluster import active_cluster
from lifelong.storage.archive import serialize_tree
from tests.support import make_blobs, write_csv


def create_crashing_task(marker_path):
    """Return a shard task whose first attempt kills its own worker, after the computation."""

    def learn_shard(*arguments):
        from lifelong.core.merging import _learn_shard

        result = _learn_shard(*arguments)
        if not marker_path.exists():
            marker_path.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    return learn_shard


def test_on_ray_with_worker_crash_matches_local_results(cli, tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    (tmp_path / "shards").mkdir()
    for index, labels in enumerate(("ab", "bc", "d")):
        write_csv(tmp_path / "shards" / f"{index}.csv", make_blobs(*labels, row_count=300, seed=index))
    cli("learn", "local", "shards", "--set", "features=128")
    options = {"seeds": 2, "sweep": {"features": [64, 128]}, "tasks": [2], "settings": {"epochs": 2, "width": 16}}
    local_results = compare_methods("digits", ["driftnet"], **options)
    with on_ray():
        import ray

        assert ray.nodes()[0]["NodeManagerAddress"] == "127.0.0.1"
        monkeypatch.setattr(merging, "_learn_shard", create_crashing_task(tmp_path / "crashed"))
        cli("learn", "remote", "shards", "--set", "features=128", "--ray")
        remote_results = compare_methods("digits", ["driftnet"], **options)
        with pytest.raises(ConfigError, match='such as "analytic", got "driftnet"'):
            Learner("driftnet").learn(tmp_path / "shards")
    assert (tmp_path / "crashed").exists()
    assert active_cluster.get() is None
    local, remote = Learner.load("local"), Learner.load("remote")
    assert remote.info()["counts"] == {"a": 300, "b": 600, "c": 300, "d": 300}
    states = [learner.get_model().state_dict() for learner in (local, remote)]
    for state in states:  # each worker calibrates on its own shard
        head = state["method_state"]["head"]
        assert head.pop("records")["columns"]
        assert head["solution"].pop("calibration")
    assert serialize_tree(states[0]) == serialize_tree(states[1])
    assert [result["matrix"] for result in remote_results] == [result["matrix"] for result in local_results]
    assert local_results[0]["matrix"] != local_results[1]["matrix"]
