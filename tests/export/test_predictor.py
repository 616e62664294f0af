"""Prediction from an inference-only export without PyTorch."""

import shutil

import numpy as np
import pytest

from lifelong import ConfigError, Learner, ModelFormatError, TextPredictor
from lifelong.export import export_model
from lifelong.storage.directory import ModelDirectory
from tests.export.support import make_long_texts
from tests.support import TOPICS, make_sentences, spawn_cli


@pytest.fixture(autouse=True)
def cache_directory(monkeypatch, tmp_path):
    monkeypatch.setattr("lifelong.encoders.onnx_backbone.user_cache_path", lambda name: tmp_path / "cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def learner(text_backbone, tmp_path_factory):
    learner = Learner(backbone=shutil.copytree(text_backbone, tmp_path_factory.mktemp("model") / "bert"), features=128)
    learner.learn(*make_sentences(*TOPICS))
    return learner


@pytest.fixture(scope="module")
def export_path(learner, tmp_path_factory):
    """An export with its backbone, which has been moved. The original backbone has been deleted."""
    directory = tmp_path_factory.mktemp("export")
    export_model(learner, directory / "deployed", inference_only=True, with_backbone=True)
    learner.predict(["rain"])  # loads the backbone
    shutil.rmtree(learner.info()["backbone"])
    return (directory / "deployed").rename(directory / "moved")


def test_export_with_backbone_predicts_after_move_without_original_backbone(learner, export_path):
    texts, _ = make_sentences(*TOPICS)
    assert np.array_equal(Learner.load(export_path).predict_proba(texts), learner.predict_proba(texts))


def test_predict_texts_with_long_padded_and_blank_texts_matches_learner(learner, export_path):
    texts, options = 2 * [*make_long_texts(), " ", "rain ☔"], {"unknown_rate": 0.3, "min_confidence": 0.9}
    (expected,) = learner.predictions(texts, **options)
    for _ in range(2):  # builds the cache entry, and then reads it
        actual = TextPredictor.load(export_path).predict_texts(texts, **options)
        np.testing.assert_allclose(actual.values, expected.values, atol=0.01)
        assert (actual.labels, actual.unknown.tolist()) == (expected.labels, expected.unknown.tolist())


def test_predict_command_with_export_does_not_import_pytorch(learner, export_path):
    prelude = "import sys; sys.modules['torch'] = None"
    stdout, stderr = spawn_cli("predict", export_path, "--text", "rain sun", prelude=prelude).communicate()
    assert stdout.splitlines()[1:] and stdout.splitlines()[1].startswith(*learner.predict(["rain sun"])), stderr


def test_load_with_truncated_cache_entry_builds_it_again(export_path, cache_directory):
    TextPredictor.load(export_path)
    (path,) = cache_directory.iterdir()
    path.write_bytes((content := path.read_bytes())[:-1])
    assert TextPredictor.load(export_path).predict_texts(["rain sun"]).labels == ["weather"]
    assert path.read_bytes() == content


def test_load_with_unwritable_cache_predicts(export_path, cache_directory):
    cache_directory.write_text("a file, so no directory can be created")
    assert TextPredictor.load(export_path).predict_texts(["rain sun"]).labels == ["weather"]


def test_load_with_truncated_graph_raises_model_format_error(export_path, tmp_path):
    directory = ModelDirectory(shutil.copytree(export_path, tmp_path / "copy"))
    (directory.path / directory.read_manifest()["files"]["graph"]).write_bytes(b"\0")
    with pytest.raises(ModelFormatError, match="truncated or modified"):
        TextPredictor.load(directory.path)


def test_load_with_trainable_model_raises_config_error(model_path):
    with pytest.raises(ConfigError, match="inference-only export"):
        TextPredictor.load(model_path)


@pytest.mark.parametrize(("texts", "options"), [("rain", {}), ([], {}), (["rain"], {"unknown_rate": 2})])
def test_predict_texts_with_invalid_argument_raises_config_error(export_path, texts, options):
    with pytest.raises(ConfigError, match="must be"):
        TextPredictor.load(export_path).predict_texts(texts, **options)
