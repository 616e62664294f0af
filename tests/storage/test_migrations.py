"""Models in every released format load completely, predict as recorded, and continue to learn."""

import copy
import json
import pickle
import shutil
import sys

import numpy as np
import pytest
import torch

from lifelong import Learner, ModelFormatError
from lifelong.methods import list_methods
from lifelong.storage.archive import load_tree
from lifelong.storage.directory import MANIFEST_NAME, ModelDirectory
from lifelong.storage.migrations import FORMAT_VERSION, migrate_state, migrate_summary
from tests.storage.saved_models import SAVED_DIRECTORY, make_increment, predict_values, write_saved_model
from tests.support import spawn_cli

FORMAT1_DIRECTORY, PLUGIN_DIRECTORY = SAVED_DIRECTORY / "format1", SAVED_DIRECTORY / "plugin1"

parametrize_saved_models = pytest.mark.parametrize(
    "directory", sorted(SAVED_DIRECTORY.glob("format*/*")), ids=lambda path: f"{path.parent.name}/{path.name}"
)


def flatten_tree(tree, path=()):
    """Map the key path of each leaf, including empty containers, to the leaf."""
    if not isinstance(tree, dict | list) or not tree:
        return {path: tree}
    children = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {key_path: leaf for key, child in children for key_path, leaf in flatten_tree(child, (*path, key)).items()}


def describe_tensor(tensor):
    """Return a sortable value that is equal only for identical tensors."""
    return str(tensor.dtype), tuple(tensor.shape), bytes(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy())


def describe_tree(tree):
    """Return the leaves of `tree` by key path, in a form that `==` compares exactly."""
    return {path: describe_tensor(leaf) if torch.is_tensor(leaf) else leaf for path, leaf in flatten_tree(tree).items()}


def describe_tensors(tree):
    """Return the tensors of `tree` regardless of their key paths."""
    return sorted(describe_tensor(leaf) for leaf in flatten_tree(tree).values() if torch.is_tensor(leaf))


def check_saved_model(learner, directory, output_directory):
    """Check `learner` against the record in `directory`, then continue learning and save it in the current format."""
    kind, expected = directory.name.split("-")[0], json.loads((directory / "expected.json").read_text())
    inputs = np.array(expected["probes"], np.uint8) if kind == "pixels" else expected["probes"]
    assert learner.classes_ == expected["classes"]
    np.testing.assert_allclose(predict_values(learner, inputs), expected["answers"], atol=0.02, rtol=0.002)
    learner.undo()
    np.testing.assert_allclose(predict_values(learner, inputs), expected["answers_after_undo"], atol=0.02, rtol=0.002)
    assert learner.learn(**make_increment(kind, 2), task=2 if learner.info()["tasks"] else None).rows
    learner.save(output_directory)
    assert ModelDirectory(output_directory).read_manifest()["format"] == FORMAT_VERSION
    assert describe_tree(Learner.load(output_directory).__getstate__()) == describe_tree(learner.__getstate__())


@parametrize_saved_models
def test_saved_model_predicts_as_recorded_and_continues_learning(directory, tmp_path):
    model_path = shutil.copytree(directory / "model", tmp_path / "model")
    check_saved_model(Learner.load(model_path), directory, model_path)


@parametrize_saved_models
def test_migrate_state_keeps_every_tensor_and_does_not_modify_input(directory):
    manifest, states = ModelDirectory(directory / "model").read(load_tree)
    assert states.keys() == {"current", "undo"}
    for state in states.values():
        original = copy.deepcopy(state)
        migrated = migrate_state(state, manifest["format"])
        assert describe_tensors(migrated) == describe_tensors(original) != []
        assert describe_tree(state) == describe_tree(original)


@parametrize_saved_models
def test_load_restores_whole_migrated_state(directory):
    manifest, states = ModelDirectory(directory / "model").read(load_tree)
    learner = Learner.load(directory / "model")
    assert describe_tree(learner.get_model().state_dict()) == describe_tree(
        migrate_state(states["current"], manifest["format"])
    )
    learner.undo()
    assert describe_tree(learner.get_model().state_dict()) == describe_tree(
        migrate_state(states["undo"], manifest["format"])
    )


@parametrize_saved_models
def test_info_command_shows_settings_of_loaded_model(directory, cli):
    summary = json.loads(cli("info", directory / "model", "--json").stdout)
    assert summary["settings"] == Learner.load(directory / "model").info()["settings"]


def test_info_command_on_format1_does_not_import_torch():
    model_path = FORMAT1_DIRECTORY / "table-adns" / "model"  # the migration drops some of its settings
    process = spawn_cli("info", model_path, "--json", prelude="import sys; sys.modules['torch'] = None")
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr
    assert json.loads(stdout)["settings"] == Learner.load(model_path).info()["settings"]


def test_migrate_summary_drops_unused_settings_and_does_not_modify_input():
    summary = json.loads((FORMAT1_DIRECTORY / "table-adns" / "model" / MANIFEST_NAME).read_text())["summary"]
    original = copy.deepcopy(summary)
    assert "lora_alpha" in summary["settings"].keys() - migrate_summary(summary, 1)["settings"].keys()
    assert summary == original


def test_migrate_state_with_missing_key_raises_model_format_error():
    _, states = ModelDirectory(FORMAT1_DIRECTORY / "table-er" / "model").read(load_tree)
    del states["current"]["learned"]["memory"]
    with pytest.raises(ModelFormatError, match='format 1: the key "memory" is missing'):
        migrate_state(states["current"], 1)


def test_every_built_in_method_has_format1_model():
    assert {path.name.split("-")[1] for path in FORMAT1_DIRECTORY.iterdir()} == set(list_methods())


@pytest.mark.parametrize("name", ["table-analytic", "table-driftnet"])
def test_pickled_format1_learner_loads(name, tmp_path):
    _, states = ModelDirectory(FORMAT1_DIRECTORY / name / "model").read(load_tree)

    class Format1Learner:
        """Pickles as a `Learner` in format 1, whose state has no "format" key."""

        def __reduce__(self):
            return object.__new__, (Learner,), states | {"module": None}

    check_saved_model(pickle.loads(pickle.dumps(Format1Learner())), FORMAT1_DIRECTORY / name, tmp_path / "model")


@pytest.fixture
def tether_plugin(tmp_path, monkeypatch):
    """Install the documented `Tether` example, in the version that saved the model under `PLUGIN_DIRECTORY`."""
    metadata_directory = tmp_path / "site-packages" / "tether-1.dist-info"
    metadata_directory.mkdir(parents=True)
    (metadata_directory / "METADATA").write_text("Name: tether\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text("[lifelong.methods]\ntether = tether:Tether\n")
    shutil.copy(PLUGIN_DIRECTORY / "tether.py", metadata_directory.parent)
    monkeypatch.syspath_prepend(metadata_directory.parent)
    monkeypatch.delitem(sys.modules, "tether", raising=False)
    yield
    sys.modules.pop("tether", None)


def test_format1_plugin_model_predicts_as_recorded_and_continues_learning(tether_plugin, tmp_path):
    directory = PLUGIN_DIRECTORY / "table-tether"
    manifest, states = ModelDirectory(directory / "model").read(load_tree)
    assert manifest["format"] == 1
    learner = Learner.load(directory / "model")
    assert learner.get_model().method.anchor
    assert describe_tensors(learner.__getstate__()) == describe_tensors(states)
    check_saved_model(learner, directory, tmp_path / "model")


def test_write_saved_model_produces_valid_fixture(tmp_path):
    directory = tmp_path / "table-analytic"
    write_saved_model("table", "analytic", directory)
    check_saved_model(Learner.load(directory / "model"), directory, tmp_path / "model")
