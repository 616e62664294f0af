"""Tiny backbones with random weights, saved by their own libraries."""

import json

import numpy as np
import torch
import transformers
from PIL import Image
from torch.nn.functional import normalize

from lifelong.encoders.hub import PretrainedBackbone
from lifelong.runtime.device import Runtime
from tests.support import TOPICS

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
VIT_SIZES = SIZES | {"image_size": 16, "patch_size": 8}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "[", "]", "sep", "query", *" ".join(TOPICS.values()).split()]
TEXTS = ["rain", "", "Soup and BREAD, rice", "goal team match race " * 30, "sun cloud storm"]


def create_embedder(embedder_type, directory, cache_directory=None, **options):
    """Create the embedder that a new model with a frozen backbone would use."""
    backbone = PretrainedBackbone(**embedder_type.pin_backbone(str(directory)))
    return embedder_type(backbone, Runtime.resolve("cpu", cache_directory), **{"is_inference_only": True} | options)


def create_tokenizer(**options):
    return transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}, **options)


def save_model(model_class, config, directory):
    """Save a model in which even the normalization layers have random weights, and return it."""
    torch.manual_seed(0)
    model = getattr(model_class, "from_config", model_class)(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(directory)
    return model


def save_text_model(directory, model_type="bert", model_class=transformers.AutoModel, **tokenizer_options):
    create_tokenizer(**tokenizer_options).save_pretrained(directory)
    options = {"vocab_size": len(WORDS), "max_position_embeddings": 40, "pad_token_id": 0, **SIZES}
    return save_model(model_class, transformers.AutoConfig.for_model(model_type, **options), directory)


def save_sentence_model(directory, pooling="mean", modules=(), model_type="bert", include_prompt=True, **options):
    """Save a `SentenceTransformer` of a transformer, a pooling module and `modules`, and return it."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    save_text_model(directory, model_type)
    transformer = Transformer(str(directory), max_seq_length=24)
    pooling_module = Pooling(32, pooling, include_prompt=include_prompt)
    model = SentenceTransformer(modules=[transformer, pooling_module, *modules], device="cpu", **options)
    model.save(str(directory), create_model_card=False)
    return model


def save_image_model(directory, model_type, processor, sizes=VIT_SIZES, model_class=transformers.AutoModel):
    processor.save_pretrained(directory)
    return save_model(model_class, transformers.AutoConfig.for_model(model_type, **sizes), directory)


def save_dual_encoder(directory, model_type):
    """Save a CLIP or SigLIP with its processor, and return both."""
    text_config = {"vocab_size": len(WORDS), "max_position_embeddings": 12, "eos_token_id": 3, "pad_token_id": 0}
    vision_config = {"image_size": 16, "patch_size": 8}
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=text_config | SIZES | {"bos_token_id": 2},
        vision_config=vision_config | SIZES,
        projection_dim=20,
    )
    tokenizer = create_tokenizer(model_input_names=["input_ids", "attention_mask"])
    if model_type == "clip":
        image_processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 20}, crop_size=16)
        processor = transformers.CLIPProcessor(image_processor, tokenizer)
    else:
        image_processor = transformers.SiglipImageProcessorPil(size={"height": 16, "width": 16})
        processor = transformers.SiglipProcessor(image_processor, tokenizer)
    processor.save_pretrained(directory)
    return save_model(transformers.AutoModel, config, directory), processor


def make_images():
    """Return smooth images of several sizes and aspect ratios, as uint8 arrays."""
    generator = np.random.default_rng(0)
    return [
        np.asarray(Image.fromarray(generator.integers(0, 256, (5, 5, 3), np.uint8)).resize(size))
        for size in ((16, 16), (70, 41), (30, 55))
    ]


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def assert_same_embeddings(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, normalize(torch.as_tensor(expected).flatten(1)), atol=tolerance, rtol=0)
