"""Pinning, verifying, copying and downloading pretrained backbones."""

import json
import os
import shutil

import pytest
import torch
from huggingface_hub.utils import filter_repo_objects
from sentence_transformers.sentence_transformer.modules import Dense

from lifelong import Learner, ModelFormatError
from lifelong.encoders.hub import PretrainedBackbone
from lifelong.encoders.text import TextEmbedder
from lifelong.runtime.device import Runtime
from tests.encoders.support import TEXTS, create_embedder, save_sentence_model, update_json

SENTENCE_MODEL_FILES = """
    1_Pooling/config.json 2_Dense/config.json 2_Dense/model.safetensors config.json config_sentence_transformers.json
    model.safetensors modules.json sentence_bert_config.json tokenizer.json tokenizer_config.json
""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def saved_sentence_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sentence-model")
    save_sentence_model(directory, modules=[Dense(32, 8)])
    return directory


@pytest.fixture
def directory(saved_sentence_model, tmp_path):
    return shutil.copytree(saved_sentence_model, tmp_path / "backbone")


@pytest.mark.parametrize("file", [*SENTENCE_MODEL_FILES, "added_tokens.json"])
def test_directory_with_changed_or_added_file_raises_model_format_error(file, directory):
    state, path = PretrainedBackbone.resolve(str(directory)).state_dict(), directory / file
    mtime_ns = path.stat().st_mtime_ns if path.exists() else 0
    with path.open("ab") as stream:
        stream.write(b" ")
    os.utime(path, ns=(mtime_ns, mtime_ns))
    with pytest.raises(ModelFormatError, match="differ from those that the model was trained with"):
        _ = PretrainedBackbone(**state).directory


def test_directory_with_unrelated_new_files_is_accepted(directory):
    state = PretrainedBackbone.resolve(str(directory)).state_dict()
    shutil.copytree(directory / "2_Dense", directory / "checkpoint-500")
    for name in ("README.md", "trainer_state.json", "._tokenizer.model"):
        (directory / name).write_text("{}")
    assert PretrainedBackbone(**state).directory == directory
    assert state["files"] == SENTENCE_MODEL_FILES


def test_predict_after_tokenizer_changed_raises_model_format_error(text_backbone, tmp_path):
    backbone = shutil.copytree(text_backbone, tmp_path / "backbone")
    learner = Learner(backbone=backbone, features=32)
    learner.learn(["rain", "soup"], ["weather", "food"])
    learner.save(tmp_path / "model")
    path = backbone / "tokenizer.json"
    path.write_text(path.read_text().replace('"rain"', '"x"').replace('"soup"', '"rain"').replace('"x"', '"soup"'))
    with pytest.raises(ModelFormatError, match="tokenizer of the backbone"):
        Learner.load(tmp_path / "model").predict(["rain"])


def test_copy_to_gives_same_fingerprint_and_embeddings_without_original(directory, tmp_path):
    embedder = create_embedder(TextEmbedder, directory)
    expected = embedder.embed(TEXTS)
    embedder.backbone.copy_to(tmp_path / "copy")
    shutil.rmtree(directory)
    backbone = PretrainedBackbone(**embedder.backbone.state_dict() | {"name": str(tmp_path / "copy")})
    assert torch.equal(TextEmbedder(backbone, Runtime.resolve("cpu"), is_inference_only=True).embed(TEXTS), expected)


def test_resolve_hub_name_downloads_module_weights_and_nothing_unused(directory, tmp_path, monkeypatch):
    (directory / "2_Dense/model.safetensors").rename(directory / "2_Dense/pytorch_model.bin")
    for name in ("pytorch_model.bin", "onnx/model.onnx", "checkpoint-500/model.safetensors"):
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).touch()
    snapshot_directory, downloaded_files = tmp_path / "revision", []

    def snapshot_download(name, allow_patterns, **_):
        files = [path.relative_to(directory).as_posix() for path in directory.rglob("*.*")]
        for file in filter_repo_objects(files, allow_patterns=allow_patterns):
            (snapshot_directory / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(directory / file, snapshot_directory / file)
            downloaded_files.append(file)
        return snapshot_directory

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    backbone, local_backbone = map(PretrainedBackbone.resolve, ("someone/dense", str(directory)))
    assert sorted(downloaded_files) == local_backbone.files
    assert (backbone.revision, backbone.fingerprint) == ("revision", local_backbone.fingerprint)


@pytest.mark.parametrize(
    ("modules", "message"),
    [('[{"path": "../other"}]', "must be inside it"), ("[1]", "is malformed"), ("[", "is not valid JSON")],
)
def test_resolve_with_invalid_module_list_raises_model_format_error(modules, message, directory):
    (directory / "modules.json").write_text(modules)
    with pytest.raises(ModelFormatError, match=message):
        PretrainedBackbone.resolve(str(directory))


@pytest.mark.parametrize("library", ["transformers", "sentence-transformers"])
def test_backbone_with_custom_code_is_rejected_without_running_it(library, directory, tmp_path):
    marker_path, modules_path = tmp_path / "executed", directory / "modules.json"
    (directory / "code.py").write_text(f"open({str(marker_path)!r}, 'w')")
    if library == "transformers":
        modules_path.unlink()
        auto_map = {"AutoConfig": "code.Config", "AutoModel": "code.Model"}
        update_json(directory / "config.json", model_type="custom", auto_map=auto_map)
    else:
        modules_path.write_text(json.dumps([{"idx": 0, "name": "0", "path": "", "type": "code.Module"}]))
    with pytest.raises(ModelFormatError, match="cannot be loaded"):
        Learner(backbone=directory).learn(["rain"], ["weather"])
    assert not marker_path.exists()
