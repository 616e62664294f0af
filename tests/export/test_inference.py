"""The inference-only export."""

import numpy as np
import pytest

from lifelong import ConfigError, Learner, contract
from lifelong.export import export_model
from tests.support import read_directory


def test_export_inference_only_has_no_sums_fingerprints_or_history(cli, model_path, tmp_path):
    cli("export", model_path, "--inference-only", "--output", "deployed")
    learner, exported = Learner.load(model_path), Learner.load(tmp_path / "deployed")
    assert np.array_equal(exported.predict_proba("rows.csv"), learner.predict_proba("rows.csv"))
    model, content = learner.get_model(), b"".join(read_directory(tmp_path / "deployed").values())
    moments, keys = model.method.head.moments, model.row_index.read_entries()["key"]
    traces = [moments.sums[0].numpy(), moments.gram_blocks[0][0].numpy(), *keys, np.bytes_("rows.csv")]
    assert not any(trace.tobytes() in content for trace in traces)
    assert len(exported.get_history()) == 1
    for arguments in (["learn", "deployed", "rows.csv"], ["undo", "deployed"], ["forget", "deployed", "cat"]):
        assert "inference-only export" in cli(*arguments, exit_code=2).stderr


def test_export_inference_only_replaces_export_but_not_trainable_model(model_path, tmp_path):
    learner = Learner.load(model_path)
    export_model(learner, tmp_path / "deployed", inference_only=True)
    learner.forget("cat")
    export_model(learner, tmp_path / "deployed", inference_only=True)
    assert Learner.load(tmp_path / "deployed").classes_ == ["dog"]
    with pytest.raises(ConfigError, match="can still learn"):
        export_model(learner, model_path, inference_only=True)


@pytest.mark.parametrize("method", ["er", "joint", "driftnet", "lrfr"])
def test_export_inference_only_of_trained_method_keeps_answers_but_no_rows(method, tmp_path):
    learner = contract.learn_tasks(contract.create_small_learner(method, epochs=1), [0, 1])
    export_model(learner, tmp_path, inference_only=True)
    x = contract.load_digit_rows(*range(4))[0]
    assert np.array_equal(Learner.load(tmp_path).predict_proba(x), learner.predict_proba(x))
    assert not contract.count_stored_rows(learner, [path.read_bytes() for path in tmp_path.glob("*.safetensors")], x)
