"""Concurrent access to a model directory, and detection of corruption."""

import json
import os
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from lifelong import ConfigError, Learner, ModelFormatError
from lifelong.storage import state_file
from lifelong.storage.directory import MANIFEST_NAME, ModelDirectory
from lifelong.storage.manifest import compute_checksum
from lifelong.storage.state_file import StateFile
from tests.storage.saved_models import SAVED_DIRECTORY
from tests.storage.support import write_state
from tests.support import make_blobs, read_directory


def test_load_interleaved_with_writer_returns_new_version(model_path, monkeypatch):
    open_file, labels = StateFile.open, ["cat"]

    def write_then_open_file(path):
        if labels and (label := labels.pop()):
            with Learner.editing(model_path) as learner:
                learner.forget(label)
        return open_file(path)

    monkeypatch.setattr(StateFile, "open", write_then_open_file)
    assert Learner.load(model_path).classes_ == ["dog"]


def test_editing_from_concurrent_threads_keeps_every_update(model_path):
    def learn_label(label):
        with Learner.editing(model_path) as learner:
            learner.learn([row[:2] for row in make_blobs(label)], [label] * 25)

    threads = [threading.Thread(target=learn_label, args=[label]) for label in "wxyz"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(Learner.load(model_path).classes_) == ["cat", "dog", *"wxyz"]


def get_state_path(model_path, version):
    return model_path / ModelDirectory(model_path).read_manifest()["files"][f"{version}/state"]


def modify_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def update_manifest(path, **changes):
    """Apply `changes` to the manifest at `path`, with a valid checksum."""
    manifest = json.loads(path.read_text()) | changes
    path.write_text(json.dumps(manifest | {"checksum": compute_checksum(manifest)}))


@pytest.mark.parametrize(
    ("corrupt_files", "message"),
    [
        (lambda manifest, state: os.truncate(state, 1000), "truncated or modified"),
        (lambda manifest, state: modify_last_byte(state), "truncated or modified"),
        (lambda manifest, state: state.unlink(), "is missing"),
        (lambda manifest, state: os.truncate(manifest, 40), "cannot be parsed"),
        (lambda manifest, state: manifest.write_text('{"format": 1}'), "checksum of .* does not match"),
        (lambda manifest, state: update_manifest(manifest, format=99), "Upgrade lifelong"),
        (
            lambda manifest, state: update_manifest(manifest, files={"current": f"../model/{state.name}"}),
            "not a state file",
        ),
    ],
)
def test_editing_corrupt_model_raises_and_leaves_files_unchanged(model_path, corrupt_files, message):
    corrupt_files(model_path / MANIFEST_NAME, get_state_path(model_path, 2))
    expected_files = read_directory(model_path)
    with pytest.raises(ModelFormatError, match=message), Learner.editing(model_path):
        pass
    assert read_directory(model_path) == expected_files


def test_load_with_import_path_as_method_name_does_not_import_it(model_path):
    learner = Learner.load(model_path)
    write_state(model_path, learner.get_model().state_dict() | {"method": "os:system"}, learner.info())
    with pytest.raises(ConfigError, match='Unknown method "os:system"'):
        Learner.load(model_path)


@pytest.mark.parametrize("damage_file", [Path.unlink, lambda path: os.truncate(path, 1000), modify_last_byte])
def test_load_with_damaged_old_version_keeps_current_version_usable(model_path, tmp_path, damage_file):
    damage_file(get_state_path(model_path, 1))
    learner = Learner.load(model_path)
    with pytest.raises(ModelFormatError, match="Version 1 is damaged"):
        learner.undo()
    assert learner.predict([make_blobs("dog")[0][:2]]) == ["dog"]
    learner.save(tmp_path / "copy")
    assert [info["version"] for info in Learner.load(tmp_path / "copy").get_history()] == [0, 2]
    with Learner.editing(model_path) as learner:
        learner.forget("cat")
    assert [info["version"] for info in Learner.load(model_path).get_history()] == [0, 2, 3]


def test_load_format1_without_undo_file_succeeds(tmp_path):
    model_path = shutil.copytree(SAVED_DIRECTORY / "format1" / "table-analytic" / "model", tmp_path / "model")
    (model_path / ModelDirectory(model_path).read_manifest()["files"]["undo"]).unlink()
    info = Learner.load(model_path).info()
    assert (info["rows"], info["can_undo"]) == (48, False)


def test_save_with_same_content_as_damaged_old_file_rewrites_it(model_path, tmp_path):
    with Learner.editing(model_path) as learner:
        learner.undo()
    modify_last_byte(damaged_path := get_state_path(model_path, 2))
    with Learner.editing(model_path) as learner:
        learner.learn(tmp_path / "rows.csv")
    assert get_state_path(model_path, 4) == damaged_path
    assert Learner.load(model_path).classes_ == ["cat", "dog"]


def test_undo_after_directory_was_deleted_uses_opened_files(model_path):
    learner = Learner.load(model_path)
    shutil.rmtree(model_path)
    learner.undo()
    assert learner.classes_ == ["cat"]


@pytest.mark.parametrize("name", [".git/HEAD", ".DS_Store", "Thumbs.db", "lost+found/a", "README.md"])
def test_save_to_directory_with_only_system_files_keeps_them(model_path, tmp_path, name):
    (path := tmp_path / "new" / name).parent.mkdir(parents=True)
    path.write_text("content")
    Learner.load(model_path).save(tmp_path / "new")
    assert (Learner.load(tmp_path / "new").classes_, path.read_text()) == (["cat", "dog"], "content")


def test_save_to_directory_with_other_files_raises_naming_them(model_path, tmp_path):
    with pytest.raises(ConfigError, match=r'not a lifelong model: it contains "model" and "rows\.csv"'):
        Learner.load(model_path).save(tmp_path)


def test_editing_model_of_symbolic_links_does_not_modify_their_targets(model_path, tmp_path):
    expected_files, linked_path = read_directory(model_path), tmp_path / "linked"
    shutil.copytree(model_path, linked_path, copy_function=os.symlink)
    with Learner.editing(linked_path) as learner:
        learner.forget("cat")
    assert Learner.load(linked_path).classes_ == ["dog"]
    assert read_directory(model_path) == expected_files


def test_load_on_windows_maps_no_file(model_path, monkeypatch):
    monkeypatch.setattr(state_file, "sys", SimpleNamespace(platform="win32"))
    learner = Learner.load(model_path)
    for path in model_path.glob("*.safetensors"):
        path.write_bytes(bytes(path.stat().st_size))  # a mapping would show these zeros
    learner.undo()
    assert learner.predict([make_blobs("cat")[0][:2]]) == ["cat"]
