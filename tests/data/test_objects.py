"""Python objects as data and labels."""

import numpy as np
import pandas as pd
import pytest
import torch

from lifelong import DataError, Learner


@pytest.fixture
def learner():
    learner = Learner(features=64)
    learner.learn(torch.tensor([[0.0], [5.0], [10.0], [15.0]]), [np.int64(7), "x", 2.5, True])
    return learner


def test_predict_with_mixed_labels_returns_python_types(learner):
    labels = learner.predict(np.array([0, 5, 10, 15]))
    assert [(label, type(label)) for label in labels] == [(7, int), ("x", str), (2.5, float), (True, bool)]


def test_learn_with_wrong_label_count_raises_data_error(learner):
    with pytest.raises(DataError, match="2 rows but 3 values"):
        learner.learn([[1], [2]], ["a", "b", "c"])


def test_predict_with_bare_string_suggests_list(learner):
    with pytest.raises(DataError, match="wrap it in a list"):
        learner.predict("one long text " * 100)


def test_learn_with_pytorch_dataset_uses_its_labels():
    learner = Learner(features=64)
    learner.learn(torch.utils.data.TensorDataset(torch.eye(3), torch.tensor([4, 5, 6])))
    assert learner.predict(torch.eye(3)) == [4, 5, 6]


def test_learn_with_single_column_frame_uses_it_as_labels():
    assert Learner(features=32).learn([[1], [2]], pd.DataFrame({"y": ["a", "b"]})).new_labels == ["a", "b"]


@pytest.mark.parametrize(
    "labels", [[["a"], ["b", "c"]], [["a", "b"], ["c"]], ["a", ["b", "c"]], [[], ["a"]], [np.ones(1), np.ones(2)]]
)
def test_learn_with_ragged_labels_raises_data_error(labels):
    with pytest.raises(DataError, match="one label per row"):
        Learner(features=32).learn([[1], [2]], labels)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn])
def test_predict_with_reduced_precision_tensor_reads_its_values(learner, dtype):
    inputs = torch.tensor([[0.0], [5.0]]).to(dtype)
    assert learner.predict(inputs) == learner.predict(list(inputs)) == [7, "x"]


@pytest.mark.parametrize("rows", [[[1, 2], [3]], [[[1], [2, 3]], [[1], [2]]], [{"x0": 1}, [2]]])
def test_predict_with_ragged_rows_raises_data_error(learner, rows):
    with pytest.raises(DataError, match="rows"):
        learner.predict(rows)
