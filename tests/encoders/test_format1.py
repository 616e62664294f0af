"""A backbone that format 1 pinned keeps that format's features, even where its library defines others."""

import hashlib

import numpy as np
import torch
import transformers
from PIL import Image
from sentence_transformers.sentence_transformer.modules import Dense

from lifelong.encoders.hub import PretrainedBackbone
from lifelong.encoders.image import ImageEmbedder
from lifelong.encoders.text import TextEmbedder
from lifelong.runtime.device import Runtime
from tests.encoders.support import (
    TEXTS,
    assert_same_embeddings,
    create_embedder,
    create_tokenizer,
    make_images,
    save_dual_encoder,
    save_image_model,
    save_sentence_model,
)


def create_format1_embedder(embedder_type, directory, cache_directory=None):
    fingerprint = hashlib.sha256(hashlib.sha256((directory / "model.safetensors").read_bytes()).digest()).hexdigest()
    backbone = PretrainedBackbone(str(directory), None, fingerprint, ["model.safetensors"], feature_version=1)
    return embedder_type(backbone, Runtime.resolve("cpu", cache_directory), is_inference_only=True)


def compute_mean_states(model, token_ids):
    return torch.cat([model(torch.tensor([row])).last_hidden_state.mean(1) for row in token_ids])


def test_embed_text_ignores_pooling_mode_prompt_dense_module_and_tokenizer_limit(tmp_path):
    directory, prompt = tmp_path / "backbone", {"prompts": {"query": "query "}, "default_prompt_name": "query"}
    model = save_sentence_model(directory, "cls", [Dense(32, 32)], **prompt).eval()
    create_embedder(TextEmbedder, directory, tmp_path).embed(TEXTS)  # caches the library's features
    expected = compute_mean_states(model[0].model, create_tokenizer()(TEXTS, truncation=True, max_length=38).input_ids)
    assert_same_embeddings(create_format1_embedder(TextEmbedder, directory, tmp_path).embed(TEXTS), expected)


def test_embed_text_with_clip_gives_mean_of_tokens_that_fit(tmp_path):
    model, processor = save_dual_encoder(tmp_path, "clip")
    expected = compute_mean_states(model.text_model, [row[:12] for row in processor.tokenizer(TEXTS).input_ids])
    assert_same_embeddings(create_format1_embedder(TextEmbedder, tmp_path).embed(TEXTS), expected)


def test_embed_image_resizes_without_cropping_and_ignores_pooler(tmp_path):
    processor, images = transformers.BitImageProcessorPil(size={"shortest_edge": 20}, crop_size=16), make_images()
    model = save_image_model(tmp_path, "beit", processor)
    resized = [Image.fromarray(image).resize((16, 16), Image.Resampling.BICUBIC, reducing_gap=3) for image in images]
    pixel_values = (np.stack(resized) / 255 - processor.image_mean) / processor.image_std
    expected = model(torch.from_numpy(pixel_values).float().permute(0, 3, 1, 2)).last_hidden_state[:, 0]
    assert_same_embeddings(create_format1_embedder(ImageEmbedder, tmp_path).embed(images), expected)
