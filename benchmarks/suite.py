"""The accuracy suite: the default method with default settings, beside scikit-learn refitted on all rows.

Each result is written to suite_results.json as soon as it is complete. The script ends by printing the table of
docs/analytic.md from that file.
"""

import argparse
import json
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from suite_cases import HELD_OUT_CASES, TUNING_CASES, Case, Directories

from lifelong import Learner
from lifelong.analysis.evaluation import CalibrationBin
from lifelong.defaults import DEFAULT_UNKNOWN_RATE

RESULTS_PATH = Path(__file__).with_name("suite_results.json")
MIN_LABEL_ROW_COUNT = 30  # for a label's flagged fraction to be reported
SPLITS = ("train", "test")

type Metrics = dict[str, Any]


def fit_logistic_regression(x: np.ndarray, case: Case, alphas: list[float]) -> GridSearchCV:
    """Select the penalty by cross-validation on the training rows."""
    estimator = LogisticRegression(class_weight=case.class_weight, max_iter=300)
    folds, scoring = KFold(3, shuffle=True, random_state=0), "roc_auc" if case.uses_auc else "accuracy"
    return GridSearchCV(estimator, {"alpha": alphas}, cv=folds, scoring=scoring).fit(x, case.train.label)


def score_baselines(case: Case, learner: Learner) -> dict[str, float]:
    def score_estimator(estimator: Any, x: Any) -> float:
        if case.uses_auc:
            return float(roc_auc_score(case.test.label, estimator.predict_proba(x)[:, 1]))
        return float(np.mean(estimator.predict(x) == case.test.label))

    encoder, scores = learner.get_model().require_encoder(), {}
    if encoder.pretrained:
        splits = [getattr(case, split) for split in SPLITS]
        inputs = [list(rows.text.str.strip() if "text" in rows else rows.image.str["bytes"]) for rows in splits]
        x, test_x = (encoder.embedder.embed(part)[:, : encoder.embedder.layer_sizes[0]].numpy() for part in inputs)
        scores["logistic"] = score_estimator(fit_logistic_regression(x, case, [1, 0.1, 0.01]), test_x)
    else:
        table = pd.get_dummies(pd.concat([case.train, case.test]).drop(columns="label")).to_numpy(float)
        x, test_x = np.split(StandardScaler().fit(table[: len(case.train)]).transform(table), [len(case.train)])
        scores["logistic"] = score_estimator(fit_logistic_regression(x, case, [100, 10, 1, 0.1]), test_x)
        trees = HistGradientBoostingClassifier(random_state=0).fit(x, case.train.label)
        scores["trees"] = score_estimator(trees, test_x)
    if "text" in case.train:
        vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(1, 4), sublinear_tf=True)
        svm = LinearSVC(class_weight=case.class_weight).fit(vectorizer.fit_transform(case.train.text), case.train.label)
        scores["tfidf"] = score_estimator(svm, vectorizer.transform(case.test.text))
    return scores


def simulate_calibration_error(bins: list[CalibrationBin]) -> float:
    """Return the mean calibration error of a perfectly calibrated model with these bins, which is sampling noise."""
    counts, confidences = np.array([part["rows"] for part in bins]), np.array([part["confidence"] for part in bins])
    correct_counts = np.random.default_rng(0).binomial(counts, confidences.clip(max=1), (1000, len(bins)))
    return float(np.abs(correct_counts - counts * confidences).sum(1).mean() / counts.sum())


def simulate_max_label_rate(label_sizes: np.ndarray) -> float:
    """Return the mean of the highest flagged fraction among labels of these sizes, if each is flagged at exactly 5%."""
    flagged_counts = np.random.default_rng(0).binomial(label_sizes, DEFAULT_UNKNOWN_RATE, (1000, len(label_sizes)))
    return float((flagged_counts / label_sizes).max(1).mean())


def measure_case(case: Case) -> Metrics:
    learner, labels = Learner(), np.random.default_rng(0).permutation(np.unique(case.train.label))
    for increment_labels in np.array_split(labels, case.increment_count):
        learner.learn(case.train[case.train.label.isin(increment_labels)])
    evaluation, inputs = learner.evaluate(case.test), case.test.drop(columns="label")
    score = evaluation["accuracy"]
    if case.uses_auc:
        score = roc_auc_score(case.test.label, learner.predict_proba(inputs)[:, np.argsort(learner.classes_)[1]])
    flags = pd.Series(learner.predict_table(inputs)["unknown"]).groupby(case.test.label.to_numpy())
    label_sizes = flags.size()[flags.size() >= MIN_LABEL_ROW_COUNT]
    label_rates = flags.mean()[label_sizes.index]
    off_topic = None if case.off_topic is None else learner.predict_table(case.off_topic[["text"]])["unknown"]
    return {
        "row_counts": [len(case.train), len(case.test)],
        "metric": "AUC" if case.uses_auc else "accuracy",
        "score": float(score),
        "calibration_error": evaluation["calibration_error"],
        "calibration_noise": simulate_calibration_error(evaluation["calibration"]),
        "flagged": evaluation["unknown"],
        "max_label_flagged": float(label_rates.max()) if len(label_rates) else None,
        "max_label_noise": simulate_max_label_rate(label_sizes.to_numpy()) if len(label_rates) else None,
        "off_topic_flagged": None if off_topic is None else float(np.mean(off_topic)),
        "baselines": score_baselines(case, learner),
    }


def format_table(results: dict[str, Metrics]) -> str:
    def format_percent(value: float | None) -> str:
        return "" if value is None else f"{100 * value:.1f}"

    header = ["Case", "Train / test rows", "`analytic`", "Logistic", "TF-IDF or trees", "ECE (noise)", "Flagged"]
    lines, summaries = [[*header, "Worst label (noise)", "Off-topic"], ["---"] * 9], []
    for group, cases in (("Tuning", TUNING_CASES), ("Held-out", HELD_OUT_CASES)):
        margins = {}
        for name in filter(results.__contains__, cases):
            result = results[name]
            baselines = result["baselines"]
            margins[name] = 100 * (result["score"] - max(baselines.values()))
            scores = [result["score"], baselines["logistic"], baselines.get("tfidf", baselines.get("trees"))]
            keys = ("flagged", "max_label_flagged", "max_label_noise", "off_topic_flagged")
            flagged, worst_label, label_noise, off_topic = (format_percent(result[key]) for key in keys)
            rates = [flagged, worst_label and f"{worst_label} ({label_noise})", off_topic]
            title = f"{name}{' (AUC)' if result['metric'] == 'AUC' else ''}{' †' if cases is HELD_OUT_CASES else ''}"
            sizes = "{:,} / {:,}".format(*result["row_counts"])
            error = f"{result['calibration_error']:.3f} ({result['calibration_noise']:.3f})"
            lines.append([title, sizes, *map(format_percent, scores), error, *rates])
        if margins:
            worst = min(margins, key=margins.__getitem__)
            summaries.append(
                f"{group} cases, against the better baseline of each: mean {np.mean(list(margins.values())):+.1f} "
                f"points, median {np.median(list(margins.values())):+.1f}, worst {margins[worst]:+.1f} ({worst})."
            )
    return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", *summaries])


def main() -> None:
    cases, parser = TUNING_CASES | HELD_OUT_CASES, argparse.ArgumentParser()
    parser.add_argument("data", type=Path, help="the dataset directory, as for `lifelong bench --data-dir`")
    parser.add_argument("public", type=Path, help="a directory with clones of the repositories in docs/analytic.md")
    parser.add_argument("names", nargs="*", help=f"the cases to run; by default all: {', '.join(cases)}")
    arguments = parser.parse_args()
    with TemporaryDirectory() as cache_directory:
        os.environ.setdefault("LIFELONG_CACHE", cache_directory)  # the baselines reuse the embeddings
        for name in arguments.names or cases:
            metrics = measure_case(cases[name](Directories(arguments.data, arguments.public)))
            print(name, json.dumps(metrics), flush=True)
            results = (json.loads(RESULTS_PATH.read_text()) if RESULTS_PATH.exists() else {}) | {name: metrics}
            lines = (f" {json.dumps(key)}: {json.dumps(results[key])}" for key in sorted(results))
            RESULTS_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(format_table(results))


if __name__ == "__main__":
    main()
