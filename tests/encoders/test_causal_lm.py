"""The prompt template and the answer loss of a causal language model."""

import pytest
import torch

from lifelong import ConfigError, Learner
from lifelong.encoders.causal_lm import CausalLMBackbone
from lifelong.encoders.hub import PretrainedBackbone
from lifelong.runtime.device import Runtime


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_compute_outputs_matches_transformers_loss_on_templated_answer(architecture, language_models):
    from transformers import AutoTokenizer

    directory = language_models[architecture]
    backbone = CausalLMBackbone(PretrainedBackbone.resolve(str(directory)), Runtime.resolve("cpu"), use_float32=True)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    prompts, answers, expected = ["rain sun cloud storm", "soup"], ["goal", "team match race"], []
    for prompt, answer in zip(prompts, answers, strict=True):
        prompt_ids = tokenizer.encode(f"<user> {prompt} <end> <bot>" if architecture == "llama" else f"{prompt}\n\n")
        token_ids = torch.tensor([prompt_ids + tokenizer.encode(f"{answer} <end>")])
        labels = token_ids.masked_fill(torch.arange(token_ids.numel()) < len(prompt_ids), -100)
        expected.append(backbone.model(token_ids, labels=labels).loss)
    losses = backbone.compute_outputs(backbone.model, backbone.preprocess(prompts, answers))[:, 0]
    torch.testing.assert_close(losses, torch.stack(expected))


def test_learn_long_texts_logs_truncated_counts(language_models, log_messages):
    learner = Learner(backbone=language_models["gpt2"], tune="lora", max_tokens=4)
    learner.learn(["rain " * 9, "sun " * 9, "soup"], answer=["goal", "goal", "goal " * 9])
    assert "Truncated 2 prompts to 4 tokens" in log_messages.text
    assert "Truncated 1 answer to 4 tokens" in log_messages.text


def test_learn_answers_with_encoder_backbone_raises_config_error(text_backbone):
    with pytest.raises(ConfigError, match="must be a causal language model"):
        Learner(backbone=text_backbone).learn(["soup", "bread"], answer=["rice", "rice"])
