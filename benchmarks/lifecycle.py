"""Splitting a label and following a concept change, with default settings, against models that never needed either."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow.parquet as pq
from harness import Metrics, record_measurements
from sklearn.datasets import make_classification
from sklearn.metrics import roc_auc_score

from lifelong import Learner

_SEEDS = range(3)
_LABEL_COUNT, _CHILD_COUNT, _ROWS_PER_CHILD = 20, 5, 15
_OLD_ROW_COUNT, _NEW_ROW_COUNT, _HALF_LIFE = 6000, 2000, 400


def measure_split(data_directory: Path) -> Metrics:
    """Split one label into Banking77's "transfer" intents, among 20. Accuracy is on the children's test rows."""
    train, test = (pq.read_table(data_directory / "banking77" / f"{name}.parquet") for name in ("train", "test"))
    texts, labels, test_texts, test_labels = (
        np.array(table[name].to_pylist(), object) for table in (train, test) for name in ("text", "label")
    )
    is_transfer = {label: "transfer" in label for label in np.unique(labels)}
    accuracies: dict[str, list[float]] = {"split": [], "without_parent": []}
    with TemporaryDirectory() as cache_directory:
        for seed in _SEEDS:
            rng = np.random.default_rng(seed)
            children = rng.permutation([label for label in is_transfer if is_transfer[label]])[:_CHILD_COUNT]
            others = [label for label in is_transfer if not is_transfer[label]][: _LABEL_COUNT - _CHILD_COUNT]
            samples = [rng.permutation(np.flatnonzero(labels == label))[:_ROWS_PER_CHILD] for label in children]
            sample, is_child, is_other = np.concatenate(samples), np.isin(labels, children), np.isin(labels, others)
            learner, reference = (Learner(seed=seed, cache_directory=cache_directory) for _ in range(2))
            learner.learn(texts[is_child | is_other], np.where(is_child, "transfer", labels)[is_child | is_other])
            learner.split("transfer", texts[sample], labels[sample])
            row_indices = np.concatenate([np.flatnonzero(is_other), sample])
            reference.learn(texts[row_indices], labels[row_indices])
            is_test_row = np.isin(test_labels, children)
            for name, model in {"split": learner, "without_parent": reference}.items():
                accuracies[name].append(model.evaluate(test_texts[is_test_row], test_labels[is_test_row])["accuracy"])
    return {name: float(np.mean(values)) for name, values in accuracies.items()}


def measure_half_life(data_directory: Path) -> Metrics:
    """Return the AUC on a generated table whose informative columns and clusters change after 6,000 rows."""
    scores: dict[str, list[float]] = {}
    for seed in _SEEDS:
        options = {"n_features": 12, "n_informative": 5, "flip_y": 0.05}
        old_x, old_y = make_classification(_OLD_ROW_COUNT, random_state=seed, **options)
        x, y = make_classification(3 * _NEW_ROW_COUNT, random_state=100 + seed, **options)
        learners = {"default": Learner(), "half_life": Learner(half_life=_HALF_LIFE), "new_rows_only": Learner()}
        for name, learner in learners.items():
            if name != "new_rows_only":
                learner.learn(old_x, old_y)
            learner.learn(x[:_NEW_ROW_COUNT], y[:_NEW_ROW_COUNT])
            probabilities = learner.predict_proba(x[_NEW_ROW_COUNT:])[:, learner.classes_.index(1)]
            scores.setdefault(name, []).append(roc_auc_score(y[_NEW_ROW_COUNT:], probabilities))
    return {name: float(np.mean(values)) for name, values in scores.items()}


if __name__ == "__main__":
    record_measurements({"half_life": measure_half_life, "split": measure_split})
