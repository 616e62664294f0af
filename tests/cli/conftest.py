import pytest

from tests.support import make_blobs, make_sentences, write_csv

SMALL_OPTIONS = ("--set", "features=256")


@pytest.fixture
def table_model(cli, tmp_path):
    """The directory "model", trained on "monday.csv" with the labels cat and dog."""
    cli("learn", "model", write_csv(tmp_path / "monday.csv", make_blobs("cat", "dog")), *SMALL_OPTIONS)
    return tmp_path / "model"


@pytest.fixture
def text_model(cli, tmp_path, text_backbone):
    """The directory "texts", trained on "texts.csv" with the labels weather and food."""
    data = write_csv(tmp_path / "texts.csv", zip(*make_sentences("weather", "food"), strict=True), ("text", "label"))
    cli("learn", "texts", data, "--backbone", text_backbone, *SMALL_OPTIONS)
    return tmp_path / "texts"
