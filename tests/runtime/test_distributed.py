"""Data-parallel training in two processes, against training in one."""

import json
import os
import runpy
import socket
import sys

import numpy as np
import pytest
import torch

from lifelong import Learner
from lifelong.training.trainer import Trainer
from tests.processes import ForkedProcess
from tests.support import make_sentences

TRAINING_SCRIPT = """
import json, sys
from lifelong import Learner, data_parallel
from lifelong.training.trainer import Trainer

output_directory, jobs = sys.argv[1], json.load(open(sys.argv[2]))
row_counts, compute_gradient = [], Trainer.compute_gradient

def compute_gradient_and_count_rows(self, loss_function, batch):
    return compute_gradient(self, lambda shard: row_counts.append(len(shard.y)) or loss_function(shard), batch)

Trainer.compute_gradient = compute_gradient_and_count_rows
with data_parallel() as is_first_process:
    for name, (options, increments) in jobs.items():
        for increment in increments:
            with Learner.editing(f"{output_directory}/{name}", new=lambda: Learner(**options)) as learner:
                learner.learn(*increment)
if is_first_process:
    print(sum(row_counts))
"""


def test_data_parallel_with_two_processes_matches_single_process(
    digits, language_models, tmp_path, monkeypatch, capsys
):
    settings = {"optimiser": "sgd", "rate": 0.05, "epochs": 4, "precision": "float32", "features": 64}
    tables = [[values.tolist() for values in digits.get_train(*labels)] for labels in ((0, 1, 2), (3, 4))]
    texts = [make_sentences("weather", "food")]
    jobs = {
        "driftnet": (settings | {"method": "driftnet", "backbone": "mlp", "width": 16, "gradient_noise": 0.01}, tables),
        "lora": (settings | {"tune": "lora", "backbone": str(language_models["gpt2"])}, texts),
        "lrfr": (settings | {"method": "lrfr", "backbone": "mlp", "width": 32, "epochs": 10}, tables),
    }
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    (tmp_path / "train.py").write_text(TRAINING_SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as server:
        rendezvous = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(server.getsockname()[1]),
            "WORLD_SIZE": "2",
            "GLOO_SOCKET_IFNAME": "lo",
        }

    monkeypatch.setenv("LIFELONG_DEVICE", "cpu")  # on CUDA, each process needs its own GPU

    def get_arguments(directory_name):
        return [str(tmp_path / name) for name in ("train.py", directory_name, "jobs.json")]

    def start_rank(rank):
        environment = os.environ | rendezvous | {"RANK": rank, "LOCAL_RANK": rank}
        return ForkedProcess(TRAINING_SCRIPT, *get_arguments("parallel")[1:], env=environment)

    monkeypatch.setattr(sys, "argv", get_arguments("single"))
    monkeypatch.setattr(Trainer, "compute_gradient", Trainer.compute_gradient)  # restores what the script replaces
    runpy.run_path(sys.argv[0])
    single_output = capsys.readouterr().out
    processes = [start_rank(rank) for rank in "01"]
    outputs = [process.communicate() for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    assert int(outputs[0][0].split()[-1]) == pytest.approx(int(single_output) / 2, rel=0.05)
    single, parallel = (
        {name: Learner.load(tmp_path / directory_name / name) for name in jobs}
        for directory_name in ("single", "parallel")
    )
    for name in ("driftnet", "lora"):
        actual, expected = (learners[name].get_model().method.take_snapshot() for learners in (parallel, single))
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    # Batch normalization uses the statistics of each shard, so LRFR's weights differ. Its predictions must agree.
    x = digits.get_test(*range(5))[0]
    assert np.mean(np.equal(single["lrfr"].predict(x), parallel["lrfr"].predict(x))) > 0.97
