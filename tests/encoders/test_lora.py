"""Classification with LoRA, on tiny backbones with random weights."""

import numpy as np
import pytest
import torch

from lifelong import ConfigError, Learner
from lifelong.methods import list_methods, load_method
from tests.support import TOPICS, make_sentences, write_images

LORA_OPTIONS = {"tune": "lora", "rate": 0.02, "epochs": 4, "rank": 4}


@pytest.mark.parametrize("architecture", ["bert", "roberta", "gpt2", "llama"])
def test_lora_retains_old_labels_and_shares_unchanged_backbone(architecture, text_backbone, language_models, tmp_path):
    learner = Learner(backbone=language_models.get(architecture, text_backbone), **LORA_OPTIONS)
    learner.learn(*make_sentences("weather", "food"))
    backbone = learner.get_model().encoder.embedder.model
    initial_state = {name: tensor.clone() for name, tensor in backbone.state_dict().items()}
    learner.learn(*make_sentences("sport"))
    learner.save(tmp_path / "model")
    loaded = Learner.load(tmp_path / "model")
    texts, labels = make_sentences(*TOPICS, seed=1)
    assert loaded.evaluate(texts, labels)["accuracy"] > 0.9
    assert loaded.info()["groups"] == [2, 2]
    torch.testing.assert_close(dict(backbone.state_dict()), initial_state, rtol=0, atol=0)
    method = loaded.get_model().method
    frozen_pointers = {weight.data_ptr() for weight in method.network.parameters() if not weight.requires_grad}
    assert frozen_pointers == {weight.data_ptr() for weight in backbone.parameters()}
    weights = method.expert_groups[0][-1]["weights"]
    assert all("lora_" in name or name.startswith("head.") for name in weights)
    assert all(tensor.any() for tensor in weights.values())
    single_row_probabilities = np.vstack([loaded.predict_proba([text]) for text in texts[::10]])
    np.testing.assert_allclose(single_row_probabilities, loaded.predict_proba(texts)[::10], atol=0.01)


def test_lora_on_vision_transformer_retains_old_labels(image_backbone, tmp_path):
    learner = Learner(backbone=image_backbone, **LORA_OPTIONS)
    learner.learn(write_images(tmp_path / "first", "red", "green"))
    learner.learn(write_images(tmp_path / "second", "blue"))
    assert [learner.evaluate(tmp_path / name)["accuracy"] for name in ("first", "second")] == [1, 1]


@pytest.mark.parametrize("method", [name for name in list_methods() if load_method(name).tags.supports_lora])
def test_lora_with_each_supporting_method_learns_labels(method, text_backbone):
    learner, task = Learner(method, backbone=text_backbone, **LORA_OPTIONS), 0 if method == "limits" else None
    for seed in (0, 1):
        learner.learn(*make_sentences("weather", "food", row_count=10, seed=seed), task=task)
    assert learner.evaluate(*make_sentences("weather", "food", seed=2), task=task)["accuracy"] > 0.9


def test_lora_on_table_raises_config_error(digits):
    with pytest.raises(ConfigError, match="pretrained transformer"):
        Learner(tune="lora").learn(digits.x, digits.y)


def test_lora_with_unsupported_method_raises_config_error():
    with pytest.raises(ConfigError, match='lrfr method does not support `tune="lora"`'):
        Learner("lrfr", tune="lora")
