"""The `Learner` interface: pending batches, arguments, errors, callbacks and the trainer's lifetime."""

import gc
import weakref
from copy import deepcopy
from datetime import date

import numpy as np
import pytest
import torch

from lifelong import ConfigError, DataError, Learner, LifelongError, ResourceError, TrainingDivergedError
from lifelong.data.source import CHUNK_SIZE
from lifelong.methods.analytic import Analytic
from lifelong.storage.archive import serialize_tree
from tests.support import make_blobs


def make_rows(*labels, row_count=10):
    """Return (inputs, labels)."""
    rows = make_blobs(*labels, row_count=row_count)
    return [row[:2] for row in rows], [row[2] for row in rows]


@pytest.fixture
def learned_row_counts(monkeypatch):
    """The row count of each increment that the analytic method learns during the test."""
    row_counts, learn = [], Analytic.learn

    def record_and_learn(self, increment):
        row_counts.append(increment.row_count)
        learn(self, increment)

    monkeypatch.setattr(Analytic, "learn", record_and_learn)
    return row_counts


def test_classes_includes_pending_labels_without_training(learned_row_counts):
    learner = Learner(features=32)
    assert learner.classes_ == []
    learner.feed(*make_rows("b", 7))
    assert (learner.classes_, learned_row_counts) == (["b", 7], [])
    learner.flush()
    learner.feed(*make_rows("c", "7"))
    learner.feed(*make_rows("a", "b"))
    assert (learner.classes_, learned_row_counts) == (["b", 7, "c", "a"], [20])
    learner.flush()
    assert learner.classes_ == ["b", 7, "c", "a"]


def test_flush_learns_pending_batches_once_as_one_increment(learned_row_counts):
    learner = Learner(features=32)
    learner.flush()
    for label in "aab":
        learner.feed(*make_rows(label))
    assert learned_row_counts == []
    learner.flush()
    learner.flush()
    assert learned_row_counts == [30]
    assert learner.info()["counts"] == {"a": 20, "b": 10}


def test_predict_with_pending_batches_flushes_them():
    learner, (inputs, labels) = Learner(features=32), make_rows("a", "b")
    learner.feed(inputs, labels)
    assert learner.predict(inputs) == labels


def test_feed_at_chunk_size_flushes(learned_row_counts):
    learner = Learner(features=32)
    learner.feed(*make_rows("a", row_count=CHUNK_SIZE - 1))
    assert learned_row_counts == []
    learner.feed(*make_rows("b", row_count=1))
    assert learned_row_counts == [CHUNK_SIZE]


def test_feed_with_invalid_batch_keeps_earlier_batches():
    learner = Learner(features=32)
    learner.feed(*make_rows("a"))
    with pytest.raises(DataError, match="infinity"):
        learner.feed([[np.inf, 0]], ["b"])
    assert learner.classes_ == ["a"]
    assert learner.info()["counts"] == {"a": 10}


@pytest.mark.parametrize(
    "name", ["learn", "feed", "predict", "predictions", "predict_proba", "predict_table", "evaluate", "forget_data"]
)
def test_mistyped_keyword_raises_type_error_naming_it(name):
    with pytest.raises(TypeError, match="nexpected keyword argument 'imputs'"):
        list(getattr(Learner(), name)([[0]], imputs="a"))


@pytest.mark.parametrize("device", ["cpu", torch.device("cpu")])
def test_device_argument_overrides_environment(device, monkeypatch, tmp_path):
    monkeypatch.setenv("LIFELONG_DEVICE", "invalid")
    learner = Learner("finetune", device=device, epochs=1, width=4)
    learner.learn(*make_rows("a", "b"))
    learner.save(tmp_path / "model")
    loaded = Learner.load(tmp_path / "model", device=device)
    with Learner.editing(tmp_path / "model", device=device) as edited:
        for instance in (learner, loaded, edited):
            assert {weight.device.type for weight in instance.get_model().method.network.parameters()} == {"cpu"}
    with pytest.raises(ConfigError, match=r'LIFELONG_DEVICE must be .* got "invalid"'):
        Learner()


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:first", "cuda:-1", torch.device("meta")], ids=str)
def test_invalid_device_raises_config_error(device):
    with pytest.raises(ConfigError, match=f'got "{device}"') as raised:
        Learner(device=device)
    assert raised.value.parameter == "device"


def test_unavailable_device_raises_resource_error(tmp_path):
    device = f"cuda:{torch.cuda.device_count()}"
    with pytest.raises(ResourceError, match=f'`device` is "{device}"'):
        Learner(device=device)
    Learner().save(tmp_path / "model")
    with pytest.raises(ResourceError, match=f'`device` is "{device}"'):
        Learner.load(tmp_path / "model", device=device)


@pytest.mark.parametrize(
    ("call_learner", "error_type", "parameter"),
    [
        (lambda learner: Learner(features=1), ConfigError, "features"),
        (lambda learner: Learner(seed=-1), ConfigError, "seed"),
        (lambda learner: Learner(tune="all"), ConfigError, "tune"),
        (lambda learner: learner.predict([[0, 0]], pool=0), ConfigError, "pool"),
        (lambda learner: learner.predict([[0, 0]], unknown_rate=1.5), ConfigError, "unknown_rate"),
        (lambda learner: learner.predict_table([[0, 0]], keep=["id"]), DataError, "keep"),
        (lambda learner: learner.learn(*make_rows("A")), DataError, "trust_labels"),
        (lambda learner: learner.forget("`pool`"), ConfigError, None),  # a quoted user value is not a parameter
    ],
)
def test_error_parameter_names_keyword(call_learner, error_type, parameter):
    learner = Learner(features=32)
    learner.learn(*make_rows("a", "b"))
    with pytest.raises(error_type) as raised:
        call_learner(learner)
    assert isinstance(raised.value, LifelongError)
    assert raised.value.parameter == parameter


@pytest.mark.parametrize("method", ["finetune", "er", "gen", "driftnet", "lrfr"])
def test_callbacks_receive_every_step_of_their_own_call(method):
    steps, losses, step_counts = [], [], set()

    def record_step(context, loss):
        steps.append(context.step)
        step_counts.add(context.schedule.step_count)

    learner = Learner(method, epochs=3, batch_size=5, width=8)
    learner.learn(*make_rows("a", "b"), callbacks=[record_step, lambda context, loss: losses.append(float(loss))])
    learner.learn(*make_rows("c", "d"))
    assert (steps, step_counts) == (list(range(12)), {12})
    assert len(losses) == 12
    assert np.isfinite(losses).all()


@pytest.mark.parametrize("failure", [None, KeyboardInterrupt, TrainingDivergedError])
@pytest.mark.parametrize("method_name", ["finetune", "si", "adns", "driftnet", "lrfr"])
def test_learn_releases_trainer_after_success_or_failure(method_name, failure):
    learner = Learner(method_name, epochs=2, width=8)
    learner.learn(*make_rows("a", "b"), task="first")
    method, references = learner.get_model().method, []
    expected_state = serialize_tree(learner.get_model().state_dict())

    def record_references(context, loss):
        references.extend(map(weakref.ref, (method.trainer, context, context.optimizer)))
        if failure is KeyboardInterrupt:
            raise KeyboardInterrupt
        if failure is TrainingDivergedError:
            context.weights.values.fill_(torch.nan)

    if failure:
        with pytest.raises(failure):
            learner.learn(*make_rows("c", "d"), task="second", callbacks=[record_references])
        assert serialize_tree(learner.get_model().state_dict()) == expected_state
    else:
        learner.learn(*make_rows("c", "d"), task="second", callbacks=[record_references])
    assert method.trainer is None
    assert learner.get_model().method.trainer is None
    if any(reference() for reference in references):
        gc.collect()
    assert references and not any(reference() for reference in references)


@pytest.mark.parametrize("new_label", [None, float("nan"), ("x", "y"), " "])
def test_rename_to_invalid_label_raises_and_keeps_model_loadable(new_label, tmp_path):
    learner = Learner(features=64)
    learner.learn([[0.0], [5.0]], ["a", "b"])
    with pytest.raises(ConfigError if new_label != ("x", "y") else DataError):
        learner.rename("a", new_label)
    learner.rename("b", date(2024, 1, 31))
    learner.save(tmp_path)
    assert Learner.load(tmp_path).classes_ == ["a", "2024-01-31"]


def test_deepcopy_keeps_runtime(tmp_path):
    learner = Learner(features=64, device="cpu", cache_directory=tmp_path)
    learner.learn([[0.0], [5.0]], ["a", "b"])
    copy = deepcopy(learner)
    assert copy.get_model().runtime == learner.get_model().runtime
    assert copy.predict([[5.0]]) == ["b"]


def test_flat_gradient_stays_attached_until_after_task_returns(digits, monkeypatch):
    gradient_norms = []

    def record_gradient_norm(method):
        method.weights.gradient.zero_()
        method.loss(method.trainer.data).backward()
        gradient_norms.append(float(method.weights.gradient.norm()))

    monkeypatch.setattr("lifelong.methods.trained.Trained.after_task", record_gradient_norm)
    learner = Learner("finetune", epochs=1)
    learner.learn(*digits.get_train(0, 1))
    assert gradient_norms[0] > 0
    assert all(parameter.grad is None for parameter in learner.get_model().method.network.parameters())
