"""The server as a subprocess that listens on the loopback interface."""

import base64
import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from lifelong import Learner
from tests.processes import fork_cli
from tests.serve.conftest import CAT_ROW, DOG_ROW, learn_labels
from tests.support import make_blobs, write_images

TOKEN = "a-token-of-sufficient-length"


@contextmanager
def start_server(model_path, *options, token=""):
    """Start `lifelong serve` on a free port, and yield a client for it."""
    process = fork_cli("serve", model_path, "--port", 0, *options, env=os.environ | {"LIFELONG_TOKEN": token})
    try:
        url_match = re.search(r"http://\S+", line := process.stderr.readline())
        assert url_match, line
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        with httpx.Client(base_url=url_match[0], headers=headers, timeout=60, trust_env=False) as client:
            yield client
    finally:
        process.terminate()
        assert "Traceback" not in process.communicate()[1]


def wait_for_label(client, label, timeout_seconds=20):
    deadline = time.monotonic() + timeout_seconds
    while label not in client.get("/info").json()["labels"]:
        assert time.monotonic() < deadline, f'The version with the label "{label}" was not loaded.'
        time.sleep(0.05)


def test_server_concurrent_model_updates_fail_no_request(model_path):
    stop_event = threading.Event()
    with start_server(model_path) as client, ThreadPoolExecutor(4) as executor:

        def predict_until_stopped(row):
            outcomes = set()
            while not stop_event.is_set():
                response = client.post("/predict", json={"rows": [row]})
                outcomes.add((response.status_code, response.json()["predictions"][0]["label"][0]))
            return outcomes

        futures = [executor.submit(predict_until_stopped, row) for row in (CAT_ROW, DOG_ROW, CAT_ROW, DOG_ROW)]
        try:
            for update_index in range(10):
                learn_labels(model_path, f"cat {update_index}")  # has the same distribution as "cat"
                wait_for_label(client, f"cat {update_index}")
        finally:
            stop_event.set()
        assert [future.result() for future in futures] == [{(200, "c")}, {(200, "d")}] * 2
        (model_path / "lifelong.json").write_text("corrupt")
        time.sleep(0.6)  # two polling intervals
        assert client.post("/predict", json={"rows": [DOG_ROW], "top": 2}).json()["predictions"][0]["label"] == "dog"
        assert client.post("/learn", json={"rows": [DOG_ROW], "labels": ["x"]}).status_code == 404
        assert client.get("/info", headers={"Host": "elsewhere.example"}).status_code == 400


def test_server_with_learning_enforces_token_limits_and_openapi_schema(model_path, tmp_path):
    with start_server(model_path, "--learn", "--max-body", 2, token=TOKEN) as client:
        body = {"rows": [{"a": a, "b": b, "label": label} for a, b, label in make_blobs("emu")]}
        for path, authorization in (("/learn", ""), ("/learn", "Bearer wrong"), ("/predict", "")):
            assert client.post(path, json=body, headers={"Authorization": authorization}).status_code == 401
        assert client.post("/learn", json=body).json()["new_labels"] == ["emu"]
        assert {row["label"] for row in client.post("/predict", json=body).json()["predictions"]} == {"emu"}
        assert "emu" in Learner.load(model_path).classes_
        assert client.post("/predict", json={"texts": ["x" * 2_200_000]}).status_code == 413
        chunks, headers = iter([b" " * 800_000] * 3), {"Content-Type": "application/json"}
        assert client.post("/predict", content=chunks, headers=headers).status_code == 413
        assert 'no column "b"' in client.post("/predict", json={"rows": [{"a": 1}]}).json()["detail"]
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{client.base_url}/openapi.json"]
        command += ["-H", f"Authorization: Bearer {TOKEN}", "--max-examples", "12", "--seed", "0"]
        # The OpenAPI schema does not list the model's columns, so a request that conforms to it may still be rejected.
        command += ["--exclude-checks", "positive_data_acceptance"]
        process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        output = "\n".join(line[:200] for line in process.stdout.splitlines())
        assert process.returncode == 0 and "passed" in process.stdout, output


@pytest.mark.parametrize("options", [["--learn"], ["--host", "0.0.0.0"]])
def test_server_learning_or_public_host_without_token_fails(cli, model_path, options, monkeypatch):
    monkeypatch.delenv("LIFELONG_TOKEN", raising=False)
    monkeypatch.setattr("socket.create_server", lambda *_, **__: pytest.fail("The server tried to listen."))
    stderr = cli("serve", model_path, *options, exit_code=2).stderr
    assert "LIFELONG_TOKEN" in stderr and options[0] in stderr


def test_server_images_are_accepted_as_bytes_but_not_as_paths(image_backbone, tmp_path):
    learner, directory = Learner(backbone=image_backbone, features=128), write_images(tmp_path / "data", "red", "blue")
    learner.learn(directory)
    learner.save(tmp_path / "model")
    path = directory / "red" / "0.png"
    encoded = base64.b64encode(path.read_bytes()).decode()
    with start_server(tmp_path / "model") as client:
        for body in ({"images": [encoded]}, {"rows": [{"Image": encoded}]}):
            assert client.post("/predict", json=body).json()["predictions"][0]["label"] == "red"
        for body in ({"images": [str(path)]}, {"texts": [str(path)]}, {"rows": [{"Image": str(path)}]}):
            assert client.post("/predict", json=body).status_code == 422
