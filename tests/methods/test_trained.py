"""Properties that several or all trained methods have."""

import numpy as np
import pytest
import torch

from lifelong import Learner
from lifelong.contract import get_task_options
from lifelong.methods import list_methods, load_method, networks
from lifelong.methods.base import Method
from lifelong.runtime.device import Runtime


@pytest.mark.parametrize("method", list_methods())
def test_method_class_and_its_ancestors_have_one_base_class(method):
    method_type = load_method(method)
    for ancestor in method_type.__mro__[: method_type.__mro__.index(Method)]:
        assert len(ancestor.__bases__) == 1, ancestor


@pytest.mark.parametrize(
    ("method", "setting"), [("ewc", "strength"), ("mas", "strength"), ("si", "strength"), ("agem", "memory_rows")]
)
def test_penalty_or_gradient_constraint_on_permuted_digits_retains_first_task(digits, method, setting):
    permutations = [np.random.default_rng(task).permutation(64) for task in range(4)]

    def measure_accuracy(**settings):
        rate = 0.14 if method == "agem" else 0.02
        learner = Learner(method, backbone="mlp", width=32, epochs=15, batch_size=128, rate=rate, **settings)
        for task, permutation in enumerate(permutations):
            learner.learn(digits.x[:, permutation], digits.y, task=task)
        return learner.evaluate(digits.test_x[:, permutations[0]], digits.test_y, task=0)["accuracy"]

    seeds = range(2 if method == "agem" else 1)  # its gain varies by 0.06 with the seed and with rounding
    assert np.mean([measure_accuracy(seed=seed) - measure_accuracy(seed=seed, **{setting: 0}) for seed in seeds]) > 0.15


def test_learn_with_forgetting_method_warns_only_without_task_names(digits, log_messages):
    Learner("ewc", epochs=1).learn(*digits.get_train(0, 1), task="first")
    assert not log_messages.text
    Learner("ewc", epochs=1).learn(*digits.get_train(0, 1))
    assert "known to forget" in log_messages.text


@pytest.mark.parametrize("method", [name for name in list_methods() if load_method(name).tags.is_trainable])
def test_trained_method_with_bfloat16_cnn_predicts_probabilities(method, digit_images, monkeypatch):
    monkeypatch.setattr(networks, "_MIN_BFLOAT16_WEIGHT_COUNT", 0)
    monkeypatch.setattr(Runtime, "fast_dtype", torch.bfloat16)
    learner = Learner(method, backbone="cnn", width=2, epochs=1)
    for task, pair in enumerate([(0, 1), (2, 3)]):
        learner.learn(*(values[:12] for values in digit_images.get_train(*pair)), **get_task_options(method, task))
    assert learner.get_model().method.network.compute_dtype == torch.bfloat16
    probabilities = learner.predict_proba(digit_images.test_x[:3], **get_task_options(method, 0))
    np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-3)
