import json
import re
import subprocess
import sys
from dataclasses import dataclass
from importlib.metadata import EntryPoint
from pathlib import Path

import numpy as np
import onnx
import pytest
import transformers
from PIL import Image

from lifelong import Learner
from lifelong.errors import ConfigError
from lifelong.export import export_model
from lifelong.methods.trained import Trained
from tests.encoders.support import save_image_model, save_sentence_model
from tests.export.support import make_long_texts, make_mixed_table
from tests.support import TOPICS, make_sentences, write_images

SMALL_SETTINGS = {"features": 128}


@dataclass(kw_only=True, eq=False)
class ClippedGradient(Trained):
    """A plug-in method that changes only the training."""

    def adjust_gradient(self, gradient):
        gradient.clamp_(-0.1, 0.1)


@dataclass(kw_only=True, eq=False)
class CustomPrediction(Trained):
    """A plug-in method that overrides `predict`, but not `build_export_module`."""

    def predict(self, x, task_id, pool_size):
        return super().predict(-x, task_id, pool_size)


@pytest.fixture(autouse=True)
def install_plugins(monkeypatch):
    targets = {"clipped": "ClippedGradient", "custom": "CustomPrediction"}
    plugins = [EntryPoint(name, f"{__name__}:{target}", "lifelong.methods") for name, target in targets.items()]
    monkeypatch.setattr("lifelong.methods.entry_points", lambda group: plugins)


def run_onnx(path, input_expression):
    """Run the example in the docs on `input_expression`, in a process that must not import PyTorch."""
    document = (Path(__file__).parents[2] / "docs/shipping.md").read_text()
    example = next(block for block in re.findall(r"```python\n(.*?)```", document, re.DOTALL) if "onnxruntime" in block)
    lines = [
        example.replace("support.onnx", str(path)),
        "import sys; assert 'torch' not in sys.modules",
        f"print(json.dumps([output.tolist() for output in session.run(None, {input_expression})]))",
    ]
    return json.loads(subprocess.check_output([sys.executable], input="\n".join(lines).encode()).splitlines()[-1])


@pytest.mark.parametrize("method", ["analytic", "driftnet", "er", "clipped"])
def test_export_model_table_matches_learner(method, tmp_path):
    learner = Learner(method, **(SMALL_SETTINGS if method in ("analytic", "driftnet") else {}))
    for labels in ("abc", "de"):
        learner.learn(make_mixed_table(*labels))
    learner.forget("b")
    learner.rename("d", "e")
    export_model(learner, tmp_path / "model.onnx")
    table = make_mixed_table(*"abcdez", seed=1)
    rows = [
        [a, b, 3 if word == "3" else word] for a, b, word in zip(table["a"], table["b"], table["word"], strict=True)
    ]
    probabilities, is_unknown = run_onnx(tmp_path / "model.onnx", f"encode_table({rows})")
    np.testing.assert_allclose(probabilities, learner.predict_proba(table), atol=0.01)
    assert np.mean(np.equal(is_unknown, learner.predict_table(table)["unknown"])) > 0.98


@pytest.mark.parametrize(("method", "task"), [("custom", None), ("finetune", "first")])
def test_export_model_custom_prediction_or_task_names_raises_config_error(method, task, tmp_path):
    learner = Learner(method, epochs=1)
    learner.learn(make_mixed_table("a", "b"), task=task)
    with pytest.raises(ConfigError, match=f"This {method} model cannot be exported"):
        export_model(learner, tmp_path / "model.onnx")
    assert not any(tmp_path.iterdir())


def test_export_text_model_matches_learner_and_has_no_local_paths(cli, text_backbone, tmp_path):
    learner, texts = Learner(backbone=text_backbone, **SMALL_SETTINGS), make_long_texts()
    learner.learn(*make_sentences(*TOPICS))
    learner.save("model")
    cli("export", "model", "--output", "model.onnx")
    for batch in (texts, texts[:1]):  # one short text has only the inputs "input_ids" and "attention_mask"
        probabilities, is_unknown = run_onnx(tmp_path / "model.onnx", f"encode_texts({batch})")
        np.testing.assert_allclose(probabilities, learner.predict_proba(batch), atol=0.01)
        assert is_unknown == learner.predict_table(batch)["unknown"]
    assert sys.prefix.encode() not in (tmp_path / "model.onnx").read_bytes()


def test_export_model_images_matches_learner(tmp_path):
    processor = transformers.BitImageProcessorPil(size={"shortest_edge": 20}, crop_size=16)
    save_image_model(tmp_path / "backbone", "dinov2", processor)
    learner = Learner(backbone=tmp_path / "backbone", **SMALL_SETTINGS)
    directory = write_images(tmp_path / "images", "red", "green")
    learner.learn(directory)
    bordered_image = Image.new("RGB", (90, 30), "green")  # the processor crops the border away
    bordered_image.paste("red", (30, 0, 60, 30))
    bordered_image.save(directory / "red" / "bordered.png")
    export_model(learner, tmp_path / "model.onnx")
    probabilities, _ = run_onnx(tmp_path / "model.onnx", f"encode_images({sorted(map(str, directory.glob('*/*')))})")
    np.testing.assert_allclose(probabilities, learner.predict_proba(directory), atol=0.03)


def test_export_model_with_prompt_and_dense_module_over_size_limit_writes_weights_separately(tmp_path, monkeypatch):
    from sentence_transformers.sentence_transformer.modules import Dense

    prompt = {"prompts": {"query": "query "}, "default_prompt_name": "query", "include_prompt": False}
    save_sentence_model(tmp_path / "backbone", "lasttoken", [Dense(32, 24)], **prompt)
    learner = Learner(backbone=tmp_path / "backbone", **SMALL_SETTINGS)
    learner.learn(*make_sentences(*TOPICS))
    monkeypatch.setattr("lifelong.export.onnx._MAX_INLINE_WEIGHT_BYTES", 1000)
    export_model(learner, tmp_path / "model.onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["backbone", "model.onnx", "model.onnx.data"]
    initializers = onnx.load(tmp_path / "model.onnx", load_external_data=False).graph.initializer
    assert max(len(initializer.raw_data) for initializer in initializers) < 1000
    texts = ["rain [SEP] soup", "goal", "bread rice sun cloud team", *make_long_texts()]
    probabilities, _ = run_onnx(tmp_path / "model.onnx", f"encode_texts({texts})")
    np.testing.assert_allclose(probabilities, learner.predict_proba(texts), atol=0.03)


def test_export_model_regression_predicts_in_target_units(tmp_path):
    x = np.random.default_rng(0).normal(size=(200, 2))
    learner = Learner(**SMALL_SETTINGS)
    learner.learn(x, target=500 + 100 * x.sum(1))
    export_model(learner, tmp_path / "model.onnx")
    values, _ = run_onnx(tmp_path / "model.onnx", f"encode_table({(2 * x[:20]).tolist()})")
    np.testing.assert_allclose(np.ravel(values), learner.predict(2 * x[:20]), atol=0.5)
