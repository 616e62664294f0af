"""Edits of the served model."""

import pytest

from lifelong import Learner
from lifelong.serve.served_model import ServedModel
from tests.serve.conftest import DOG_ROW


def test_edit_model_reuses_learner_unless_edit_failed_or_directory_changed(model_path):
    def learn_label(learner, label):
        learner.learn([DOG_ROW], [label], again=True)
        return learner

    served = ServedModel(model_path)
    served.stop_polling()
    with served.edit_model() as first:
        learn_label(first, "emu")
    with pytest.raises(KeyError), served.edit_model() as second:
        learn_label(second, "unsaved")
        raise KeyError
    assert second is first and "unsaved" not in served.current.model.registry.labels
    with served.edit_model() as learner:
        learn_label(learner, "gnu")
    with Learner.editing(model_path) as other:
        learn_label(other, "yak")
    with served.edit_model() as learner:
        learn_label(learner, "zebra")
    assert served.current.info["labels"] == Learner.load(model_path).classes_
    assert set(served.current.info["labels"]) == {"cat", "dog", "emu", "gnu", "yak", "zebra"}
