"""Signals, resource limits and concurrent writers, in real processes."""

import itertools
import os
import shutil
import signal
import time
from copy import deepcopy

import pytest
from PIL import Image

from lifelong import Learner
from lifelong.data.objects import open_source
from lifelong.data.source import count_rows
from lifelong.linear.moments import Moments
from lifelong.storage.directory import MANIFEST_NAME, ModelDirectory
from tests.processes import fork_cli
from tests.support import build_kill_prelude, make_blobs, read_directory, write_csv

# Sends a signal to its own process just before write number `write_number` in `directory`.
SIGNAL_PRELUDE = """
import os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
write_count = 0
def count_writes(event, arguments):
    global write_count
    is_write = event in ("os.rename", "os.remove") or (event == "open" and "w" in str(arguments[1]))
    if is_write and str(arguments[0]).startswith({directory!r}):
        write_count += 1
        if write_count == {write_number}:
            os.kill(os.getpid(), signal.{signal_name})
sys.addaudithook(count_writes)
"""
FILE_SIZE_LIMIT_PRELUDE = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))"
MEMORY_AND_TIME_LIMIT_PRELUDE = """
import resource
resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
"""


@pytest.fixture
def data_path(tmp_path):
    return write_csv(tmp_path / "new.csv", make_blobs("emu"))


@pytest.mark.parametrize(("command", "expected_labels"), [("learn", ("cat", "dog", "emu")), ("forget", ("cat",))])
def test_save_killed_at_any_write_leaves_complete_versions(model_path, data_path, tmp_path, command, expected_labels):
    observed_labels = set()
    for write_number in itertools.count(1):
        copy_path = shutil.copytree(model_path, tmp_path / f"copy{write_number}")
        prelude = SIGNAL_PRELUDE.format(directory=str(copy_path), write_number=write_number, signal_name="SIGKILL")
        process = fork_cli(command, copy_path, data_path if command == "learn" else "dog", prelude=prelude)
        process.communicate()
        if process.returncode != -signal.SIGKILL:
            break
        with Learner.editing(copy_path) as learner:
            observed_labels.add(tuple(learner.classes_))
            assert learner.predict([make_blobs("cat")[0][:2]]) == ["cat"]
            for info in learner.get_history():
                deepcopy(learner).rollback(info["version"])
        state_names = ModelDirectory(copy_path).read_manifest()["files"].values()
        assert set(read_directory(copy_path)) == {MANIFEST_NAME, "README.md", *state_names}
    assert process.returncode == 0
    assert observed_labels == {("cat", "dog"), expected_labels}


@pytest.mark.parametrize(("fault", "exit_code"), [("interrupt", 130), ("file size limit", 2)])
def test_failed_save_leaves_files_unchanged(model_path, data_path, fault, exit_code):
    expected_files = read_directory(model_path)
    prelude = {
        "interrupt": SIGNAL_PRELUDE.format(directory=str(model_path), write_number=6, signal_name="SIGINT"),
        "file size limit": FILE_SIZE_LIMIT_PRELUDE,
    }[fault]
    process = fork_cli("learn", model_path, data_path, prelude=prelude)
    _, stderr = process.communicate()
    assert process.returncode == exit_code, stderr
    assert "Traceback" not in stderr
    assert read_directory(model_path) == expected_files


def test_concurrent_writers_serialize_and_reader_sees_complete_versions(tmp_path):
    labels, model_path = ["ant", "bee", "cow"], tmp_path / "model"
    data_paths = [write_csv(tmp_path / f"{label}.csv", make_blobs(label)) for label in labels]
    writers = [fork_cli("learn", model_path, path, "--set", "features=256") for path in data_paths]
    while any(writer.returncode is None for writer in writers):
        if (model_path / MANIFEST_NAME).exists():
            info = Learner.load(model_path).info()
            assert info["rows"] == 25 * len(info["labels"])
        time.sleep(0.05)
    outputs = [writer.communicate() for writer in writers]
    assert [writer.returncode for writer in writers] == [0, 0, 0], outputs
    assert sorted(Learner.load(model_path).classes_) == labels


def test_killed_learn_resumes_without_encoding_rows_again(tmp_path, monkeypatch):
    data_path = write_csv(tmp_path / "long.csv", make_blobs("cat", "dog", row_count=5000))
    arguments = "learn", tmp_path / "model", data_path, "--set", "features=64"
    environment = os.environ | {"LIFELONG_CHECKPOINT_SECONDS": "0"}
    process = fork_cli(*arguments, prelude=build_kill_prelude("position", 2), env=environment)
    _, stderr = process.communicate()
    assert process.returncode == -signal.SIGKILL, stderr
    uninterrupted = Learner(features=64)
    uninterrupted.learn(data_path)
    expected_weights = uninterrupted.get_model().method.head.solution["weights"]
    added_row_counts, add_rows = [], Moments.add_rows

    def record_and_add_rows(self, x, *arguments):
        added_row_counts.append(len(x))
        add_rows(self, x, *arguments)

    monkeypatch.setattr(Moments, "add_rows", record_and_add_rows)
    with Learner.editing(tmp_path / "model", new=lambda: Learner(features=64)) as resumed:
        resumed.learn(data_path)
    assert added_row_counts == [count_rows(chunk) for chunk in open_source(data_path).iter_chunks()][2:] != []
    # A checkpoint holds no rows, so only the later ones calibrate the confidence.
    assert (resumed.get_model().method.head.solution["weights"] == expected_weights).all()
    assert resumed.predict(data_path) == uninterrupted.predict(data_path)


@pytest.mark.parametrize("limit", ["pixels", "characters", "columns", "labels"])
def test_input_over_limit_is_rejected_in_bounded_memory_and_time(tmp_path, limit):
    data_path = tmp_path / "large.csv"
    if limit == "pixels":
        data_path = tmp_path / "images"
        (data_path / "large").mkdir(parents=True)
        Image.new("1", (25_000, 25_000)).save(data_path / "large" / "a.png")
    elif limit == "characters":
        data_path.write_text("text,label\n" + "x" * 50_000_000 + ",y\n")
    elif limit == "columns":
        write_csv(data_path, [range(50_000)], [*map(str, range(49_999)), "label"])
    else:
        write_csv(data_path, ((index % 9, index % 7, index) for index in range(500_000)))
    arguments = "learn", tmp_path / "model", data_path, "--method", "finetune", "--tune", "all"
    environment = os.environ | {"LIFELONG_DEVICE": "cpu"}  # the memory limit does not allow for a CUDA context
    process = fork_cli(*arguments, prelude=MEMORY_AND_TIME_LIMIT_PRELUDE, env=environment)
    _, stderr = process.communicate()
    assert (process.returncode, stderr.count("\n")) == (2, 1), stderr
    assert limit in stderr
    assert not (tmp_path / "model").exists()
