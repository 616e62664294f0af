"""Checkpoints whose weights do not match their architecture."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from lifelong import Learner, ModelFormatError
from tests.encoders.support import save_sentence_model, update_json
from tests.support import write_images


def rename_weights(directory, old_text, new_text):
    path = directory / "model.safetensors"
    weights = load_file(path)
    assert any(old_text in name for name in weights)
    save_file({name.replace(old_text, new_text): weight.clone() for name, weight in weights.items()}, path)


@pytest.mark.parametrize("tune", ["head", "lora"])
@pytest.mark.parametrize("old_text", ["encoder.", "query.bias", "embeddings.LayerNorm.weight"])
def test_learn_with_unmatched_text_weights_raises_model_format_error(old_text, tune, text_backbone, tmp_path):
    rename_weights(shutil.copytree(text_backbone, tmp_path / "backbone"), old_text, "other.")
    with pytest.raises(ModelFormatError, match=rf'do not match its architecture: the checkpoint lacks "\S*{old_text}'):
        Learner(backbone=tmp_path / "backbone", tune=tune).learn(["rain sun"], ["weather"])


def test_learn_with_unmatched_sentence_transformer_weights_raises_model_format_error(tmp_path):
    save_sentence_model(tmp_path, "max", model_type="mpnet")
    rename_weights(tmp_path, "layer.1.", "block.1.")
    with pytest.raises(ModelFormatError, match=r'the checkpoint lacks "encoder\.layer\.1\.'):
        Learner(backbone=tmp_path).learn(["rain sun"], ["weather"])


def test_learn_with_unmatched_image_weights_raises_model_format_error(image_backbone, tmp_path):
    rename_weights(shutil.copytree(image_backbone, tmp_path / "backbone"), "cls_token", "class_token")
    with pytest.raises(ModelFormatError, match=r'the checkpoint lacks "embeddings\.cls_token"'):
        Learner(backbone=tmp_path / "backbone").learn(write_images(tmp_path / "images", "red"))


def test_learn_answers_without_output_layer_raises_model_format_error(language_models, tmp_path):
    rename_weights(shutil.copytree(language_models["llama"], tmp_path / "backbone"), "lm_head", "score")
    with pytest.raises(ModelFormatError, match=r'the checkpoint lacks "lm_head\.weight"'):
        Learner(backbone=tmp_path / "backbone").learn(["soup"], answer=["rice"])


def test_learn_with_weights_of_other_shapes_raises_model_format_error(text_backbone, tmp_path):
    update_json(shutil.copytree(text_backbone, tmp_path / "backbone") / "config.json", intermediate_size=64)
    with pytest.raises(ModelFormatError, match=r"shapes of its weights do not match config\.json"):
        Learner(backbone=tmp_path / "backbone").learn(["rain"], ["weather"])
