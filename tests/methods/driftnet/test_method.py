"""DriftNet's exploration, grouping and retrieval, through the `Learner`."""

import numpy as np
import pytest
import torch
from torch import nn

from lifelong import DataError, Learner
from lifelong.analysis import compute_adjusted_rand_index
from lifelong.methods.driftnet import method as driftnet
from tests.support import make_sentences

CLASS_PAIRS = [(0, 1), (2, 3), (4, 5), (6, 7), (8, 9)]


def create_learner(**settings):
    return Learner("driftnet", **{"features": 512, "width": 64, "epochs": 15} | settings)


def concatenate_tasks(digits, pairs):
    return [np.concatenate(arrays) for arrays in zip(*(digits.get_train(*pair) for pair in pairs), strict=True)]


def get_group_labels(learner):
    model, labels_by_group = learner.get_model(), {}
    for group_index, class_index in model.method.routing.router.group_class_pairs:
        labels_by_group.setdefault(group_index, []).append(model.registry.classes[class_index]["label"])
    return sorted(map(sorted, labels_by_group.values()))


@pytest.fixture(scope="module")
def five_task_learner(digits):
    learner = create_learner()
    for pair in CLASS_PAIRS:
        learner.learn(*digits.get_train(*pair))
    return learner


def test_learn_five_tasks_creates_one_group_each_and_retains_accuracy(five_task_learner, digits):
    assert compute_adjusted_rand_index(five_task_learner.get_model().method.get_group_increments()) == 1
    assert digits.compute_accuracy(five_task_learner, *range(10)) > 0.95


def test_uncertainty_routers_require_pooling_unlike_evidence_router(five_task_learner, digits):
    def measure_accuracy(router, pool_size):
        five_task_learner.configure(router=router)
        return np.mean([digits.compute_accuracy(five_task_learner, *pair, pool=pool_size) for pair in CLASS_PAIRS])

    assert 0.3 < measure_accuracy("entropy", 1) < measure_accuracy("entropy", 16) - 0.1
    assert measure_accuracy("variance", 1) > 0.3
    assert measure_accuracy("hard", 16) > measure_accuracy("hard", 1)
    assert measure_accuracy("entropy", 1) + 0.15 < measure_accuracy("evidence", 1) <= measure_accuracy("evidence", 16)


def test_predict_with_evidence_router_runs_only_top_groups(five_task_learner, digits, monkeypatch):
    method, row_counts = five_task_learner.get_model().method, []
    run_expert = method.run_expert
    monkeypatch.setattr(method, "run_expert", lambda expert, x: row_counts.append(len(x)) or run_expert(expert, x))
    five_task_learner.configure(router="evidence")
    five_task_learner.predict(digits.test_x)
    assert 5 * len(digits.test_x) <= sum(row_counts) <= 2 * 5 * len(digits.test_x)


def test_learn_stream_with_loss_criterion_merges_tasks(digits):
    learner = create_learner(criterion="loss", window=64)
    learner.learn(*concatenate_tasks(digits, CLASS_PAIRS), stream=True)
    assert len(learner.info()["groups"]) < 5


def test_learn_recurring_task_joins_its_group_and_retains_accuracy(digits):
    learner = create_learner(cap=6)
    for pair in CLASS_PAIRS[:3]:
        learner.learn(*(values[:-20] for values in digits.get_train(*pair)))
    initial_accuracy = digits.compute_accuracy(learner, *CLASS_PAIRS[0])
    for pair in CLASS_PAIRS[:2]:
        learner.learn(*(values[-20:] for values in digits.get_train(*pair)))
    assert learner.info()["groups"] == [6, 6, 5]
    assert digits.compute_accuracy(learner, *CLASS_PAIRS[0]) >= initial_accuracy


@pytest.mark.parametrize("position_std", [0, 40])
def test_learn_stream_with_abrupt_or_gradual_boundaries_separates_tasks(digits, position_std):
    x, y = concatenate_tasks(digits, [*CLASS_PAIRS[:3], CLASS_PAIRS[0]])
    row_indices = np.argsort(np.arange(len(y)) + np.random.default_rng(0).normal(0, position_std, len(y)))
    learner = create_learner(window=64)
    learner.learn(x[row_indices], y[row_indices], stream=True)
    assert get_group_labels(learner) == [[0, 1], [2, 3], [4, 5]]
    assert digits.compute_accuracy(learner, *range(6)) > 0.96


def test_feed_small_batches_separates_tasks(digits):
    learner = create_learner(window=64)
    for pair in CLASS_PAIRS[:3]:
        x, y = digits.get_train(*pair)
        for start in range(0, len(y), 16):
            learner.feed(x[start : start + 16], y[start : start + 16])
        assert digits.compute_accuracy(learner, *range(pair[1] + 1)) > 0.96
    assert get_group_labels(learner) == [[0, 1], [2, 3], [4, 5]]


def test_learn_tasks_with_same_labels_creates_separate_groups(digits):
    learner, permutation = create_learner(), np.random.default_rng(0).permutation(64)
    learner.learn(digits.x, digits.y % 2)
    learner.learn(digits.x[:, permutation], digits.y % 2)
    assert len(learner.info()["groups"]) == 2
    test_x, test_y = np.vstack([digits.test_x, digits.test_x[:, permutation]]), np.tile(digits.test_y % 2, 2)
    assert learner.evaluate(test_x, test_y)["accuracy"] > 0.93


def test_learn_mixed_old_and_new_labels_retains_every_label(digits):
    learner = create_learner()
    for labels in ((0, 1, 2), (2, 3), (0,), (4,)):
        learner.learn(*digits.get_train(*labels))
    assert min(digits.compute_accuracy(learner, label) for label in range(5)) > 0.9


def test_learn_many_small_increments_of_old_labels_retains_accuracy(digits):
    learner = create_learner()
    learner.learn(digits.x[:1000], digits.y[:1000])
    initial_accuracy = digits.compute_accuracy(learner, *range(10))
    for start in range(1000, 1080, 5):
        learner.learn(digits.x[start : start + 5], digits.y[start : start + 5])
    assert digits.compute_accuracy(learner, *range(10)) > initial_accuracy - 0.01


def test_learn_stream_of_fifty_tasks_creates_fifty_groups():
    rng = np.random.default_rng(0)
    y = np.concatenate([rng.permutation(np.arange(120) % 3) + 3 * task for task in range(50)])
    x = rng.normal(size=(150, 12))[y] + 0.2 * rng.normal(size=(len(y), 12))
    learner = create_learner(window=40, epochs=10, rate=0.02)
    learner.learn(x, y, stream=True)
    assert get_group_labels(learner) == np.arange(150).reshape(50, 3).tolist()


def test_learn_stream_of_short_overlapping_tasks_creates_one_group_per_task():
    rng = np.random.default_rng(0)
    y = np.concatenate([rng.permutation(np.arange(300) % 3) + 3 * task for task in range(12)])
    y = y[np.argsort(np.arange(len(y)) + rng.normal(0, 40, len(y)))]  # every window has rows of several tasks
    learner = create_learner(epochs=20, rate=0.01)
    learner.learn(rng.normal(size=(36, 12))[y] + 0.2 * rng.normal(size=(len(y), 12)), y, stream=True)
    group_tasks = [
        {np.bincount(y[slice(*minimum["row_range"])] // 3).argmax() for minimum in group}
        for group in learner.get_model().method.expert_groups
    ]
    assert group_tasks == [{task} for task in range(12)]


@pytest.mark.parametrize(
    ("setting", "value"), [("dropout", 0.3), ("input_noise", 0.3), ("gradient_noise", 0.3), ("relative_noise", 9.0)]
)
def test_noise_setting_increases_dispersion_of_minima(setting, value):
    """Without noise, full-batch descent converges to one point. Relative noise must be large to prevent that."""
    x = np.random.default_rng(0).normal(size=(32, 3, 1))
    descent_settings = {"epochs": 800, "optimiser": "sgd", "momentum": 0, "schedule": "constant", "rate": 0.01}

    def measure_dispersion(**settings):
        learner = create_learner(backbone="linear", burn_in=0.8, **descent_settings, **settings)
        learner.learn(x, target=x.sum((1, 2)))
        minima = [minimum for group in learner.get_model().method.expert_groups for minimum in group]
        return float(torch.stack([minimum["weights"]["head.weight"] for minimum in minima]).std(0).sum())

    assert measure_dispersion(**{setting: value}) > 2 * measure_dispersion()


def test_cyclic_schedule_stores_minimum_at_end_of_each_cycle(text_backbone, monkeypatch):
    settings = {"rate": 0.02, "epochs": 2, "rank": 4, "schedule": "cyclic", "batch_size": 2, "burn_in": 0}
    learner, rates, snapshot_steps = Learner(backbone=text_backbone, tune="lora", **settings), [], []
    update, create_expert = driftnet.DriftNet.update, driftnet.create_expert
    monkeypatch.setattr(driftnet.DriftNet, "update", lambda self, rate: rates.append(rate) or update(self, rate))
    monkeypatch.setattr(
        driftnet, "create_expert", lambda *args: snapshot_steps.append(len(rates)) or create_expert(*args)
    )
    learner.learn(*make_sentences("weather", "food", row_count=16))
    assert snapshot_steps == [step for step, rate in enumerate(rates) if step and rate < 1e-4] + [len(rates)]
    assert len(snapshot_steps) == 8


def test_learn_with_custom_module_trains_and_saves_a_copy(digits, tmp_path):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(64, 48), nn.BatchNorm1d(48), nn.ReLU())
    initial_weight = module[0].weight.clone()
    learner = Learner("driftnet", backbone=module, epochs=10)
    for pair in CLASS_PAIRS:
        learner.learn(*digits.get_train(*pair))
    learner.save(tmp_path / "model")
    assert torch.equal(module[0].weight, initial_weight)
    assert digits.compute_accuracy(Learner.load(tmp_path / "model", backbone=module), *range(10)) > 0.93


@pytest.mark.parametrize("rotations", [True, False])
def test_predict_on_pixels_routes_each_row_independently(digit_images, rotations, tmp_path):
    settings = {"width": 8, "epochs": 8, "batch_size": 32, "rate": 0.01, "minima": 2, "augment": "none"}
    learner = Learner("driftnet", backbone="cnn", rotations=rotations, **settings)
    for pair in CLASS_PAIRS[:3]:
        learner.learn(*digit_images.get_train(*pair))
    learner.save(tmp_path / "model")
    loaded = Learner.load(tmp_path / "model")
    assert digit_images.compute_accuracy(loaded, *range(6)) > 0.9
    x = digit_images.test_x[:60]
    single_row_probabilities = np.vstack([loaded.predict_proba(row[None]) for row in x[:8]])
    np.testing.assert_allclose(single_row_probabilities, learner.predict_proba(x)[:8], atol=0.01)
    loaded.forget(0, 1, 2)
    assert digit_images.compute_accuracy(loaded, 3, 4, 5) > 0.9


def test_feed_invalid_batch_raises_and_keeps_pending_batches(digits):
    learner = create_learner()
    learner.feed(*digits.get_train(0, 1))
    with pytest.raises(DataError, match="infinity"):
        learner.feed(np.full((1, 64), np.inf), [0])
    assert learner.info()["rows"] == len(digits.get_train(0, 1)[1])


def test_learn_targets_far_outside_initial_scale_raises_data_error():
    learner = create_learner()
    learner.learn([[0.0]], target=[0.0])
    with pytest.raises(DataError, match="times the scale of the first dataset"):
        learner.learn([[1.0], [2.0]], [3e5, 4e5])
