"""BERT on ONNX Runtime, against the transformers implementation."""

import os
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from lifelong import Learner
from lifelong.encoders.bert import OnnxBert, create_inputs
from lifelong.encoders.text import TextEmbedder
from lifelong.encoders.tokens import pad_token_ids
from tests.encoders.support import create_embedder
from tests.support import TOPICS, make_sentences, spawn_cli, write_csv

TEXTS = ["", "Où est ma carte ?", "word " * 400, *make_sentences(*TOPICS, row_count=3)[0]]


@pytest.fixture(scope="module")
def default_embedder():
    return create_embedder(TextEmbedder, TextEmbedder.default_backbone, layers=(-1, 0, 2, 4))


def test_embed_with_default_backbone_matches_transformers(default_embedder):
    options = {"is_inference_only": False, "use_float32": True, "layers": default_embedder.layers}
    expected = create_embedder(TextEmbedder, TextEmbedder.default_backbone, **options).embed(TEXTS)
    assert isinstance(default_embedder.model, OnnxBert)
    torch.testing.assert_close(default_embedder.embed(TEXTS), expected, atol=1e-5, rtol=0)
    cosines = (default_embedder.approximate.embed(TEXTS) * expected).view(len(TEXTS), 4, -1).sum(2)
    assert 0.98 < cosines.min() < 0.9999


@settings(max_examples=12)
@given(lengths=st.lists(st.integers(1, 40), min_size=2, max_size=3), thread_count=st.integers(1, 2))
def test_embed_in_int8_does_not_depend_on_batch_or_threads(default_embedder, lengths, thread_count):
    model, generator = default_embedder.approximate.model, np.random.default_rng(lengths)
    sequences = [generator.integers(1000, 9000, length) for length in lengths]
    alone = model.embed_rows(pad_token_ids(sequences[-1:]), 1)
    together = model.run_batches([create_inputs(pad_token_ids(sequences))], thread_count)
    np.testing.assert_allclose(together[-1:], alone, atol=1e-6)


def test_embed_rows_on_several_threads_keeps_order(text_backbone):
    model, generator = create_embedder(TextEmbedder, text_backbone).model, np.random.default_rng(0)
    token_ids = pad_token_ids([generator.integers(0, 9, length) for length in generator.integers(1, 30, 100)])
    np.testing.assert_allclose(
        model.embed_rows(token_ids, 3), model.run_batches([create_inputs(token_ids)], 1), atol=1e-6
    )


def test_approximate_of_unmeasured_backbone_is_float32(text_backbone):
    embedder = create_embedder(TextEmbedder, text_backbone, layers=(-1, 0))
    assert embedder.approximate is embedder


def test_forget_data_with_default_backbone_subtracts_float32_features():
    learner, (texts, labels) = Learner(features=64), make_sentences(*TOPICS, row_count=3)
    learner.learn(texts[::2], labels[::2])
    expected = learner.get_model().method.head.moments.sums
    learner.learn(texts[1::2], labels[1::2])
    learner.forget_data(texts[1::2][::-1], labels[1::2][::-1])
    assert torch.equal(learner.get_model().method.head.moments.sums, expected)


@pytest.mark.parametrize(
    ("rename_weight", "uses_onnx"),
    [("bert.{}".format, True), (lambda name: name.replace("Norm.weight", "Norm.gamma"), False)],
    ids=["prefixed", "legacy"],
)
def test_embedder_with_other_weight_names_gives_same_features(rename_weight, uses_onnx, text_backbone, tmp_path):
    weights_path = shutil.copytree(text_backbone, tmp_path / "copy") / "model.safetensors"
    weights = {rename_weight(name): weight.clone() for name, weight in load_file(weights_path).items()}
    save_file(weights, weights_path, {"format": "pt"})
    embedder = create_embedder(TextEmbedder, weights_path.parent)
    texts, _ = make_sentences(*TOPICS)
    assert isinstance(embedder.model, OnnxBert) == uses_onnx
    torch.testing.assert_close(embedder.embed(texts), create_embedder(TextEmbedder, text_backbone).embed(texts))


def test_learn_command_with_bert_on_cpu_does_not_import_transformers(text_backbone, tmp_path):
    path = write_csv(tmp_path / "texts.csv", zip(*make_sentences(*TOPICS), strict=True), ["text", "label"])
    learner = Learner(backbone=text_backbone, features=64)
    learner.learn(["rain rain"], ["weather"])
    learner.save(tmp_path / "model")
    prelude = (  # creates a model with the default backbone, before the command extends one with a checked backbone
        "import sys; sys.modules['transformers'] = None; from lifelong import Learner; "
        "print(Learner(features=64).learn(['rain', 'soup'], ['weather', 'food']).new_labels)"
    )
    process = spawn_cli("learn", tmp_path / "model", path, prelude=prelude, env=os.environ | {"LIFELONG_DEVICE": "cpu"})
    stdout, stderr = process.communicate()
    assert "['weather', 'food']" in stdout and "Learned 60 rows" in stdout, stderr
