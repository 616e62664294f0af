import shutil

import pytest

from lifelong import Learner
from tests.support import make_blobs

CAT_ROW, DOG_ROW = ({"a": a, "b": b} for a, b, _ in make_blobs("cat", "dog", row_count=1))


def learn_labels(model_path, *labels):
    """Add rows with these labels to the model at `model_path`, which is created if necessary."""
    with Learner.editing(model_path, new=lambda: Learner(features=128)) as learner:
        learner.learn(dict(zip(("a", "b", "label"), zip(*make_blobs(*labels), strict=True), strict=True)))


@pytest.fixture(scope="session")
def template_path(tmp_path_factory):
    learn_labels(path := tmp_path_factory.mktemp("template") / "model", "cat", "dog")
    return path


@pytest.fixture
def model_path(tmp_path, template_path):
    """The directory of a table model with the labels cat and dog."""
    return shutil.copytree(template_path, tmp_path / "model")
