"""Multi-label accuracy against one-vs-rest logistic regression, and the fit of the link's constants.

Usage: python benchmarks/multi_label.py DATA PUBLIC [CASE... | refit]
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from multi_label_cases import CASES, Case
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import MultiLabelBinarizer, StandardScaler

from lifelong import Learner
from lifelong.core.datasets import open_dataset
from lifelong.data.opening import open_unlabeled
from lifelong.linear.label_link import compute_link_terms, compute_logits
from lifelong.linear.multi_label import MultiLabelHead

INCREMENT_COUNT = 4
PENALTIES = [0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1000.0]
THRESHOLDS = np.arange(1, 35) / 50
REFIT_ROW_COUNTS = {  # of the training rows that are learned; the last fifth of them is held out
    "intent_mixtures": [60, 200, 1000, 2600],
    "ticket_pairs": [150, 400, 1200, 4000],
    "emotions": [150, 700, 3000],
    "yeast": [80, 1100],
    "counts": [60, 400, 1900],
    "thresholds": [100, 1600],
    "noisy_thresholds": [100, 1600],
    "digit_properties": [100, 900],
}


def encode_rows(learner: Learner, rows: pd.DataFrame) -> torch.Tensor:
    model = learner.get_model()
    encoder, (source, selection) = model.require_encoder(), open_unlabeled(rows.drop(columns="labels"), {})
    return torch.cat(list(map(encoder.encode, open_dataset(model, source, encoder.schema, selection, False))))


def get_baseline_features(learner: Learner, rows: pd.DataFrame) -> np.ndarray:
    """Return the backbone's embedding, or the table."""
    layout = learner.get_model().require_encoder().layout
    if not layout.embedding_size:
        return rows.drop(columns="labels").to_numpy()
    return encode_rows(learner, rows)[:, : (layout.layer_sizes or [layout.embedding_size])[0]].numpy()


def compute_micro_f1(indicators: np.ndarray, is_predicted: np.ndarray) -> float:
    return 2 * (indicators & is_predicted).sum() / (indicators.sum() + is_predicted.sum())


def measure_baseline(learner: Learner, case: Case) -> dict[str, float]:
    """Select the penalty and the threshold by three-fold cross-validation on the training rows, and fit all of them."""
    scaler, binarizer = StandardScaler(), MultiLabelBinarizer().fit([*case.train.labels, *case.test.labels])
    x, y = scaler.fit_transform(get_baseline_features(learner, case.train)), binarizer.transform(case.train.labels)
    candidates = []
    for penalty in PENALTIES:
        classifier = OneVsRestClassifier(LogisticRegression(alpha=penalty, max_iter=1000))
        probabilities = cross_val_predict(classifier, x, y, cv=KFold(3), method="predict_proba")
        candidates += [(compute_micro_f1(y, probabilities >= value), penalty, value) for value in THRESHOLDS]
    _, penalty, threshold = max(candidates)
    classifier = OneVsRestClassifier(LogisticRegression(alpha=penalty, max_iter=1000)).fit(x, y)
    is_predicted = classifier.predict_proba(scaler.transform(get_baseline_features(learner, case.test))) >= threshold
    micro_f1 = f1_score(binarizer.transform(case.test.labels), is_predicted, average="micro")
    return {"logistic_micro_f1": micro_f1, "logistic_penalty": penalty, "logistic_threshold": threshold}


def measure_case(case: Case, data: Path) -> dict[str, float]:
    """Learn in increments. Each has the rows whose last label is in the next quarter of the sorted labels."""
    labels, learner = sorted(set(case.train.labels.explode().dropna())), Learner()
    last_indices = case.train.labels.map(lambda row: max(map(labels.index, row), default=0))
    for _, rows in case.train.groupby(last_indices * INCREMENT_COUNT // len(labels)):
        learner.learn(rows, multi_label=True, again=True, trust_labels=True)
    metrics = dict(learner.evaluate(case.test))
    names = ("rows", "micro_f1", "macro_f1", "exact_match", "calibration_error", "unknown")
    results = {"train_rows": len(case.train)} | {name: metrics[name] for name in names}
    if "text" in case.train:
        table = learner.predict_table(pd.read_parquet(data / "clinc150" / "oos.parquet").text[:500].tolist())
        results["off_topic_unknown"] = np.mean(table["unknown"])
        results["off_topic_without_label"] = np.mean([not row for row in table["labels"]])
    return results | measure_baseline(learner, case)


def iterate_refit_cases(data: Path, public: Path) -> Iterator[Case]:
    """Yield splits of the training rows: with all labels, with few rows of few labels, and with one row a label."""
    for name, row_counts in REFIT_ROW_COUNTS.items():
        rows = CASES[name](data, public).train
        train, held_out = rows[: len(rows) * 4 // 5], rows[len(rows) * 4 // 5 :]
        yield from (Case(train[:row_count], held_out) for row_count in row_counts)
        for label_count, row_count in ((3, 6), (4, 20), (6, 60)):
            labels = set(rows.labels.explode().dropna().unique()[:label_count])
            few = [part.assign(labels=[list(labels & set(row)) for row in part.labels]) for part in (train, held_out)]
            few = [part[part.labels.map(bool)] for part in few]
            yield Case(few[0][:row_count], few[1])
    for name, label_count in (("intent_mixtures", 3), ("intent_mixtures", 12), ("emotions", 4)):
        rows = CASES[name](data, public).train
        rows = rows[rows.labels.map(len) == 1]
        train = rows.loc[rows.labels.str[0].drop_duplicates().index[:label_count]]
        yield Case(train, rows[rows.labels.str[0].isin(train.labels.str[0])].drop(train.index)[:500])


def compute_held_out_terms(case: Case) -> tuple[np.ndarray, np.ndarray]:
    """Return the link's terms (pairs, 4) for each pair of a held-out row and a label, and whether the row has it."""
    learner = Learner()
    learner.learn(case.train, multi_label=True, trust_labels=True)
    head = learner.get_model().method.head
    assert isinstance(head, MultiLabelHead)
    head.solve()
    scores = head._score_batch(encode_rows(learner, case.test))[0]
    terms = compute_link_terms(head.estimate_statistics(head._solve_moments()))
    indicators = [[label in row for label in learner.classes_] for row in case.test.labels]
    return np.column_stack([compute_logits(term, scores).flatten() for term in terms]), np.ravel(indicators)


def fit_link(cases: list[Case]) -> list[float]:
    """Maximize the likelihood of held-out training rows. The true labels of each split have a total weight of 1."""
    terms, indicators = zip(*map(compute_held_out_terms, cases), strict=True)
    weights = np.concatenate([np.full(len(part), 1 / part.sum()) for part in indicators])
    classifier = LogisticRegression(alpha=0.0, fit_intercept=False, solver="newton-cholesky", tol=1e-8)
    return classifier.fit(np.vstack(terms), np.concatenate(indicators), weights).coef_[0].round(2).tolist()


def refit_link(data: Path, public: Path) -> dict[str, list[float]]:
    cases = list(iterate_refit_cases(data, public))
    return {
        "embedding": fit_link([case for case in cases if "text" in case.train]),
        "table": fit_link([case for case in cases if "text" not in case.train]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the dataset directory, as for `lifelong bench --data-dir`")
    parser.add_argument("public", type=Path, help="clones of the public repositories, each under its own name")
    parser.add_argument("names", nargs="*", choices=[*CASES, "refit"])
    arguments = parser.parse_args()
    for name in arguments.names or CASES:
        directories = arguments.data, arguments.public
        result = (
            refit_link(*directories) if name == "refit" else measure_case(CASES[name](*directories), arguments.data)
        )
        print(name, json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
