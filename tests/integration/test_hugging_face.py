"""Interoperability with Hugging Face datasets and the hub's cache layout."""

import pytest

from lifelong import Learner
from lifelong.errors import ModelFormatError
from tests.export.support import make_mixed_table
from tests.support import make_blobs, write_images


def test_learn_hugging_face_dataset_keeps_class_names(image_backbone, tmp_path):
    import datasets

    a, b, labels = zip(*make_blobs("cat", "dog"), strict=True)
    table = datasets.Dataset.from_dict({"a": a, "b": b, "label": labels}).class_encode_column("label").shuffle(seed=0)
    learner = Learner(features=128)
    learner.learn(table.select(range(40)))
    assert learner.predict({"a": a, "b": b}) == list(labels)
    paths = sorted(write_images(tmp_path, "red", "blue").glob("*/*"))
    images = datasets.Dataset.from_dict({"image": list(map(str, paths)), "label": [path.parent.name for path in paths]})
    learner = Learner(backbone=image_backbone, features=128)
    learner.learn(images.cast_column("image", datasets.Image()))
    assert learner.evaluate(tmp_path)["accuracy"] == 1


def test_load_hub_name_reads_symlinked_snapshot(tmp_path, monkeypatch):
    learner = Learner(features=128)
    learner.learn(make_mixed_table("cat", "dog"))
    learner.save(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()

    def snapshot_download(name, allow_patterns, **_):
        assert name == "someone/pets"
        for path in (path for pattern in allow_patterns for path in (tmp_path / "blobs").glob(pattern)):
            (tmp_path / "snapshot" / path.name).symlink_to(path)
        return tmp_path / "snapshot"

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    monkeypatch.chdir(tmp_path)
    assert Learner.load("someone/pets").classes_ == ["cat", "dog"]
    with pytest.raises(ModelFormatError, match="There is no model at"):
        Learner.load("snapshot/mistyped")
