"""Text embeddings, compared with those of sentence-transformers and transformers."""

import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Router, StaticEmbedding
from torch.nn.functional import normalize

from lifelong import ConfigError, Learner
from lifelong.encoders.hub import PretrainedBackbone
from lifelong.encoders.text import TextEmbedder, find_shortcut
from lifelong.runtime.device import Runtime
from tests.encoders.support import (
    SIZES,
    TEXTS,
    WORDS,
    assert_same_embeddings,
    create_embedder,
    create_tokenizer,
    save_dual_encoder,
    save_model,
    save_sentence_model,
    save_text_model,
    update_json,
)
from tests.support import TOPICS, make_sentences

PROMPT = {"prompts": {"query": "query [ "}, "default_prompt_name": "query"}


def check_against_sentence_transformers(directory, **options):
    embedder = create_embedder(TextEmbedder, directory, **options)
    model = SentenceTransformer(str(directory), device="cpu")
    if "max_tokens" in options:
        model.max_seq_length = options["max_tokens"]
    assert_same_embeddings(embedder.embed(TEXTS), model.encode(TEXTS, batch_size=1))
    return embedder


@pytest.mark.parametrize("pooling", [*Pooling.POOLING_MODES, ("cls", "max")], ids=str)
def test_embed_with_each_pooling_mode_matches_sentence_transformers(pooling, tmp_path):
    save_sentence_model(tmp_path, pooling)
    embedder = check_against_sentence_transformers(tmp_path)
    assert embedder.max_length == 24
    assert (embedder.backbone.shortcut is not None) == (pooling in ("mean", "cls", "mean_sqrt_len_tokens"))


@pytest.mark.parametrize(
    "options",
    [
        {"modules": [Normalize(), Dense(32, 32), Normalize()]},
        PROMPT,
        PROMPT | {"include_prompt": False, "modules": [Dense(32, 12)]},
        {"truncate_dim": 8},
        {"model_type": "llama", "pooling": "lasttoken"},
        {"model_type": "mpnet"},
    ],
    ids=["dense", "prompt", "excluded-prompt", "truncated", "llama", "mpnet"],
)
def test_embed_with_other_modules_matches_sentence_transformers(options, tmp_path):
    save_sentence_model(tmp_path, **options)
    embedder = check_against_sentence_transformers(tmp_path)
    assert embedder.backbone.shortcut is None and not embedder.pipeline.is_opaque


def test_embed_with_lowercasing_outside_tokenizer_json_matches_sentence_transformers(tmp_path):
    save_sentence_model(tmp_path)
    create_tokenizer(do_lower_case=False).save_pretrained(tmp_path)
    update_json(tmp_path / "sentence_bert_config.json", do_lower_case=True)
    assert check_against_sentence_transformers(tmp_path).backbone.shortcut is None


@pytest.mark.parametrize("max_tokens", [{}, {"max_tokens": 4}], ids=["default", "max_tokens"])
@pytest.mark.parametrize("kind", ["static", "router", "left-truncation", "special-prompt"])
def test_embed_with_opaque_input_module_matches_sentence_transformers(kind, max_tokens, tmp_path):
    directory, source_directory = tmp_path / "backbone", tmp_path / "source"
    if kind == "static":
        modules = [StaticEmbedding(create_tokenizer().backend_tokenizer, embedding_dim=16)]
        SentenceTransformer(modules=modules, device="cpu").save(str(directory), create_model_card=False)
        max_tokens = {}
    elif kind == "router":
        query, document = (list(save_sentence_model(source_directory / mode, mode)) for mode in ("cls", "max"))
        router = Router.for_query_document(query, document)
        SentenceTransformer(modules=[router], device="cpu").save(str(directory), create_model_card=False)
    elif kind == "left-truncation":
        save_sentence_model(directory)
        update_json(directory / "tokenizer_config.json", truncation_side="left")
    else:
        save_sentence_model(directory, prompts={"query": "[MASK] "}, default_prompt_name="query")
    embedder = check_against_sentence_transformers(directory, **max_tokens)
    assert embedder.pipeline.is_opaque and embedder.layer_count == 1
    with pytest.raises(ConfigError, match='supports neither `tune="lora"` nor ONNX export'):
        Learner(backbone=directory, tune="lora").learn(["rain"], ["weather"])


@pytest.mark.parametrize(
    ("model_type", "model_class", "options", "max_length"),
    [
        ("bert", transformers.AutoModelForMaskedLM, {"model_max_length": 20}, 20),  # has no pooler
        ("bert", transformers.AutoModel, {"truncation_side": "left"}, 40),
        ("roberta", transformers.AutoModelForSequenceClassification, {}, 39),
        ("gpt2", transformers.AutoModelForCausalLM, {}, 40),
    ],
)
def test_embed_with_transformers_model_gives_mean_of_last_layer(model_type, model_class, options, max_length, tmp_path):
    model = save_text_model(tmp_path, model_type, model_class, **options).base_model
    token_ids = create_tokenizer(**options)(TEXTS, truncation=True, max_length=max_length)["input_ids"]
    expected = torch.cat([model(torch.tensor([row])).last_hidden_state.mean(1) for row in token_ids])
    assert_same_embeddings(create_embedder(TextEmbedder, tmp_path).embed(TEXTS), expected)


def test_embed_with_encoder_only_t5_checkpoint_matches_transformers(tmp_path):
    create_tokenizer().save_pretrained(tmp_path)
    config = transformers.T5Config(vocab_size=len(WORDS), d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    model = save_model(transformers.T5EncoderModel, config, tmp_path)
    expected = [model(torch.tensor([row])).last_hidden_state.mean(1) for row in create_tokenizer()(TEXTS)["input_ids"]]
    assert_same_embeddings(create_embedder(TextEmbedder, tmp_path).embed(TEXTS), torch.cat(expected))


@pytest.mark.parametrize("model_type", ["clip", "siglip"])
def test_embed_with_dual_encoder_matches_get_text_features_and_truncates(model_type, tmp_path):
    model, processor = save_dual_encoder(tmp_path, model_type)
    inputs = processor.tokenizer(TEXTS, padding="max_length", truncation=True, max_length=12, return_tensors="pt")
    expected = model.get_text_features(input_ids=inputs["input_ids"]).pooler_output
    assert_same_embeddings(create_embedder(TextEmbedder, tmp_path).embed(TEXTS), expected)


@pytest.mark.parametrize("pooling", ["cls", "max"], ids=["shortcut", "library"])
def test_embed_with_layers_concatenates_mean_hidden_states(pooling, tmp_path):
    model = save_sentence_model(tmp_path, pooling, [Dense(32, 12)] if pooling == "max" else []).eval()
    embedder, expected = create_embedder(TextEmbedder, tmp_path, layers=(-1, 1, 2)), []
    for text in TEXTS:
        hidden_states = model[0].model(model.preprocess([text])["input_ids"], output_hidden_states=True).hidden_states
        blocks = model.encode([text], convert_to_tensor=True), hidden_states[1].mean(1), hidden_states[2].mean(1)
        expected.append(torch.cat(list(map(normalize, blocks)), 1))
    torch.testing.assert_close(embedder.embed(TEXTS), torch.cat(expected))
    assert (embedder.layer_count, embedder.layer_sizes) == (2, [12 if pooling == "max" else 32, 32, 32])


@pytest.mark.parametrize("name", [TextEmbedder.default_backbone, TextEmbedder.multilingual_backbone])
def test_known_shortcut_of_default_backbone_passes_check(name):
    backbone = PretrainedBackbone.resolve(name)
    assert backbone.shortcut and backbone.shortcut == find_shortcut(backbone)


def test_tokenize_with_unigram_vocabulary_reads_special_tokens_as_text(tmp_path):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "▁", "▁rain", *"</s>"]
    save_text_model(tmp_path, "xlm-roberta")
    transformers.XLMRobertaTokenizer(vocab=[(piece, -1.0) for piece in pieces]).save_pretrained(tmp_path)
    (token_ids,) = create_embedder(TextEmbedder, tmp_path).tokenize(["rain</s>"])
    assert [pieces[index] for index in token_ids] == ["<s>", "▁rain", *"</s>", "</s>"]


def test_frozen_embedder_on_bfloat16_hardware_uses_float32_except_for_approximation(tmp_path, monkeypatch):
    save_text_model(tmp_path, "roberta")
    monkeypatch.setattr(Runtime, "fast_dtype", torch.bfloat16)
    embedder = create_embedder(TextEmbedder, tmp_path)
    assert (embedder.dtype, embedder.approximate.dtype) == (torch.float32, torch.bfloat16)
    assert create_embedder(TextEmbedder, tmp_path, is_inference_only=False).dtype == torch.bfloat16


def test_lora_with_dense_module_and_prompt_learns_labels(tmp_path):
    save_sentence_model(tmp_path, "max", [Dense(32, SIZES["hidden_size"] // 2), Normalize()], **PROMPT)
    learner = Learner("finetune", backbone=tmp_path, tune="lora", rate=0.02, rank=4, checkpointing=True)
    learner.learn(*make_sentences(*TOPICS))
    assert learner.evaluate(*make_sentences(*TOPICS, seed=1))["accuracy"] > 0.9
    adapters = [weight for name, weight in learner.get_model().method.network.named_parameters() if "lora_B" in name]
    assert adapters and all(weight.any() for weight in adapters)
