"""The tokenizer and the image resizing in an ONNX file's metadata."""

import pytest
import transformers
from tokenizers import AddedToken, Tokenizer

from lifelong.encoders.image import ImageEmbedder
from lifelong.encoders.text import TextEmbedder
from lifelong.export.preprocessing import find_resizing, serialize_tokenizer
from tests.encoders.support import create_embedder, create_tokenizer, save_image_model


@pytest.mark.parametrize("name", [TextEmbedder.default_backbone, "distilbert/distilgpt2"])
def test_serialize_tokenizer_reads_special_tokens_as_text(name):
    embedder = create_embedder(TextEmbedder, name)
    texts = ["a [SEP] b[MASK] [PAD]", "<|endoftext|> c", "word " * 600]
    encodings = Tokenizer.from_str(serialize_tokenizer(embedder.tokenizer)).encode_batch(texts)
    assert [row.ids[: sum(row.attention_mask)] for row in encodings] == embedder.tokenize(texts)
    assert len({len(row.ids) for row in encodings}) == 1


def test_serialize_tokenizer_with_added_tokens_keeps_ids():
    tokenizer = create_tokenizer().backend_tokenizer
    tokenizer.add_special_tokens([AddedToken("<turn>", normalized=True)])
    tokenizer.add_tokens(["drizzle"])
    tokenizer.encode_special_tokens = True
    exported = Tokenizer.from_str(serialize_tokenizer(tokenizer))
    assert exported.encode("rain <turn> drizzle").ids == tokenizer.encode("rain <turn> drizzle").ids
    assert tokenizer.token_to_id("drizzle") in exported.encode("drizzle").ids


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"size": {"shortest_edge": 20}}, {"size": 20, "resample": 3}),
        ({"size": {"height": 18, "width": 18}, "resample": 2}, {"size": [18, 18], "resample": 2}),
        ({"size": {"height": 16, "width": 24}, "do_center_crop": False}, {"size": [24, 16], "resample": 3}),
        ({"do_resize": False}, None),
    ],
)
def test_find_resizing_recovers_processor_options(options, expected, tmp_path):
    save_image_model(tmp_path, "dinov2", transformers.BitImageProcessorPil(crop_size=16, **options))
    assert find_resizing(create_embedder(ImageEmbedder, tmp_path)) == expected
