"""Image embeddings, compared with those of transformers, timm and sentence-transformers."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch.nn.functional import normalize

from lifelong import ConfigError
from lifelong.encoders.image import ImageEmbedder
from lifelong.encoders.text import TextEmbedder
from tests.encoders.support import (
    TEXTS,
    VIT_SIZES,
    assert_same_embeddings,
    create_embedder,
    make_images,
    save_dual_encoder,
    save_image_model,
)

IMAGES = make_images()
PIL_IMAGES = list(map(Image.fromarray, IMAGES))
CNN_SIZES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
CROPPING = {"size": {"shortest_edge": 20}, "crop_size": 16}


def process_images(processor):
    return [processor(images=image, return_tensors="pt") for image in PIL_IMAGES]


def save_and_process(directory, model_type, sizes, processor, model_class=transformers.AutoModel):
    """Return the saved model, and the processor's output for `IMAGES`."""
    return save_image_model(directory, model_type, processor, sizes, model_class), process_images(processor)


@pytest.mark.parametrize(
    ("model_type", "sizes"),
    [
        ("dinov2", VIT_SIZES),
        ("beit", VIT_SIZES),
        ("convnext", CNN_SIZES | {"num_stages": 2}),
        ("resnet", CNN_SIZES | {"embedding_size": 8}),
        ("swin", {"image_size": 16, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 2}),
        ("siglip_vision_model", VIT_SIZES),
    ],
)
def test_embed_matches_pooled_output_of_transformers(model_type, sizes, tmp_path):
    model, inputs = save_and_process(tmp_path, model_type, sizes, transformers.BitImageProcessorPil(**CROPPING))
    embedder = create_embedder(ImageEmbedder, tmp_path)
    assert_same_embeddings(embedder.embed(IMAGES), torch.cat([model(**row).pooler_output for row in inputs]))
    assert embedder.layer_count == sizes.get("num_hidden_layers", 1)


@pytest.mark.parametrize(
    ("options", "is_opaque"),
    [
        ({"do_normalize": False}, False),
        ({"do_rescale": False, "image_mean": [120, 110, 100], "image_std": [60, 50, 40]}, False),
        ({"size": {"height": 16, "width": 24}, "do_center_crop": False, "resample": 0}, False),
        ({"size": {"shortest_edge": 12}}, False),
        ({"do_center_crop": False}, True),
    ],
    ids=["unnormalized", "unscaled", "rectangular", "padded", "variable-size"],
)
def test_embed_follows_processor_options(options, is_opaque, tmp_path):
    processor = transformers.BitImageProcessorPil(**CROPPING | options)
    model, inputs = save_and_process(tmp_path, "dinov2", VIT_SIZES, processor)
    embedder = create_embedder(ImageEmbedder, tmp_path)
    assert_same_embeddings(embedder.embed(IMAGES), torch.cat([model(**row).pooler_output for row in inputs]))
    assert embedder.pipeline.is_opaque == is_opaque


def test_embed_with_floating_point_resizing_is_exact_if_frozen_and_close_with_lora(tmp_path):
    processor = transformers.DINOv3ViTImageProcessor(size={"height": 16, "width": 16})
    model, inputs = save_and_process(tmp_path, "dinov3_vit", VIT_SIZES, processor)
    expected = torch.cat([model(**row).pooler_output for row in inputs])
    assert_same_embeddings(create_embedder(ImageEmbedder, tmp_path).embed(IMAGES), expected)
    adaptable = create_embedder(ImageEmbedder, tmp_path, is_inference_only=False, use_float32=True)
    assert adaptable.preprocess(IMAGES).dtype == torch.uint8
    assert_same_embeddings(adaptable.embed(IMAGES), expected, tolerance=0.005)


@pytest.mark.parametrize(
    ("model_type", "model_class"),
    [("vit", transformers.AutoModelForImageClassification), ("vit_mae", transformers.AutoModelForPreTraining)],
)
def test_embed_without_pooled_output_gives_class_token_of_whole_image(model_type, model_class, tmp_path):
    sizes = VIT_SIZES | {"decoder_hidden_size": 16, "decoder_num_hidden_layers": 1, "decoder_intermediate_size": 16}
    processor = transformers.ViTImageProcessorPil(size=16)
    model, inputs = save_and_process(tmp_path, model_type, sizes, processor, model_class)
    model.config.mask_ratio = 0.0
    embedder = create_embedder(ImageEmbedder, tmp_path)
    expected = torch.cat([model.base_model(**row).last_hidden_state[:, 0] for row in inputs])
    assert_same_embeddings(embedder.embed(IMAGES), expected)
    assert torch.equal(embedder.embed(IMAGES), embedder.embed(IMAGES))


@pytest.mark.parametrize("model_type", ["clip", "siglip"])
def test_embed_with_dual_encoder_matches_get_image_features(model_type, tmp_path):
    model, processor = save_dual_encoder(tmp_path, model_type)
    assert [path.name for path in tmp_path.glob("*processor_config.json")] == ["processor_config.json"]
    expected = model.get_image_features(**processor(images=PIL_IMAGES, return_tensors="pt")).pooler_output
    assert_same_embeddings(create_embedder(ImageEmbedder, tmp_path).embed(IMAGES), expected)


def test_embed_with_clip_tower_keeps_projection(tmp_path):
    processor, model_class = transformers.CLIPImageProcessorPil(**CROPPING), transformers.CLIPVisionModelWithProjection
    model, inputs = save_and_process(tmp_path, "clip_vision_model", VIT_SIZES, processor, model_class)
    expected = torch.cat([model(**row).image_embeds for row in inputs])
    assert_same_embeddings(create_embedder(ImageEmbedder, tmp_path).embed(IMAGES), expected)


def test_embed_with_clip_in_sentence_transformers_matches_encode(tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense

    save_dual_encoder(tmp_path, "clip")
    model = SentenceTransformer(modules=[*SentenceTransformer(str(tmp_path), device="cpu"), Dense(20, 8)], device="cpu")
    model.max_seq_length = 12
    model.save(str(tmp_path), create_model_card=False)
    model = SentenceTransformer(str(tmp_path), device="cpu")
    assert_same_embeddings(create_embedder(ImageEmbedder, tmp_path).embed(IMAGES), model.encode(PIL_IMAGES))
    assert_same_embeddings(create_embedder(TextEmbedder, tmp_path).embed(TEXTS), model.encode(TEXTS))


@pytest.mark.parametrize("architecture", ["test_resnet", "test_vit"])
def test_embed_with_timm_model_matches_timm(architecture, tmp_path):
    import timm

    torch.manual_seed(0)
    model = timm.create_model(architecture).eval().requires_grad_(False)
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model.forward_head(model.forward_features(torch.stack(list(map(transform, PIL_IMAGES)))), True)
    embedder = create_embedder(ImageEmbedder, tmp_path)
    assert_same_embeddings(embedder.embed(IMAGES), expected)
    assert embedder.layer_count == 1


def test_embed_with_layers_concatenates_patch_means_and_class_tokens(tmp_path):
    sizes, processor = VIT_SIZES | {"num_register_tokens": 2}, transformers.BitImageProcessorPil(**CROPPING)
    model, inputs = save_and_process(tmp_path, "dinov2_with_registers", sizes, processor)
    output = model(torch.cat([row["pixel_values"] for row in inputs]), output_hidden_states=True)
    blocks = (
        output.pooler_output,
        model.layernorm(output.hidden_states[1][:, 0]),
        output.hidden_states[1][:, 3:].mean(1),
    )
    embedder = create_embedder(ImageEmbedder, tmp_path, layers=(-1, -2, 1))
    torch.testing.assert_close(embedder.embed(IMAGES), torch.cat(list(map(normalize, blocks)), 1))


def test_preprocess_very_thin_image_resizes_only_its_center(tmp_path, monkeypatch):
    save_and_process(tmp_path, "dinov2", VIT_SIZES, transformers.BitImageProcessorPil(**CROPPING))
    resize, sizes = Image.Image.resize, []
    monkeypatch.setattr(
        Image.Image,
        "resize",
        lambda image, size, *args, **options: (sizes.append(size), resize(image, size, *args, **options))[1],
    )
    image = np.zeros((1, 100_000, 3), np.uint8)
    image[:, 49_900:50_100] = 200
    assert (create_embedder(ImageEmbedder, tmp_path, is_inference_only=False).preprocess([image]) == 200).all()
    assert max(map(max, sizes)) == 64 * 20


def test_embed_with_model_that_rejects_rgb_pixels_raises_config_error(tmp_path):
    save_image_model(tmp_path, "vit", transformers.ViTImageProcessorPil(size=16), VIT_SIZES | {"num_channels": 1})
    with pytest.raises(ConfigError, match=r"must embed this kind of input.*channel"):
        create_embedder(ImageEmbedder, tmp_path).embed(IMAGES)


def test_embed_with_backbone_of_other_modality_raises_config_error(text_backbone, image_backbone):
    with pytest.raises(ConfigError, match="must be an image model"):
        create_embedder(ImageEmbedder, text_backbone).embed(IMAGES)
    with pytest.raises(ConfigError, match="must be a text model"):
        create_embedder(TextEmbedder, image_backbone).embed(TEXTS)
