"""The guarantees of every method: the public contract, and those that need pytest's fixtures to check."""

import json
import pickle

import numpy as np
import pytest
import torch

from lifelong import ConfigError, Learner, contract
from lifelong.contract import count_stored_rows, create_small_learner, get_task_options, learn_tasks, serialize_state
from lifelong.methods import list_methods
from lifelong.storage.archive import deserialize_tree
from lifelong.storage.checkpoint import CheckpointFile
from lifelong.storage.directory import ModelDirectory
from tests.support import make_sentences, read_directory

pytestmark = pytest.mark.parametrize("method", list_methods())


@pytest.mark.parametrize("check", contract.CHECKS)
def test_method_passes_contract_check(method, check):
    check(method)


def test_learn_interrupted_rolls_back_and_resumes_to_same_state(method, digits, tmp_path, monkeypatch):
    monkeypatch.setenv("LIFELONG_CHECKPOINT_SECONDS", "0")
    directory, save_checkpoint = ModelDirectory(tmp_path / "model"), CheckpointFile.save
    with Learner.editing(directory.path, new=lambda: create_small_learner(method)) as learner:
        learn_tasks(learner, [0])
    initial_state = serialize_state(learner)

    def save_and_interrupt(checkpoint, state):
        save_checkpoint(checkpoint, state)
        raise KeyboardInterrupt

    monkeypatch.setattr(CheckpointFile, "save", save_and_interrupt)
    interrupt_count = 0
    while len(learner.info()["history"]) == 1:  # each attempt must advance by one checkpoint
        try:
            with Learner.editing(directory.path) as learner:
                learn_tasks(learner, [2])
        except KeyboardInterrupt:
            interrupt_count += 1
            assert interrupt_count < 10
            assert serialize_state(learner) == serialize_state(Learner.load(directory.path)) == initial_state
            last_checkpoint = directory.checkpoint_path.read_bytes()
    expected = learn_tasks(create_small_learner(method), [0, 2])
    model = expected.get_model()
    with model.runtime.activate():
        model.method.finalize()
    assert serialize_state(learner) == serialize_state(expected)
    assert learner.info()["keeps_rows"] or not count_stored_rows(learner, [last_checkpoint], digits.x)
    assert not directory.checkpoint_path.exists()


def test_save_text_model_writes_no_pickle_or_training_text(method, text_backbone, tmp_path, monkeypatch):
    learner = create_small_learner(method, backbone=text_backbone)
    texts, labels = make_sentences("weather", "food")
    learner.learn(texts, labels, **get_task_options(method, 0))
    learner.save(tmp_path / "model")
    for name, content in read_directory(tmp_path / "model").items():
        assert name == "README.md" or (json.loads if name.endswith(".json") else deserialize_tree)(content)
        assert not any(text.encode() in content for text in texts)
    for module, name in ((pickle, "load"), (pickle, "loads"), (pickle, "Unpickler"), (torch, "load")):
        monkeypatch.setattr(module, name, None)
    assert Learner.load(tmp_path / "model").classes_ == ["weather", "food"]


def test_rename_to_existing_label_merges_predictions(method, digits):
    learner = learn_tasks(create_small_learner(method), [0])
    learner.rename(1, 0)
    learner.rename(0, "zero or one")
    assert sorted(map(str, learner.classes_)) == ["2", "zero or one"]
    predictions = learner.predict(digits.get_test(0, 1)[0], **get_task_options(method, 0))
    assert np.mean(np.array(predictions) == "zero or one") > 0.85


def test_learn_cost_does_not_grow_with_increment_count(method, digits):
    """The number of matrix multiplications is a deterministic proxy for time."""
    if method in ("joint", "gem"):
        pytest.skip("this method processes every earlier task by definition")
    learner = create_small_learner(method, epochs=2)

    def learn_increment(index):
        rows = slice(40 * index, 40 * index + 40)
        labels = [f"{index}{digit % 2}" for digit in digits.y[rows]]
        learner.learn(digits.x[rows], labels, **get_task_options(method, index))

    def count_matmuls(index):
        with torch.profiler.profile() as profile:
            learn_increment(index)
        # Raw events, because key_averages() takes longer to build its tree than the learner takes to train.
        return sum("mm" in event.name().split("::")[-1] for event in profile.profiler.kineto_results.events())

    results = [count_matmuls(index) if index in (2, 5) else learn_increment(index) for index in range(6)]
    assert 0 < results[5] <= 1.2 * results[2]


def test_save_after_concurrent_update_raises_config_error(method, tmp_path):
    learn_tasks(create_small_learner(method, epochs=1), [0]).save(tmp_path / "model")
    first, second = Learner.load(tmp_path / "model"), Learner.load(tmp_path / "model")
    first.rename(0, "zero")
    first.save(tmp_path / "model")
    with pytest.raises(ConfigError, match="changed since"):
        second.save(tmp_path / "model")
    assert "zero" in Learner.load(tmp_path / "model").classes_
