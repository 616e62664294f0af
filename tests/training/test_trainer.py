"""Checkpoints of every trained method, and divergence."""

from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import pytest

from lifelong import Learner, TrainingDivergedError
from lifelong.methods import list_methods, load_method
from lifelong.methods.base import TaskUsage
from lifelong.storage.archive import load_tree, serialize_tree
from lifelong.storage.checkpoint import CheckpointFile
from lifelong.storage.directory import CHECKPOINT_NAME
from lifelong.training.trainer import Trainer

CLASS_PAIRS = [(0, 1), (2, 3)]
TASK_ROW_COUNT = 40
# A stage has 40 steps, so it is checkpointed halfway and after its last step. Dropout makes it depend on the generator.
SETTINGS = {
    "width": 8,
    "epochs": 4,
    "batch_size": 4,
    "dropout": 0.1,
    "features": 32,
    "memory_rows": 16,
    "selection": 0.75,
}


class SimulatedInterrupt(BaseException):
    """Like `KeyboardInterrupt`, but does not stop pytest."""


@dataclass(frozen=True)
class Case:
    method: str
    backbone: str | None = "mlp"
    settings: dict = field(default_factory=dict)
    stages: tuple[tuple[int, ...], ...] = ((1,), (1,))  # by increment, the indices of the stages that call `fit`
    checkpoint_only_keys: tuple[str, ...] = ()
    is_stream: bool = False

    def create_learner(self):
        specs = load_method(self.method).get_setting_specs()
        settings = {name: value for name, value in SETTINGS.items() if name in specs} | self.settings
        return Learner(self.method, backbone=self.backbone, **settings)

    def learn_task(self, learner, data, task_index):
        x, y = (values[:TASK_ROW_COUNT] for values in data.get_train(*CLASS_PAIRS[task_index]))
        if self.is_stream:  # a second task follows in the same increment
            next_x, next_y = data.get_train(2 * task_index + 4, 2 * task_index + 5)
            x, y = np.concatenate([x, next_x[:TASK_ROW_COUNT]]), np.concatenate([y, next_y[:TASK_ROW_COUNT]])
        is_task_required = load_method(self.method).tags.task_usage is TaskUsage.REQUIRED
        learner.learn(x, y, task=task_index if is_task_required else None, stream=self.is_stream)


LRFR_CASE = Case("lrfr", stages=((1, 2), (1, 2)), checkpoint_only_keys=("unprojected_updates",))
DRIFTNET_CASE = Case("driftnet", settings={"gradient_noise": 0.01}, checkpoint_only_keys=("pending_minima",))
CASES = {name: Case(name) for name in list_methods() if load_method(name).tags.is_trainable} | {
    "lrfr": LRFR_CASE,
    "lrfr-table": replace(LRFR_CASE, backbone=None),
    "lrfr-pixels": replace(LRFR_CASE, backbone="cnn", settings={"width": 4}),
    "ownnorms": replace(LRFR_CASE, method="ownnorms", stages=((2,), (2,))),
    "frozen": replace(LRFR_CASE, method="frozen", stages=((2,), (2,))),
    "adns": Case("adns", settings={"epochs": 13}, stages=((2,), (1, 2)), checkpoint_only_keys=("teacher",)),
    "si": Case("si", checkpoint_only_keys=("path_integral", "initial_values")),
    "gen": Case("gen", stages=((1, 2), (1, 2))),
    "driftnet": DRIFTNET_CASE,
    "driftnet-stream": replace(DRIFTNET_CASE, settings={"gradient_noise": 0.01, "window": 16}, is_stream=True),
    "er-stream": Case("er", settings={"window": 16}, is_stream=True),
}


@pytest.fixture(params=CASES.values(), ids=list(CASES))
def case(request, monkeypatch):
    monkeypatch.setenv("LIFELONG_CHECKPOINT_SECONDS", "0")
    return request.param


@pytest.fixture
def data(case, digits, digit_images):
    return digit_images if case.backbone == "cnn" else digits


def test_learn_interrupted_after_every_checkpoint_matches_uninterrupted_state(case, data, tmp_path, monkeypatch):
    uninterrupted = case.create_learner()  # it has no directory, so it takes no checkpoints
    save_checkpoint, positions = CheckpointFile.save, []

    def save_and_interrupt(checkpoint, state):
        position = state["increment_index"], state["position"]["stage"], state["position"]["step"]
        assert not positions or position > positions[-1], "Training restarted instead of resuming."
        positions.append(position)
        save_checkpoint(checkpoint, state)
        raise SimulatedInterrupt

    monkeypatch.setattr(CheckpointFile, "save", save_and_interrupt)
    for task_index, expected_stages in enumerate(case.stages):
        case.learn_task(uninterrupted, data, task_index)
        is_complete = False
        while not is_complete:
            with suppress(SimulatedInterrupt), Learner.editing(tmp_path / "model", new=case.create_learner) as learner:
                case.learn_task(learner, data, task_index)
                is_complete = True
        assert {stage for index, stage, _ in positions if index == task_index} == set(expected_stages)
        uninterrupted.save(tmp_path / "expected")
        actual, expected = (Learner.load(tmp_path / name).get_model().state_dict() for name in ("model", "expected"))
        assert serialize_tree(actual["method_state"]) == serialize_tree(expected["method_state"])


def test_checkpoint_leaves_network_unchanged_and_its_keys_out_of_saved_model(case, data, tmp_path, monkeypatch):
    save_checkpoint, checkpoint_keys, directory = Trainer._save_checkpoint, set(), tmp_path / "model"

    def save_and_compare(trainer):
        networks = learner.get_model().method.network, trainer.context.network
        original_states = serialize_tree([network.state_dict() for network in networks])
        save_checkpoint(trainer)
        assert serialize_tree([network.state_dict() for network in networks]) == original_states
        checkpoint_keys.update(load_tree(directory / CHECKPOINT_NAME)["state"]["method_state"])

    monkeypatch.setattr(Trainer, "_save_checkpoint", save_and_compare)
    with Learner.editing(directory, new=case.create_learner) as learner:
        for task_index in range(len(CLASS_PAIRS)):
            case.learn_task(learner, data, task_index)
    assert checkpoint_keys
    assert not (directory / CHECKPOINT_NAME).exists()
    saved_states = [load_tree(path)["method_state"] for path in directory.glob("state-*.safetensors")]
    assert len(saved_states) == 2  # the model and its undo copy
    for state in saved_states:
        assert state.keys() == checkpoint_keys.difference(case.checkpoint_only_keys)
    assert checkpoint_keys.issuperset(case.checkpoint_only_keys)


def test_learn_with_diverging_loss_raises_and_saves_nothing(digits, tmp_path):
    learner = Learner("driftnet", features=512, width=64, epochs=15)
    learner.learn(*digits.get_train(0, 1))
    learner.save(tmp_path / "model")
    with pytest.raises(TrainingDivergedError, match="diverged"), Learner.editing(tmp_path / "model") as learner:
        learner.configure(optimiser="sgd", rate=1e12)
        learner.learn(*digits.get_train(2, 3))
    assert Learner.load(tmp_path / "model").classes_ == learner.classes_
    assert digits.compute_accuracy(learner, 0, 1) > 0.97
