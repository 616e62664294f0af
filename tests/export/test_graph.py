"""The parts of the exported graph that repeat the encoder's preprocessing."""

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

from lifelong import Learner
from lifelong.encoders.tokens import get_symbol_names
from lifelong.export.graph import ModelGraph
from lifelong.export.onnx import write_onnx
from tests.support import make_sentences


def test_write_onnx_with_vector_column_matches_learner(tmp_path):
    vectors = np.random.default_rng(0).standard_normal((80, 8), np.float32)
    learner = Learner(features=64)
    learner.learn({"embedding": list(vectors[:60]), "label": (vectors[:60, 0] > 0).tolist()})
    write_onnx(learner.get_model(), tmp_path / "model.onnx")
    probabilities, _ = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"vectors": vectors[60:]})
    np.testing.assert_allclose(probabilities, learner.predict_proba({"embedding": list(vectors[60:])}), atol=0.01)


def test_add_normalizers_spells_emoji_as_encoder_does(text_backbone):
    learner, text = Learner(backbone=text_backbone, features=64), "rain☔👍🏽 soup"
    learner.learn(*make_sentences("weather", "food"))
    graph = ModelGraph(learner.get_model())
    original = graph.embedder.tokenizer
    exported = Tokenizer.from_str(graph.add_normalizers(original.to_str()))
    assert exported.encode(text).ids == original.encode(text.translate(get_symbol_names())).ids
    assert exported.encode(text).ids != original.encode(text).ids
