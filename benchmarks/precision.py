"""The precision that the threshold of `evaluate --precision` reaches on rows that it was not selected on.

Usage: python benchmarks/precision.py DATA [CASE...]
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from multi_label_cases import load_ticket_pairs
from sklearn.datasets import load_digits, make_classification

from lifelong import Learner
from lifelong.analysis.multi_label import MIN_CANDIDATE_PROBABILITY
from lifelong.analysis.precision import compute_precision_curve, select_threshold

PRECISIONS = [0.95, 0.98, 0.99]
SPLIT_COUNT = 500
TOLERANCE = 0.01

type Splits = tuple[pd.DataFrame, pd.DataFrame]


def read_texts(name: str, data: Path) -> Splits:
    train, test = (pd.read_parquet(data / name / f"{split}.parquet")[["text", "label"]] for split in ("train", "test"))
    return train.sample(min(len(train), 3000), random_state=0), test


def split_table(x: np.ndarray, y: np.ndarray, train_count: int) -> Splits:
    rows = pd.DataFrame(x).add_prefix("x").assign(label=y).sample(frac=1, random_state=0)
    return rows[:train_count], rows[train_count:]


CASES: dict[str, Callable[[Path], Splits]] = {
    **{name: partial(read_texts, name) for name in ("banking77", "clinc150", "agnews", "dbpedia")},
    "digits": lambda data: split_table(*load_digits(return_X_y=True), 200),
    "generated_table": lambda data: split_table(*make_classification(13_000, n_informative=6, random_state=0), 3000),
    "ticket_pairs": lambda data: load_ticket_pairs(data, data),
}


def collect_answers(train: pd.DataFrame, test: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return the confidence of each candidate answer (rows, candidates), or 0 for none, and whether it is correct."""
    learner, is_multi_label = Learner(), "labels" in train
    learner.learn(train, multi_label=is_multi_label)
    probabilities = learner.predict_proba(test).astype(float)
    if is_multi_label:
        is_correct = np.array([[label in row for label in learner.classes_] for row in test.labels])
        return probabilities * (probabilities >= MIN_CANDIDATE_PROBABILITY), is_correct
    is_correct = np.array(learner.classes_)[probabilities.argmax(1)] == test.label.to_numpy()
    return probabilities.max(1, keepdims=True), is_correct[:, None]


def measure_precision(confidence: np.ndarray, is_correct: np.ndarray, precision: float) -> dict[str, float]:
    """Select the threshold on a random half of the rows, and apply it to the other half."""
    rng, reached, coverages = np.random.default_rng(0), [], []
    for _ in range(SPLIT_COUNT):
        selection, held_out = np.array_split(rng.permutation(len(confidence)), 2)
        is_candidate = confidence[selection] > 0
        curve = compute_precision_curve(confidence[selection][is_candidate], is_correct[selection][is_candidate])
        if threshold := select_threshold(curve, precision):
            is_accepted = confidence[held_out] >= threshold["min_confidence"]
            reached.append(is_correct[held_out][is_accepted].mean())
            coverages.append(is_accepted.any(1).mean())
    if not reached:
        return {"found": 0.0}
    errors = np.array(reached) - precision
    return {
        "found": len(reached) / SPLIT_COUNT,
        "mean_precision": np.mean(reached),
        "mean_absolute_error": np.abs(errors).mean(),
        "within_tolerance": np.mean(np.abs(errors) <= TOLERANCE),
        "below_tolerance": np.mean(errors < -TOLERANCE),
        "coverage": np.mean(coverages),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the dataset directory, as for `lifelong bench --data-dir`")
    parser.add_argument("names", nargs="*", choices=CASES)
    arguments = parser.parse_args()
    for name in arguments.names or CASES:
        confidence, is_correct = collect_answers(*CASES[name](arguments.data))
        for precision in PRECISIONS:
            metrics = {
                key: round(value, 4) for key, value in measure_precision(confidence, is_correct, precision).items()
            }
            print(name, len(confidence) // 2, precision, json.dumps(metrics), flush=True)


if __name__ == "__main__":
    main()
