"""LRFR and its ablations."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from lifelong import Learner
from lifelong.bench.compare import compare_methods
from lifelong.methods.lrfr import select_top_channels
from lifelong.networks.architectures import build_body


class IrregularBody(nn.Module):
    """Has biases, strides and a sigmoid. With `has_control_flow`, `torch.fx` cannot trace it."""

    def __init__(self, has_control_flow=False):
        super().__init__()
        torch.manual_seed(0)
        self.has_control_flow = has_control_flow
        self.first = nn.Sequential(nn.Conv2d(3, 24, 5, 4, 1), nn.BatchNorm2d(24), nn.ReLU())
        self.second = nn.Sequential(nn.Conv2d(24, 12, 3, 2, 1), nn.BatchNorm2d(12), nn.Sigmoid(), nn.Flatten())
        self.third = nn.Sequential(nn.Linear(48, 64), nn.BatchNorm1d(64), nn.ReLU())

    def forward(self, x):
        if self.has_control_flow and x.sum() < 0:
            x = -x
        return self.third(self.second(self.first(x)))


def learn_two_tasks(images, row_count, method="lrfr", **settings):
    """Yield the learner after each task."""
    learner = Learner(method, **{"augment": "none", "precision": "float32", "batch_size": 10} | settings)
    for task, pair in enumerate([(0, 1), (2, 3)]):
        learner.learn(*(values[:row_count] for values in images.get_train(*pair)), task=task)
        yield learner


def test_select_top_channels_uses_global_threshold_and_empties_no_layer():
    channel_indices = select_top_channels([torch.arange(8.0) + 10, torch.arange(8.0)], 0.5)
    assert [indices.tolist() for indices in channel_indices] == [list(range(8)), [6, 7]]


@pytest.mark.parametrize("has_control_flow", [False, True])
def test_lrfr_with_zero_leak_changes_weights_and_preserves_old_outputs(digit_images, has_control_flow):
    settings = {"leak": 0, "epochs": 40, "rate": 0.01, "weight_decay": 0.1, "rotations": False}
    x = torch.from_numpy(digit_images.get_train(0, 1)[0][:20, None].repeat(3, 1)) / 255
    outputs, snapshots = [], []
    for learner in learn_two_tasks(digit_images, 20, backbone=IrregularBody(has_control_flow).double(), **settings):
        method = learner.get_model().method
        weights = {name: tensor.to(method.device) for name, tensor in method.experts[0]["weights"].items()}
        outputs.append(torch.func.functional_call(method.network.eval(), weights, x.to(method.device)))
        snapshots.append(method.take_snapshot())
    assert (outputs[0] - outputs[1]).abs().max() < 1e-6
    for name in ("body.second.0.weight", "body.third.0.weight"):
        assert (snapshots[0][name] - snapshots[1][name]).abs().max() > 0.01
    assert digit_images.compute_accuracy(learner, 2, 3, task=1) > 0.85


@pytest.mark.parametrize("backbone", ["cnn", "resnet18", "preact18", "mlp", "irregular"])
def test_lrfr_compact_subnetwork_matches_masked_network_with_dense_projector(digits, digit_images, backbone):
    # As images, the digits have 3,072 inputs, whose covariance takes seconds to decompose for each task.
    data = digits if backbone == "mlp" else digit_images
    settings = {"epochs": 2, "optimiser": "sgd", "rate": 0.01, "weight_decay": 0.1, "features": 64}
    torch.manual_seed(0)
    shape = (64,) if backbone == "mlp" else (3, 8, 8)
    body = IrregularBody() if backbone == "irregular" else build_body(backbone, None, shape, 8, batch_norm=True)
    settings["backbone"] = body.double()  # in float32, rounding flips a few activations
    *_, compact = learn_two_tasks(data, 40, **settings)
    *_, masked = learn_two_tasks(data, 40, compact=False, thin=False, **settings)
    actual, expected = (list(learner.get_model().method.network.parameters()) for learner in (compact, masked))
    torch.testing.assert_close(actual, expected, atol=1e-7, rtol=0)
    compact_count, masked_count = (
        sum(layer["neurons"] for layer in learner.info()["layers"][-1].values()) for learner in (compact, masked)
    )
    assert compact_count < 0.8 * masked_count


def test_frozen_after_first_task_changes_no_convolution_weight(digit_images):
    learners = learn_two_tasks(digit_images, 20, "frozen", backbone="cnn", width=4, epochs=2)
    first, second = (learner.get_model().method.take_snapshot() for learner in learners)
    assert all(torch.equal(first[name], second[name]) for name in first if first[name].ndim == 4)


def test_lrfr_on_digits_retains_accuracy_with_and_without_task_names():
    (result,) = compare_methods(
        "digits", ["lrfr"], scenario="task", backbone="mlp", settings={"features": 512, "epochs": 20}
    )
    assert result["accuracy"] > 0.97
    assert result["bwt"] >= -0.005
    assert result["without_task_names"] > 0.93


def test_lrfr_numbers_unnamed_tasks_and_warns_when_null_space_is_exhausted(digits, log_messages):
    learner = Learner("lrfr", backbone="mlp", width=8, keep=1, leak=0, features=256)
    x = digits.x[:, 18:22].reshape(-1, 2, 2)
    for is_task_row in (digits.y < 5, digits.y >= 5):
        learner.learn(x[is_task_row], digits.y[is_task_row])
    assert learner.info()["tasks"] == ["1", "2"]
    assert learner.info()["room"] < 0.05
    assert "null space is nearly exhausted" in log_messages.text
    assert set(learner.predict(x, task="2")) <= {5, 6, 7, 8, 9}


@pytest.mark.parametrize("is_released", [False, True])
def test_lrfr_with_published_rule_updates_weights_of_used_inputs_only_if_released(digit_images, is_released):
    settings = {"backbone": "released18", "width": 4, "epochs": 2, "smallest": 10, "rotations": False}
    learners = learn_two_tasks(digit_images, 40, released=is_released, **settings)
    first, second = (learner.get_model().method.take_snapshot() for learner in learners)
    changes = []
    for block in (f"body.1.{index}" for index in range(1, 5)):  # in these, 40 images give a covariance of full rank
        is_used, name = first[f"{block}.branch.1.weight"] != 0, f"{block}.branch.3.weight"
        if not is_used.all():
            changes.append((second[name] - first[name])[:, is_used].abs().max())
    assert (max(changes) > 1e-3) == is_released


@pytest.mark.parametrize("free_unused", [False, True])
def test_lrfr_with_full_rank_inputs_trains_unused_neurons_only_if_free(digit_images, free_unused):
    settings = {"backbone": "cnn", "width": 16, "keep": 0.5, "epochs": 3, "leak": 0, "optimiser": "adamw"}
    images = replace(
        digit_images, x=np.random.default_rng(0).integers(0, 256, (len(digit_images.y), 32, 32, 3), "uint8")
    )
    learners = learn_two_tasks(images, 40, free_unused=free_unused, **settings)
    first, second = (learner.get_model().method.take_snapshot() for learner in learners)
    is_changed = (second["body.0.weight"] - first["body.0.weight"]).flatten(1).abs().amax(1) > 1e-4
    assert is_changed.tolist() == ((first["body.1.weight"] == 0) & free_unused).tolist()


def test_learn_with_cnn_applies_its_defaults_except_to_given_and_saved_settings(digit_images, tmp_path):
    *_, learner = learn_two_tasks(digit_images, 20, backbone="cnn", width=8, epochs=1, head_rate=None)
    learner.save(tmp_path)
    for settings in (learner.info()["settings"], Learner.load(tmp_path).info()["settings"]):
        assert [settings[name] for name in ("optimiser", "keep", "width", "head_rate")] == ["muon", 0.25, 8, None]
