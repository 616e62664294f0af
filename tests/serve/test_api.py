"""The routes, called in this process."""

import errno
import json
import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import pytest
from fastapi.testclient import TestClient

from lifelong import ConfigError, DataError, Learner, LifelongError, TrainingDivergedError
from lifelong.core import inference
from lifelong.core.results import LearnResult
from lifelong.serve import writer
from lifelong.serve.api import create_app
from lifelong.serve.parsing import parse_body
from lifelong.serve.served_model import ServedModel
from tests.serve.conftest import CAT_ROW, DOG_ROW, learn_labels
from tests.support import make_blobs, read_directory, write_csv

LEARN_BODY = {"rows": [DOG_ROW], "labels": ["emu"]}


def create_client(model_path, served=None, **options):
    app = create_app(
        served or ServedModel(model_path), token=None, allow_learning=True, max_body_bytes=2**23, **options
    )
    return TestClient(app, base_url="http://localhost")


@pytest.fixture
def client(model_path):
    with create_client(model_path) as client:
        yield client


def create_failing_function(error):
    def raise_error(*arguments, **keywords):
        raise error

    return raise_error


@pytest.mark.parametrize("error_type", [DataError, ConfigError, TrainingDivergedError, LifelongError])
def test_learn_request_error_returns_422(client, monkeypatch, error_type):
    monkeypatch.setattr(Learner, "learn", create_failing_function(error_type("The cause.")))
    response = client.post("/learn", json=LEARN_BODY)
    assert (response.status_code, response.json()) == (422, {"detail": "The cause."})


def test_learn_full_disk_returns_503_and_keeps_model(client, monkeypatch, log_messages):
    monkeypatch.setattr(os, "fsync", create_failing_function(OSError(errno.ENOSPC, "No space left on device")))
    response = client.post("/learn", json=LEARN_BODY)
    assert response.status_code == 503 and "No space left" in response.json()["detail"]
    assert "POST /learn failed" in log_messages.text
    assert client.get("/info").json()["labels"] == ["cat", "dog"]


def test_predict_out_of_memory_returns_503(client, monkeypatch):
    monkeypatch.setattr(inference, "score_rows", create_failing_function(MemoryError()))
    response = client.post("/predict", json={"rows": [DOG_ROW]})
    assert response.status_code == 503 and "Out of memory" in response.json()["detail"]


def test_learn_corrupt_model_returns_500(client, model_path):
    (model_path / "lifelong.json").write_text("corrupt")
    response = client.post("/learn", json=LEARN_BODY)
    assert response.status_code == 500 and "is corrupt" in response.json()["detail"]


def test_learn_response_has_fields_of_learn_result(client):
    result = client.post("/learn", json=LEARN_BODY).json()
    assert result == asdict(LearnResult(rows=1, new_labels=["emu"]))
    assert list(client.get("/openapi.json").json()["components"]["schemas"]["LearnResult"]["properties"]) == list(
        result
    )


def make_row_body(index):
    return {"rows": [{"a": index + 0.125, "b": 0.375, "label": "emu"}]}


def test_learn_burst_makes_one_version_and_isolates_invalid_request(client, model_path, monkeypatch):
    bodies = [*map(make_row_body, range(8)), {"rows": [{"a": 1, "label": "emu"}]}]
    with ThreadPoolExecutor(4) as executor:
        responses = list(executor.map(lambda body: client.post("/learn", json=body), bodies[::-1]))
    assert [response.status_code for response in responses] == [422] + [200] * 8
    assert [info["rows"] for info in client.get("/history").json()] == [0, 50, 58]
    assert [dataset["rows"] for dataset in Learner.load(model_path).info()["history"]] == [50, 8]
    monkeypatch.setattr(writer, "_MAX_BURST_GAP_SECONDS", 0)
    client.post("/learn", json=make_row_body(9))
    assert [client.post("/undo").json()["rows"] for _ in range(2)] == [58, 50]


def test_learn_after_other_writer_does_not_amend_its_version(client, model_path):
    client.post("/learn", json=make_row_body(0))
    learn_labels(model_path, "fox")
    client.post("/learn", json=make_row_body(1))
    assert [info["rows"] for info in client.get("/history").json()] == [51, 76, 77]


def test_learn_failing_gate_returns_409_and_dry_run_saves_nothing(model_path, tmp_path):
    check_path = write_csv(tmp_path / "check.csv", make_blobs("cat", "dog", seed=1))
    expected_files = read_directory(model_path)
    with create_client(model_path, check_path=check_path) as client:
        response = client.post(
            "/learn", json={"rows": [{"a": a, "b": b, "label": "cat"} for a, b, _ in make_blobs("dog", "dog", seed=2)]}
        )
        assert response.status_code == 409 and '"dog" (100.0% to' in response.json()["detail"]
        assert client.post("/learn", json=make_row_body(0) | {"dry_run": True}).json()["check"]["new"] == 1
        assert read_directory(model_path) == expected_files
        assert client.post("/learn", json=make_row_body(0)).json()["rows"] == 1


def test_editing_routes_change_served_model(client):
    def predict_label():
        return client.post("/predict", json={"rows": [DOG_ROW]}).json()["predictions"][0]["label"]

    assert client.post("/rename", json={"old": "dog", "new": "cat"}).json()["version"] == 2
    assert predict_label() == "cat"
    assert client.post("/diff", json={"rows": [DOG_ROW]}).json()["old_version"] == 1
    client.post("/rollback", json={"version": 1})
    assert predict_label() == "dog"
    assert client.post("/forget", json={"rows": [CAT_ROW]}).json()["rows"] == 49
    assert client.post("/forget", json={"labels": ["dog"]}).json()["rows"] == 24
    assert predict_label() == "cat"
    assert client.post("/rollback", json={"version": 99}).status_code == 422


def test_predict_after_only_dataset_is_undone_returns_409(model_path):
    served = ServedModel(model_path)
    with create_client(model_path, served) as client:
        with Learner.editing(model_path) as learner:
            learner.undo()
        served.reload()
        assert client.post("/predict", json={"rows": [DOG_ROW]}).status_code == 409
        assert client.get("/health").json()["status"] == "empty"
        assert client.post("/learn", json={"rows": [{"image": "a.png", "label": "x"}]}).status_code == 422
        client.post("/rollback", json={"version": 1})
        assert client.post("/predict", json={"rows": [DOG_ROW]}).status_code == 200


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/predict", lambda: {"rows": [DOG_ROW | {"note": "x" * 1_000_001}]}, "the limit is 1,000,000"),
        ("/predict", lambda: {"rows": [dict.fromkeys(map(str, range(10_001)), 0)]}, "the limit is 10,000"),
        ("/predict", lambda: {"rows": [DOG_ROW] * 4097}, "at most 4096 items"),
        ("/predict", lambda: {"rows": [{"a": [0] * 1_100_000}]}, "The limit is 1,000,000 cells"),
        ("/predict", lambda: {"rows": [{"a": "1" + " " * 30_000 + "x", "b": 0}]}, 'column "a"'),
        ("/learn", lambda: {"rows": [DOG_ROW], "labels": ["x" * 1_000_001]}, "the limit is 1,000,000"),
        ("/learn", lambda: {"rows": [DOG_ROW], "labels": ["\ud800"]}, "not valid Unicode"),
        ("/rename", lambda: {"old": "cat", "new": "\ud800"}, "not valid Unicode"),
    ],
)
def test_request_over_limit_returns_422_naming_cause(client, path, body, cause):
    response = client.post(path, content=json.dumps(body()), headers={"Content-Type": "application/json"})
    assert response.status_code == 422 and cause in response.json()["detail"]


def test_parse_body_ignores_brackets_and_escaped_quotes_in_strings():
    body = {"texts": ["\\", '"[{,' * 10_000, '\\"[' * 10_000]}
    assert parse_body(json.dumps(body).encode()) == body


@pytest.mark.parametrize(
    "create_body",
    [
        lambda: {"rows": [{str(index): [] for index in range(25)}] * 4000},
        lambda: {"rows": [dict.fromkeys(map(str, range(25)), 10**20)] * 1000},
        lambda: {"rows": [{"a": [None] * 200_000}]},
        lambda: {"texts": [0] * 300_000},
        lambda: {"texts": [[]] * 300_000},
        lambda: dict.fromkeys(map(str, range(60_000)), 0),
    ],
)
def test_predict_malformed_body_returns_422_in_bounded_memory(client, create_body):
    content = json.dumps(create_body(), separators=(",", ":")).encode()
    tracemalloc.start()
    try:
        response = client.post("/predict", content=content, headers={"Content-Type": "application/json"})
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert response.status_code == 422 and len(response.content) < 500
    assert peak_bytes < 20 * len(content)


def test_predict_with_min_confidence_withholds_uncertain_label(client):
    midpoint = {name: (CAT_ROW[name] + DOG_ROW[name]) / 2 for name in CAT_ROW}
    body = {"rows": [CAT_ROW, midpoint]}
    certain, uncertain = client.post("/predict", json=body).json()["predictions"]
    body["min_confidence"] = (certain["confidence"] + uncertain["confidence"]) / 2
    assert client.post("/predict", json=body).json()["predictions"] == [certain, uncertain | {"label": None}]


def test_multi_label_model_learns_and_predicts_lists(tmp_path):
    with Learner.editing(tmp_path / "tags", new=lambda: Learner(features=64)) as learner:
        learner.learn([CAT_ROW, DOG_ROW] * 5, [["cat", "pet"], ["pet"]] * 5, multi_label=True)
    with create_client(tmp_path / "tags") as client:
        body = {"rows": [DOG_ROW] * 20, "labels": [["dog", "pet"]] * 20, "again": True}
        assert client.post("/learn", json=body).json()["new_labels"] == ["dog"]
        assert client.post("/learn", json={"rows": [{"a": 0, "b": 0, "labels": ["emu", "pet"]}]}).json()["rows"] == 1
        predictions = client.post("/predict", json={"rows": [CAT_ROW, DOG_ROW]}).json()["predictions"]
    assert [set(row["labels"]) for row in predictions] == [{"cat", "pet"}, {"dog", "pet"}]
