"""Tests that need a CUDA device."""

import numpy as np
import pytest
import torch

from lifelong import Learner, ResourceError
from lifelong.methods import list_methods, load_method
from lifelong.methods.base import TaskUsage
from lifelong.storage.archive import serialize_tree
from lifelong.training import cuda_graph

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

SETTINGS = {
    "epochs": 4,
    "batch_size": 16,
    "width": 32,
    "features": 64,
    "memory_rows": 24,
    "importance_rows": 8,
    "dropout": 0.1,
    "relative_noise": 0.1,
    "augment": "strong",
    "selection": 0.5,
    "cuda_graph": True,
}
GRAPH_METHODS = [name for name in list_methods() if load_method(name).tags.supports_cuda_graph]


def create_learner(method, **options):
    specs = load_method(method).get_setting_specs()
    settings = {name: value for name, value in SETTINGS.items() if name in specs}
    return Learner(method, backbone="cnn", **settings | options)


def get_task_options(method, task):
    return {} if load_method(method).tags.task_usage is TaskUsage.UNUSED else {"task": task}


def learn_and_predict(learner, images):
    method = learner.info()["method"]
    for task, labels in enumerate([(0, 1), (2, 3)]):
        x, y = images.get_train(*labels)
        learner.learn(x[:70], y[:70], **get_task_options(method, task))
    return learner.predict_proba(images.get_test(0, 1)[0], **get_task_options(method, 0))


@pytest.mark.parametrize("method", GRAPH_METHODS)
def test_cuda_graph_matches_eager_execution(method, digit_images, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (replays.append(1), replay(graph)))
    actual = learn_and_predict(create_learner(method), digit_images)
    assert replays
    # Eager steps with the same scalar tensor as the learning rate, which rounds differently from a float.
    monkeypatch.setattr(cuda_graph, "_WARMUP_STEP_COUNT", float("inf"))
    np.testing.assert_array_equal(actual, learn_and_predict(create_learner(method), digit_images))


@pytest.mark.parametrize("backbone", ["cnn", "resnet18"])
def test_learn_with_odd_channel_counts_and_muon_is_accurate(backbone, digit_images):
    learner = Learner("lrfr", backbone=backbone, width=13, keep=0.5, optimiser="muon", epochs=10, batch_size=32)
    for task, labels in enumerate([(0, 1), (2, 3)]):
        learner.learn(*digit_images.get_train(*labels), task=task)
    assert digit_images.compute_accuracy(learner, 2, 3, task=1) > 0.9


def test_learn_leaves_generators_and_backend_flags_unchanged(digit_images):
    def get_global_state():
        flags = torch.backends.cudnn.deterministic, torch.backends.cudnn.conv.fp32_precision
        return flags, torch.get_rng_state().tolist(), torch.cuda.get_rng_state().tolist()

    expected = get_global_state()
    learn_and_predict(create_learner("driftnet"), digit_images)
    assert get_global_state() == expected


def test_learn_releases_training_memory(digit_images):
    learner = create_learner("ewc", width=128)
    learn_and_predict(create_learner("ewc", width=128), digit_images)  # allocates the libraries' workspaces
    baseline = torch.cuda.memory_allocated()
    learn_and_predict(learner, digit_images)
    assert torch.cuda.memory_allocated() - baseline < 1.5 * 4 * learner.info()["weights"]


def test_analytic_sums_equal_those_on_cpu(digits):
    learners = [Learner(features=1024, device=device) for device in ("cpu", "cuda")]
    for learner in learners:
        learner.learn(digits.x, digits.y)
    assert len({serialize_tree(learner.get_model().method.head.moments.state_dict()) for learner in learners}) == 1
    np.testing.assert_allclose(*(learner.predict_proba(digits.test_x) for learner in learners), atol=0.01)


def test_model_trained_on_gpu_predicts_equally_on_cpu(digit_images, tmp_path):
    learner = create_learner("lrfr", precision="float32")
    expected = learn_and_predict(learner, digit_images)
    learner.save(tmp_path)
    actual = Learner.load(tmp_path, device="cpu").predict_proba(digit_images.get_test(0, 1)[0], task=0)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_gpu_checkpoint_is_ignored_on_cpu(digit_images, tmp_path, monkeypatch):
    def interrupt(context, loss):
        if context.step == 30:
            raise KeyboardInterrupt

    def learn(device, callbacks):
        with Learner.editing(tmp_path, new=lambda: create_learner("finetune", device=device)) as learner:
            return learner.learn(*digit_images.get_train(0, 1), callbacks=callbacks)

    monkeypatch.setenv("LIFELONG_CHECKPOINT_SECONDS", "0")
    with pytest.raises(KeyboardInterrupt):
        learn("cuda", [interrupt])
    assert (tmp_path / "checkpoint.safetensors").exists()
    steps = []
    assert learn("cpu", [lambda context, loss: steps.append(context.step)]).rows
    assert steps[0] == 0


def test_out_of_memory_raises_resource_error_and_rolls_back(digit_images):
    learner = create_learner("finetune")
    expected = learn_and_predict(learner, digit_images)
    with pytest.raises(ResourceError, match="batch_size"):
        learner.learn(*digit_images.get_train(4), task=2, callbacks=[lambda *_: torch.empty(1 << 45, device="cuda")])
    np.testing.assert_array_equal(learner.predict_proba(digit_images.get_test(0, 1)[0], task=0), expected)


def test_device_index_out_of_range_raises_resource_error():
    with pytest.raises(ResourceError, match="CUDA devices"):
        Learner(device=f"cuda:{torch.cuda.device_count()}")
