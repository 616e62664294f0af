from pathlib import Path

import pytest
import torch

from lifelong import Learner
from lifelong.errors import ConfigError
from tests.export.support import make_mixed_table
from tests.support import TOPICS, make_sentences, write_csv


def assert_weights_equal(*learners):
    """The probabilities can differ, because each model was calibrated on the scores that it gave while it learned."""
    heads = [learner.get_model().method.head for learner in learners]
    for head in heads:
        head.solve()
    assert torch.equal(*(head.solution["weights"] for head in heads))


def test_merge_text_models_equals_sequential_learning(cli, text_backbone, tmp_path):
    datasets = {
        "a": make_sentences("weather", "food"),
        "b": make_sentences("sport", "food", seed=1),
        "c": make_sentences("sport", seed=2),
    }
    for name, columns in datasets.items():
        write_csv(tmp_path / f"{name}.csv", zip(*columns, strict=True), ("text", "label"))
        for model in (name, "sequential"):
            cli("learn", model, f"{name}.csv", "--backbone", text_backbone, "--set", "features=128")
    texts, _ = make_sentences(*TOPICS, seed=3)

    def assert_models_equal():
        merged, sequential = Learner.load("merged"), Learner.load("sequential")
        assert merged.info()["counts"] == sequential.info()["counts"]
        assert_weights_equal(merged, sequential)
        assert merged.predict(texts) == sequential.predict(texts)

    cli("merge", *datasets, "--output", "merged")
    assert_models_equal()
    for model in ("merged", "sequential"):
        cli("forget", model, "--data", "b.csv")
    assert_models_equal()
    assert "Both models learned" in cli("merge", "a", "sequential", "--output", "duplicate", exit_code=2).stderr
    assert "already contains a model" in cli("merge", "a", "b", "--output", "c", exit_code=2).stderr
    assert not Path("duplicate").exists()


def test_merge_table_models_requires_equal_scales_and_seed():
    def train_learner(*tables, **options):
        learner = Learner(features=128, **options)
        for table in tables:
            learner.learn(table)
        return learner

    tables = [make_mixed_table("a", "b"), make_mixed_table("c"), make_mixed_table("d", "a", seed=1)]
    merged = train_learner(tables[0])
    with pytest.raises(ConfigError, match='differ in "scales"'):
        merged.merge(train_learner(tables[1]))
    with pytest.raises(ConfigError, match='differ in "seed"'):
        merged.merge(train_learner(tables[0], seed=1))
    sequential = train_learner(*tables, features_from=merged)
    merged.merge(*(train_learner(table, features_from=merged) for table in tables[1:]))
    assert_weights_equal(merged, sequential)
    assert merged.evaluate(make_mixed_table(*"abcd", seed=2))["accuracy"] > 0.9
