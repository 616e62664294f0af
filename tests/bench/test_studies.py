from lifelong import Learner
from lifelong.bench.studies import TrainingRecorder
from lifelong.storage.archive import serialize_tree


def test_training_recorder_does_not_change_model(digits):
    test_rows = {f"x{index}": column for index, column in enumerate(digits.x.T)} | {"label": digits.y}

    def train_model(is_recorded):
        learner = Learner("driftnet", features=64, width=16, epochs=3, dropout=0.2)
        recorder = TrainingRecorder(learner, test_rows)
        learner.learn(digits.x, digits.y, callbacks=[recorder] if is_recorded else [])
        assert len(recorder.build_study()["losses"]) == (3 if is_recorded else 0)
        return serialize_tree(learner.get_model().state_dict())

    assert train_model(is_recorded=True) == train_model(is_recorded=False)
