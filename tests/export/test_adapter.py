"""A backbone with a merged adapter, against the adapter itself."""

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.nn.functional import normalize

from lifelong import Learner
from lifelong.errors import ConfigError
from lifelong.export import export_model
from lifelong.networks.inference import scale_pixels
from tests.encoders.support import TEXTS, create_embedder, make_images, save_sentence_model, save_text_model


@pytest.fixture(params=["sentence", "masked_lm", "gpt2", "image"])
def backbone_and_inputs(request, tmp_path, language_models, image_backbone):
    if request.param == "image":
        return image_backbone, make_images()
    if request.param == "gpt2":
        return language_models["gpt2"], ["rain soup", "sun", "wind storm rice"]
    if request.param == "sentence":
        save_sentence_model(tmp_path / "backbone")
    else:  # its weights have a prefix, and it lacks the pooler
        save_text_model(tmp_path / "backbone", model_class=transformers.AutoModelForMaskedLM)
    return tmp_path / "backbone", [text for text in TEXTS if text]


def test_export_as_backbone_gives_adapted_embeddings(cli, tmp_path, backbone_and_inputs):
    backbone, inputs = backbone_and_inputs
    settings = {"rate": 0.02, "epochs": 3, "lora_layers": "all", "precision": "float32"}
    learner = Learner("finetune", backbone=backbone, tune="lora", **settings)
    learner.learn(inputs, ["ab"[index % 2] for index in range(len(inputs))])
    learner.save(tmp_path / "model")
    cli("export", "model", "--as-backbone", "--output", "adapted")

    body = learner.get_model().method.lora_backbone.eval()
    embedder, x = body.embedder, body.embedder.preprocess(inputs)
    merged = create_embedder(type(embedder), tmp_path / "adapted")
    with torch.no_grad():
        expected = normalize(embedder.pool_states(body.model, scale_pixels(x).to(embedder.device))).cpu()
    torch.testing.assert_close(merged.embed(inputs), expected, atol=1e-3, rtol=0)
    assert (embedder.embed(inputs) - expected).abs().max() > 0.02


def test_adapter_scale_interpolates_weights(tmp_path, image_backbone):
    learner = Learner("finetune", backbone=image_backbone, tune="lora", rate=0.02, epochs=3)
    learner.learn(make_images(), list("aba"))
    for scale in (0.25, 1):
        export_model(learner, tmp_path / str(scale), as_backbone=True, adapter_scale=scale)
    base, partial, full = (
        load_file(directory / "model.safetensors") for directory in (image_backbone, tmp_path / "0.25", tmp_path / "1")
    )
    assert len({path.stat().st_mode for path in (tmp_path / "1").iterdir()}) == 1
    assert any(not torch.equal(base[name], full[name]) for name in full)
    torch.testing.assert_close(partial, {name: base[name].lerp(full[name], 0.25) for name in full})


def test_export_as_backbone_without_adapter_fails(model_path, tmp_path):
    with pytest.raises(ConfigError, match='tune="lora"'):
        export_model(Learner.load(model_path), tmp_path / "adapted", as_backbone=True)
