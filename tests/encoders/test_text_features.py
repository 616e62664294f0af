"""Token windows, sentence runs and the static features of `fast=True`."""

import pytest
import torch
from torch.nn.functional import normalize

from lifelong import ConfigError, Learner
from lifelong.encoders.text import TextEmbedder
from lifelong.encoders.text_features import encode_texts
from tests.encoders.support import create_embedder, save_text_model
from tests.support import TOPICS, make_sentences, write_csv


def test_encode_texts_with_long_text_averages_first_three_windows_and_last(text_backbone):
    embedder, words = create_embedder(TextEmbedder, text_backbone), " ".join(TOPICS.values()).split()
    windows = [f"{word} " * embedder.max_length for word in words[:5]] + [words[5]]
    features = {"layers": [], "layer_sizes": [32], "lexical_size": 48}
    actual = encode_texts(embedder, features, ["rain", "".join(windows), "soup"])[1]
    weights = torch.tensor([embedder.max_length] * 3 + [1]).sqrt()
    torch.testing.assert_close(actual[:32], normalize(weights @ embedder.embed(windows[:3] + windows[5:]), dim=0))
    torch.testing.assert_close(
        actual[32:48], encode_texts(embedder, features, [" ".join(words[:3] + words[5:6])])[0, 32:48]
    )


def test_learn_command_with_fast_runs_no_transformer_block(cli, text_backbone, tmp_path):
    path = write_csv(tmp_path / "texts.csv", zip(*make_sentences(*TOPICS), strict=True), ["text", "label"])
    cli("learn", "model", path, "--fast", "--backbone", text_backbone, "--set", "features=64")
    learner = Learner.load("model")
    assert learner.evaluate(*make_sentences(*TOPICS, seed=1))["accuracy"] > 0.9
    assert b"Attention" not in learner.get_model().encoder.embedder.model.graph


def test_learn_with_fast_and_table_or_other_architecture_raises_config_error(tmp_path):
    with pytest.raises(ConfigError, match="applies only to text"):
        Learner(fast=True).learn([[0.0], [1.0]], ["a", "b"])
    save_text_model(tmp_path, "roberta")
    with pytest.raises(ConfigError, match="requires a standard BERT"):
        Learner(backbone=tmp_path, fast=True).learn(*make_sentences(*TOPICS))
