"""Rows and exact comparisons for the tests of a model's life."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch

from lifelong import Learner
from lifelong.linear.head import RidgeHead

FEATURE_COUNT = 32


def make_input(row_id):
    """Return the two measurements of a row, which no other row has."""
    return np.random.default_rng(row_id).normal(0, 1 + row_id % 7, 2).round(6).tolist()


def make_table(labels_by_row):
    """Return a table with one row for each (row ID, label) item of a dict."""
    a, b = zip(*map(make_input, labels_by_row), strict=True)
    return {"a": a, "b": b, "label": list(labels_by_row.values())}


def label_rows(row_ids, labels="xyz"):
    return {row_id: labels[row_id % len(labels)] for row_id in row_ids}


def train_learner(*datasets, **options):
    """Return an analytic learner that has learned each dict of labels by row ID."""
    learner = Learner(**{"features": FEATURE_COUNT} | options)
    for labels_by_row in datasets:
        learner.learn(make_table(labels_by_row))
    return learner


@contextmanager
def skip_solving():
    """Let `learn` only add to the sums. A prediction still solves, but without held-out records."""
    with patch.multiple(RidgeHead, add_rows_and_update=RidgeHead.add_rows, record_held_out_scores=lambda *_: None):
        yield


def get_sums(learner):
    """Return the count and sum of each label, and the Gram matrix, as lists."""
    model = learner.get_model()
    moments, classes = model.method.head.moments, model.registry.active_classes
    assert not any(moments.sums[index].any() for index in range(len(moments.counts)) if index not in classes)
    sums = {entry["label"]: [moments.counts[i].item(), moments.sums[i].tolist()] for i, entry in classes.items()}
    return sums, torch.cat([block.flatten() for block in moments.gram_blocks]).tolist()


@skip_solving()
def assert_has_rows(learner, labels_by_row, forgotten_groups=()):
    """Assert that the sums equal those of a model that learned these rows once, and forgot each group as one label."""
    reference = Learner(features_from=learner)
    reference.learn(make_table(labels_by_row))
    for row_ids in forgotten_groups:
        reference.learn(make_table(dict.fromkeys(row_ids, "forgotten")))
        reference.forget("forgotten")
    assert learner.info()["counts"] == reference.info()["counts"]
    assert sum(dataset["rows"] for dataset in learner.info()["history"]) == len(labels_by_row)
    assert get_sums(learner) == get_sums(reference)
