"""The feature cache returns what an embedder without it computes."""

from dataclasses import replace

import pytest
import torch

from lifelong import Learner
from lifelong.encoders.cache import reuse_embeddings
from lifelong.encoders.image import ImageEmbedder
from lifelong.encoders.text import TextEmbedder
from lifelong.report import report_on
from lifelong.runtime.device import Runtime
from tests.encoders.support import TEXTS, create_embedder, make_images, save_sentence_model, update_json
from tests.support import make_sentences


def check_cached_embeddings(embedder, inputs):
    assert torch.equal(embedder.embed(inputs), replace(embedder, runtime=Runtime.resolve("cpu")).embed(inputs))


def test_embed_after_changing_any_option_or_file_does_not_reuse_features(tmp_path, monkeypatch):
    directory, cache_directory = tmp_path / "backbone", tmp_path / "cache"
    save_sentence_model(directory, "max")
    for options in ({}, {"max_tokens": 4}, {"layers": (1, -1)}):
        check_cached_embeddings(create_embedder(TextEmbedder, directory, cache_directory, **options), TEXTS)
    update_json(directory / "1_Pooling/config.json", pooling_mode="cls")
    embedder = create_embedder(TextEmbedder, directory, cache_directory)
    check_cached_embeddings(embedder, TEXTS)
    monkeypatch.setattr(TextEmbedder, "run_model", None)
    assert len(embedder.embed(TEXTS[::-1])) == len(TEXTS)


def test_embed_images_with_same_bytes_and_other_shape_does_not_reuse_features(image_backbone, tmp_path):
    image = make_images()[1]
    embedder = create_embedder(ImageEmbedder, image_backbone, tmp_path)
    check_cached_embeddings(embedder, [image, image.reshape(image.shape[1], -1, 3)])


@pytest.fixture
def encoded_row_counts(monkeypatch):
    """The number of rows in each call of the text backbone."""
    row_counts, embed_preprocessed = [], TextEmbedder.embed_preprocessed

    def count_rows(embedder, x, *arguments):
        row_counts.append(len(x))
        return embed_preprocessed(embedder, x, *arguments)

    monkeypatch.setattr(TextEmbedder, "embed_preprocessed", count_rows)
    return row_counts


def test_reuse_embeddings_lasts_until_outermost_block_ends(text_backbone, encoded_row_counts):
    embedder, texts = create_embedder(TextEmbedder, text_backbone), ["rain", "sun wind", "rain"]
    with reuse_embeddings():
        with reuse_embeddings():
            first = embedder.embed(texts)
        assert torch.equal(embedder.embed(texts[::-1]), first.flip(0))
        assert not torch.allclose(replace(embedder, max_tokens=1).embed(texts[1:2]), first[1:2])
    torch.testing.assert_close(embedder.embed(texts), first)
    assert encoded_row_counts[-3:] == [2, 1, 3]


@pytest.mark.parametrize("operation", [Learner.diff, Learner.forget_data, report_on])
def test_operation_on_several_versions_encodes_each_row_once(text_backbone, encoded_row_counts, operation):
    learner, (texts, labels) = Learner(backbone=text_backbone, features=32), make_sentences("weather", "food")
    learner.learn(texts[0::2], labels[0::2])
    learner.learn(texts[1::2], labels[1::2])
    encoded_row_counts.clear()
    operation(learner, texts[0::4], labels[0::4])
    assert sum(encoded_row_counts) == len(set(texts[0::4]))
