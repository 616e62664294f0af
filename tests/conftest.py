"""Test configuration and shared fixtures."""

import gc
import logging
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from lifelong import Learner
from tests.support import TOPICS, CommandResult, DataSplit, build_tiny_language_model, make_blobs, write_csv

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the tests run in parallel processes
os.environ["OMP_NUM_THREADS"] = "1"
os.environ.pop("LIFELONG_CACHE", None)
gc.set_threshold(100_000)  # at the default, collections over the imported libraries take up to 10% of the run


@pytest.fixture(scope="session")
def digits():
    """scikit-learn's digits, as rows of 64 numbers."""
    x, test_x, y, test_y = train_test_split(*load_digits(return_X_y=True), random_state=1)
    return DataSplit(x, y, test_x, test_y)


@pytest.fixture(scope="session")
def digit_images(digits):
    """The same digits, as uint8 images (rows, 16, 16)."""

    def upscale_images(x):
        return (x.reshape(-1, 8, 8).repeat(2, 1).repeat(2, 2) * 15).astype(np.uint8)

    return DataSplit(upscale_images(digits.x), digits.y, upscale_images(digits.test_x), digits.test_y)


@pytest.fixture(scope="session")
def shared_data_directory():
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("needs the benchmark data")
    return directory


@pytest.fixture(scope="session")
def text_backbone(tmp_path_factory):
    """The directory of a tiny, randomly initialized BERT with the vocabulary of `TOPICS`."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import BertConfig, BertModel

    directory = tmp_path_factory.mktemp("text-backbone")
    words = ["[UNK]", *" ".join(TOPICS.values()).split()]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(directory / "tokenizer.json"))
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = BertConfig(vocab_size=len(words), max_position_embeddings=34, pad_token_id=None, **sizes)
    BertModel(config).save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def language_models(tmp_path_factory):
    """The directories of tiny language models, by model type."""
    return {
        model_type: build_tiny_language_model(model_type, tmp_path_factory.mktemp(model_type))
        for model_type in ("roberta", "gpt2", "llama")
    }


@pytest.fixture(scope="session")
def image_backbone(tmp_path_factory):
    """The directory of a tiny, randomly initialized ViT for 16x16 images."""
    from transformers import ViTConfig, ViTModel

    directory = tmp_path_factory.mktemp("image-backbone")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    ViTModel(ViTConfig(image_size=16, patch_size=8, initializer_range=0.2, **sizes)).save_pretrained(directory)
    processor = '{"size": {"height": 16, "width": 16}, "image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5]}'
    (directory / "preprocessor_config.json").write_text(processor)
    return directory


@pytest.fixture
def model_path(tmp_path):
    """The directory of a table model that learned "cat" and then "dog"."""
    learner = Learner(features=256)
    for label in ("cat", "dog"):
        learner.learn(write_csv(tmp_path / "rows.csv", make_blobs(label)))
    learner.save(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """A function that runs a command in this process, in `tmp_path`, and asserts its exit code."""
    from lifelong.cli import main

    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, exit_code=0):
        monkeypatch.setattr(sys, "argv", ["lifelong", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as raised:
            main()
        result = CommandResult(raised.value.code or 0, *capsys.readouterr())
        assert result.exit_code == exit_code, result.stderr
        return result

    return run_command


@pytest.fixture
def log_messages(caplog):
    """`caplog`, capturing the package's log records from level INFO."""
    caplog.set_level(logging.INFO, "lifelong")
    return caplog
