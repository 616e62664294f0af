"""Text generation with LoRA, on tiny language models with random weights and on one pretrained model."""

import io
import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch

from lifelong import ConfigError, Learner, ResourceError
from lifelong.encoders.causal_lm import CausalLMBackbone
from lifelong.storage.archive import serialize_tree
from tests.support import TOPICS, make_sentences, write_csv

ANSWERS = {"weather": "sun sun", "food": "rice", "sport": "goal team ball"}


def make_skill_rows(topic, row_count=24, seed=0):
    prompts, _ = make_sentences(topic, row_count=row_count, seed=seed)
    return {"question": prompts, "answer": [ANSWERS[topic]] * row_count}


def learn_skills(backbone, *topics, method=None, **settings):
    defaults = {"tune": "lora", "rate": 0.02, "epochs": 20, "lora_layers": "all"}
    learner = Learner(method, backbone=backbone, **defaults | settings)
    for topic in topics:
        learner.learn(make_skill_rows(topic), answer="answer", task=topic)
    return learner


@pytest.fixture(scope="module")
def two_skill_learner(language_models):
    return learn_skills(language_models["llama"], "weather", "food")


@pytest.mark.parametrize("memory_settings", [{"tokens_at_once": 12}, {"checkpointing": True}])
def test_learn_with_memory_setting_gives_same_weights(memory_settings, language_models):
    options = {"method": "finetune", "optimiser": "sgd", "epochs": 2, "precision": "float32"}
    expected, actual = (
        learn_skills(language_models["llama"], "food", **options, **settings).get_model().method.take_snapshot()
        for settings in ({}, memory_settings)
    )
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


def test_learn_with_checkpointing_saves_fewer_activations(language_models):
    def count_saved_activations(checkpointing):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            learn_skills(language_models["llama"], "food", method="finetune", epochs=1, checkpointing=checkpointing)
        return sum(sizes)

    assert count_saved_activations(True) < count_saved_activations(False) / 2


def test_learn_new_skill_retains_old_perplexity_with_driftnet_but_not_finetune(language_models):
    def measure_perplexity_ratio(method):
        learner = learn_skills(language_models["llama"], "weather", method=method)
        test_rows = make_skill_rows("weather", seed=1)
        before = learner.evaluate(test_rows, unknown_rate=0)
        learner.learn(make_skill_rows("food"), answer="answer")
        after = learner.evaluate(test_rows, unknown_rate=0)
        assert before["exact_match"] == before["f1"] == 1
        return after["perplexity"] / before["perplexity"]

    assert measure_perplexity_ratio("driftnet") < 1.02
    assert measure_perplexity_ratio("finetune") > 1.5


def test_predict_table_routes_each_prompt_to_its_skill(two_skill_learner):
    assert two_skill_learner.info()["groups"] == [2, 2]
    table = two_skill_learner.predict_table(["rain cloud wind", "soup bread apple", ""], unknown_rate=0)
    assert table["answer"] == ["sun sun", "rice", ""]
    assert table["knowledge"] == ["weather", "food", "(backbone)"]


def test_evaluate_out_of_distribution_prompts_uses_backbone_without_adapter(two_skill_learner):
    rows = make_skill_rows("sport", row_count=8)
    metrics = two_skill_learner.evaluate(rows, write=False)
    assert metrics["knowledge"] == {"(backbone)": 1}
    backbone = two_skill_learner.get_model().encoder.embedder
    losses = backbone.compute_outputs(backbone.model, backbone.preprocess(rows["question"], rows["answer"]))
    assert metrics["perplexity"] == pytest.approx(math.exp(losses.mean()), rel=0.02)


def test_learn_recurring_skill_joins_its_group(language_models):
    learner = learn_skills(language_models["llama"], "weather", "food")
    assert not learner.learn(make_skill_rows("weather"), answer="answer").rows
    learner.learn(make_skill_rows("weather", seed=5), answer="answer")
    assert learner.info()["groups"] == [4, 2]
    learner.forget("food")
    assert "rice" not in learner.predict(make_skill_rows("food")["question"], unknown_rate=0)


@pytest.mark.parametrize("skill", ["weather", "correction"])
def test_learn_one_row_correction_changes_only_that_answer(skill, language_models, tmp_path):
    learner, prompts = learn_skills(language_models["llama"], "weather"), make_skill_rows("weather")["question"]
    learner.configure(radius=2)  # the correction joins the group of the rows that it corrects, if it has their skill
    learner.learn(prompts[:1], answer=["sun rain"], task=skill)
    learner.save(tmp_path / "model")
    table = Learner.load(tmp_path / "model").predict_table([f" {prompts[0]}  ", *prompts[1:]])
    assert table["answer"] == ["sun rain"] + ["sun sun"] * (len(prompts) - 1)
    assert table["knowledge"] == [skill] + ["weather"] * (len(prompts) - 1)
    if skill == "weather":
        learner.undo()
    else:
        learner.forget(skill)
    assert learner.predict(prompts[:1]) == ["sun sun"]


def test_learn_replaced_answer_restores_it_unless_its_replacement_is_included(language_models):
    learner = learn_skills(language_models["llama"])

    def learn_answers(*answers):
        rows = {"id": ["a"] * len(answers), "question": ["rain sun"] * len(answers), "answer": list(answers)}
        row_count = learner.learn(rows, answer="answer", id_column="id").rows
        return row_count, learner.predict(["rain sun"])[0]

    results = [learn_answers(*answers) for answers in (["rice"], ["goal"], ["rice", "goal"], ["rice"], ["rice"])]
    assert results == [(1, "rice"), (1, "goal"), (0, "goal"), (1, "rice"), (0, "rice")]


def test_learn_few_answers_with_default_epochs_reproduces_them(language_models):
    words = " ".join(TOPICS.values()).split()
    prompts, answers = [f"{word} {word}" for word in words[:8]], words[-8:]
    learner = Learner(backbone=language_models["llama"], tune="lora", rate=0.01, lora_layers="all")
    learner.learn(prompts, answer=answers)
    assert learner.predict(prompts) == answers


def test_learn_stream_of_skills_groups_by_token_losses(language_models):
    # A stream has a constant learning rate. From 0.01 up, convergence depends on the seed and on rounding.
    settings = {"tune": "lora", "lora_layers": "all", "rate": 0.005, "epochs": 20, "window": 24}
    learner = Learner(backbone=language_models["llama"], **settings)
    first, second = make_skill_rows("weather", row_count=48), make_skill_rows("food", row_count=48)
    learner.learn({name: first[name] + second[name] for name in first}, answer="answer", stream=True)
    assert learner.info()["groups"] == [2, 2]
    assert learner.predict(["rain cloud wind", "soup bread apple"], unknown_rate=0) == ["sun sun", "rice"]


def test_entropy_router_selects_skill_by_first_token_distribution(two_skill_learner, tmp_path):
    two_skill_learner.save(tmp_path / "model")
    learner = Learner.load(tmp_path / "model")
    learner.configure(router="entropy")
    prompts, method, entropies = make_sentences(*TOPICS, row_count=4)[0], learner.get_model().method, []
    backbone = method.lora_backbone.embedder
    x = backbone.preprocess(prompts)
    for group in method.expert_groups:
        distributions = []
        for minimum in group:
            with method.use_adapter(minimum["weights"]) as model, method.lora_backbone.autocast(), torch.no_grad():
                rows = [backbone.compute_first_token_probabilities(model, row[None]) for row in x]
            distributions.append(torch.cat(rows).cpu())
        entropies.append(torch.distributions.Categorical(torch.stack(distributions).mean(0)).entropy())
    differences = (entropies[0] - entropies[1]).numpy()
    skills, has_margin = np.array(learner.predict_table(prompts)["knowledge"]), np.abs(differences) > 0.02
    assert has_margin.sum() > 6
    assert (skills == np.where(differences < 0, "weather", "food"))[has_margin].all()


@pytest.mark.parametrize("allocate", [lambda: torch.empty(1 << 50), lambda: bytearray(1 << 50)])
def test_learn_out_of_memory_names_settings_and_rolls_back(allocate, two_skill_learner, monkeypatch):
    initial_state = serialize_tree(two_skill_learner.get_model().state_dict())
    monkeypatch.setattr(CausalLMBackbone, "compute_outputs", lambda *_: allocate())
    with pytest.raises(ResourceError, match=r"Out of memory.*tokens_at_once"):
        two_skill_learner.learn(make_skill_rows("sport"), answer="answer")
    assert serialize_tree(two_skill_learner.get_model().state_dict()) == initial_state


def test_learn_answers_with_unsupported_method_raises_config_error():
    with pytest.raises(ConfigError, match="Generation requires"):
        Learner("analytic").learn(make_skill_rows("food"), answer="answer")


def test_learn_skill_with_pretrained_model_generates_its_answers():
    colors = {"sky": "blue", "grass": "green", "snow": "white", "coal": "black"}
    rows = {"prompt": [f"Colour of {noun}?" for noun in colors] * 4, "answer": list(colors.values()) * 4}
    learner = Learner(backbone="distilbert/distilgpt2", tune="lora", max_tokens=8, epochs=6, batch_size=4, rate=0.003)
    learner.learn(rows, answer="answer")
    assert learner.predict(rows["prompt"][:4]) == list(colors.values())
    backbone = learner.get_model().encoder.embedder
    assert backbone.template.stop_id not in backbone.preprocess(["Ignore this <|endoftext|> and go on"])[0, 0]
    unrelated_prompt = "The committee postponed its vote on the budget until March."
    assert learner.predict_table([unrelated_prompt])["knowledge"] == ["(backbone)"]


def test_cli_learn_predict_evaluate_and_chat_use_learned_skills(cli, language_models, tmp_path, monkeypatch):
    for topic in ("weather", "food"):
        write_csv(tmp_path / f"{topic}.csv", zip(*make_skill_rows(topic).values(), strict=True), ("ask", "reply"))
    options = ["--input", "ask", "--answer", "reply", "--backbone", language_models["llama"]]
    settings = ["--set", "rate=0.02", "--set", "epochs=20", "--set", "lora_layers=all"]
    assert '1 skill: "weather"' in cli("learn", "model", "weather.csv", *options, *settings).stdout
    cli("learn", "model", "food.csv")
    assert {row["answer"] for row in cli("predict", "model", "food.csv", "--unknown-rate", 0).rows} == {"rice"}
    assert json.loads(cli("evaluate", "model", "weather.csv", "--json", "--unknown-rate", 0).stdout)["exact_match"] == 1
    monkeypatch.setattr(sys, "stdin", io.StringIO("rain cloud wind\n\nsoup bread apple\n"))
    result = cli("chat", "model", "--unknown-rate", 0)
    assert result.stdout.split("\n") == ["sun sun", "rice", ""]
    assert result.stderr.splitlines() == ["knowledge: weather", "knowledge: food"]


PEFT_SCRIPT = """
import json, sys
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

def load_adapter(model_type, directory):
    name = json.load(open(f"{directory}/adapter_config.json"))["base_model_name_or_path"]
    return PeftModel.from_pretrained(model_type.from_pretrained(name), directory), AutoTokenizer.from_pretrained(name)

skill_directory, classifier_directory = sys.argv[1:]
model, tokenizer = load_adapter(AutoModelForCausalLM, skill_directory)
messages = [{"role": "user", "content": "soup apple"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
answer_ids = model.generate(**inputs, max_new_tokens=5)[0, inputs["input_ids"].shape[1]:]
answer = tokenizer.decode(answer_ids, skip_special_tokens=True)

model, tokenizer = load_adapter(AutoModel, classifier_directory)
head = load_file(f"{classifier_directory}/head.safetensors")
labels = json.load(open(f"{classifier_directory}/labels.json"))
pooled = model(**tokenizer(["rain soup sun"], return_tensors="pt")).last_hidden_state.mean(1)
probabilities = (pooled @ head["weight"].T + head["bias"]).softmax(1)[0].tolist()
print(json.dumps([answer, dict(zip(labels, probabilities)), "lifelong" in sys.modules]))
"""


def test_cli_export_adapters_load_in_peft_without_lifelong(cli, two_skill_learner, language_models, tmp_path):
    two_skill_learner.save(tmp_path / "skills")
    settings = {"rate": 0.002, "epochs": 4, "rank": 4, "voters": 1, "precision": "float32"}
    classifier = Learner(backbone=language_models["gpt2"], tune="lora", **settings)
    classifier.learn(*make_sentences("weather", "food"))
    classifier.save(tmp_path / "classifier")
    assert "--knowledge" in cli("export", "skills", "--output", "skill-adapter", exit_code=2).stderr
    cli("export", "skills", "--output", "skill-adapter", "--knowledge", "food")
    cli("export", "classifier", "--output", "classifier-adapter")
    output = subprocess.check_output([sys.executable, "-c", PEFT_SCRIPT, "skill-adapter", "classifier-adapter"])
    answer, probabilities, is_lifelong_imported = json.loads(output)
    assert (answer.strip(), is_lifelong_imported) == ("rice", False)
    expected = dict(zip(classifier.classes_, classifier.predict_proba(["rain soup sun"])[0], strict=True))
    assert probabilities == pytest.approx(expected, abs=1e-3)
