"""Device placement and transfers of every method, on a simulated accelerator."""

import numpy as np
import pytest
import torch

from lifelong import Learner
from lifelong.methods import list_methods, load_method
from lifelong.methods.base import TaskUsage
from lifelong.networks.inference import get_device_weights
from lifelong.runtime import device
from tests.simulated_device import DEVICE, SimulatedDevice

SMALL_SETTINGS = {"epochs": 1, "batch_size": 4, "width": 4, "features": 64, "memory_rows": 12, "importance_rows": 4}
NOISE_SETTINGS = {"dropout": 0.1, "input_noise": 0.01, "gradient_noise": 0.001, "relative_noise": 0.1, "minima": 1}


@pytest.fixture
def simulated_device(monkeypatch):
    monkeypatch.setattr(device, "_resolve_device", lambda requested: DEVICE)
    with SimulatedDevice() as mode:
        yield mode


def learn_two_tasks(learner, split, callback):
    """Return the options that prediction needs."""
    usage = load_method(learner.info()["method"]).tags.task_usage
    for task, labels in enumerate([(0, 1), (2, 3)]):
        x, y = split.get_train(*labels)
        options = {} if usage is TaskUsage.UNUSED else {"task": task}
        learner.learn(x[:20], y[:20], callbacks=[callback], **options)
    return options


@pytest.mark.parametrize("method", list_methods())
def test_training_step_on_device_transfers_nothing(method, digits, digit_images, simulated_device):
    method_type, transfers = load_method(method), {}
    settings = SMALL_SETTINGS | NOISE_SETTINGS | {"augment": "strong"}
    settings = {name: value for name, value in settings.items() if name in method_type.get_setting_specs()}
    is_trainable = method_type.tags.is_trainable
    learner = Learner(method, backbone="cnn" if is_trainable else None, **settings)

    def record_transfers(context, loss):
        # The first step initializes lazy state, and snapshots and replay rows are stored after the last.
        if 0 < context.step < context.schedule.step_count - 1:
            transfers.setdefault("downloads", []).extend(simulated_device.downloads)
            transfers.setdefault("uploads", []).extend(simulated_device.uploads)
        simulated_device.downloads.clear()
        simulated_device.uploads.clear()

    split = digit_images if is_trainable else digits
    options = learn_two_tasks(learner, split, record_transfers)
    assert np.isfinite(learner.predict_proba(split.test_x[:3], **options)).all()
    if method_type.tags.supports_cuda_graph:
        assert transfers == {"downloads": [], "uploads": []}
    elif is_trainable:  # GEM solves its dual problem on the host
        assert method == "gem" and transfers["downloads"]


def test_simulated_device_detects_transfers_and_mixed_operands(simulated_device):
    values = torch.ones(3).to(DEVICE)
    float((values * 2).sum())
    values[values > 0]
    assert (simulated_device.uploads, simulated_device.downloads) == (["to"], ["__float__", "__getitem__"])
    with pytest.raises(RuntimeError, match="two devices"):
        values + torch.ones(3)


def test_get_device_weights_uploads_each_snapshot_once(simulated_device):
    snapshot = {"weight": torch.ones(3)}
    first, second = (get_device_weights(snapshot, DEVICE)["weight"] for _ in range(2))
    assert first is second and first.device == DEVICE
    assert simulated_device.uploads == ["to"]


def test_learn_with_data_larger_than_device_uploads_batches_and_gives_same_result(digit_images, monkeypatch):
    def predict():
        learner = Learner("derpp", backbone="cnn", width=4, epochs=1, batch_size=4, memory_rows=12, device="cpu")
        options = learn_two_tasks(learner, digit_images, lambda context, loss: None)
        return learner.predict_proba(digit_images.test_x[:5], **options)

    expected = predict()
    monkeypatch.setattr(device, "_resolve_device", lambda requested: DEVICE)
    monkeypatch.setattr("lifelong.training.trainer.fits_on_device", lambda byte_count, device: False)
    with SimulatedDevice():
        np.testing.assert_array_equal(predict(), expected)
