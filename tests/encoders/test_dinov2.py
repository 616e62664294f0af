"""The default image backbone on ONNX Runtime, against transformers."""

import numpy as np
import onnxruntime
import pytest
import torch
import transformers

from lifelong import Learner
from lifelong.encoders.dinov2 import DINOV2_FINGERPRINT, Dinov2Embedder
from lifelong.encoders.hub import PretrainedBackbone
from lifelong.encoders.image import ImageEmbedder
from lifelong.export import export_model
from tests.encoders.support import create_embedder, make_images, save_image_model


def test_embed_with_default_backbone_matches_transformers():
    name, images = ImageEmbedder.default_backbone, make_images()[1:2]
    embedder = create_embedder(Dinov2Embedder, name)
    assert embedder.backbone.fingerprint == DINOV2_FINGERPRINT
    torch.testing.assert_close(embedder.embed(images), create_embedder(ImageEmbedder, name).embed(images))


@pytest.fixture
def learner(tmp_path, monkeypatch):
    processor = transformers.BitImageProcessorPil(size={"shortest_edge": 20}, crop_size=16)
    save_image_model(tmp_path / "backbone", "dinov2", processor)
    fingerprint = PretrainedBackbone.resolve(str(tmp_path / "backbone")).fingerprint
    monkeypatch.setattr("lifelong.encoders.encoder.DINOV2_FINGERPRINT", fingerprint)
    learner = Learner(backbone=tmp_path / "backbone", features=64, device="cpu")
    learner.learn(make_images(), ["a", "b", "c"])
    return learner


def test_export_model_with_onnx_backbone_matches_learner(learner, tmp_path):
    embedder, images = learner.get_model().encoder.embedder, make_images()
    assert isinstance(embedder, Dinov2Embedder)
    export_model(learner, tmp_path / "model.onnx")
    pixels = embedder.preprocess(images).permute(0, 2, 3, 1).numpy()
    probabilities, _ = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"pixels": pixels})
    np.testing.assert_allclose(probabilities, learner.predict_proba(images), atol=0.03)
