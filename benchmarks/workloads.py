"""Workloads that are timed in a separate process. `python workloads.py FUNCTION ARGUMENT...` prints JSON metrics.

Peer libraries are installed in another environment, so each function imports its dependencies itself.
"""

import io
import json
import pickle
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any

import pyarrow.parquet as pq

TEXT_MODEL, IMAGE_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "facebook/dinov2-small"

type Metrics = dict[str, float]
type Columns = dict[str, list[Any]]


def read_columns(path: str) -> Columns:
    return pq.read_table(path).to_pydict()


def time_call[T](function: Callable[[], T]) -> tuple[float, T]:
    """Return the wall time in seconds and the result of `function`."""
    start_time = time.perf_counter()
    result = function()
    return time.perf_counter() - start_time, result


def compute_accuracy(predictions: Iterable[object], test: Columns) -> float:
    return mean(bool(prediction == label) for prediction, label in zip(predictions, test["label"], strict=True))


def measure_latency(predict: Callable[[str], object], texts: list[str]) -> Metrics:
    """Return the median latency on about 200 single texts, and the total time that this measurement took."""
    sample = texts[:: max(1, len(texts) // 200)]
    total_seconds, latency = time_call(lambda: median(time_call(partial(predict, text))[0] for text in sample))
    return {"latency": latency, "latency_test_seconds": total_seconds}


# Learn several increments, and then predict.


def run_lifelong_increments(test_path: str, *increment_paths: str) -> Metrics:
    from lifelong import Learner

    learner, test = Learner(), read_columns(test_path)
    for path in increment_paths:
        learner.learn(path)
    accuracy = compute_accuracy(learner.predict(test["text"]), test)
    return {"accuracy": accuracy} | measure_latency(lambda text: learner.predict([text]), test["text"])


def run_adaptive_classifier_increments(test_path: str, *increment_paths: str) -> Metrics:
    from adaptive_classifier import AdaptiveClassifier

    classifier, test = AdaptiveClassifier(TEXT_MODEL), read_columns(test_path)
    for increment in map(read_columns, increment_paths):
        classifier.add_examples(increment["text"], increment["label"])
    accuracy = compute_accuracy([ranking[0][0] for ranking in classifier.predict_batch(test["text"], k=1)], test)
    return {"accuracy": accuracy} | measure_latency(classifier.predict, test["text"])


# Add ten labels to a loaded model, and then predict many texts.


def run_lifelong_addition(test_path: str, old_path: str, new_path: str) -> Metrics:
    from lifelong import Learner

    learner, test = Learner(), read_columns(test_path)
    learner.learn(old_path)
    # The prediction forces the deferred solve into the timed call.
    learn_seconds, _ = time_call(lambda: (learner.learn(new_path), learner.predict(["ready"])))
    predict_seconds, predictions = time_call(lambda: learner.predict(test["text"]))
    return {"adding": learn_seconds, "bulk": predict_seconds, "accuracy": compute_accuracy(predictions, test)}


def run_refit_addition(test_path: str, old_path: str, new_path: str) -> Metrics:
    """Encode all rows again and refit."""
    from sentence_transformers import SentenceTransformer
    from sklearn.linear_model import LogisticRegression

    encoder = SentenceTransformer(TEXT_MODEL)
    test, old, new = map(read_columns, (test_path, old_path, new_path))
    texts, labels = old["text"] + new["text"], old["label"] + new["label"]
    encoder.encode(texts[:64])  # warm-up
    encode_seconds, x = time_call(lambda: encoder.encode(texts))
    fit_seconds, classifier = time_call(lambda: LogisticRegression(alpha=0.01, max_iter=200).fit(x, labels))
    predict_seconds, test_x = time_call(lambda: encoder.encode(test["text"]))
    accuracy = compute_accuracy(classifier.predict(test_x), test)
    return {"adding": encode_seconds + fit_seconds, "bulk": predict_seconds, "accuracy": accuracy}


# Learn and predict a large table.


def run_lifelong_table(test_path: str, train_path: str) -> Metrics:
    from lifelong import Learner

    learner = Learner()
    seconds, (_, predictions) = time_call(lambda: (learner.learn(train_path), learner.predict(test_path)))
    return {"warm": seconds, "accuracy": compute_accuracy(predictions, read_columns(test_path))}


def run_river_table(test_path: str, train_path: str, classifier_name: str) -> Metrics:
    from river import forest, linear_model, naive_bayes, preprocessing, tree

    classifier = {
        "ARFClassifier": lambda: forest.ARFClassifier(seed=0),
        "AMFClassifier": lambda: forest.AMFClassifier(seed=0),
        "HoeffdingTreeClassifier": tree.HoeffdingTreeClassifier,
        "GaussianNB": naive_bayes.GaussianNB,
        "SoftmaxRegression": lambda: preprocessing.StandardScaler() | linear_model.SoftmaxRegression(),
    }[classifier_name]()

    def learn_and_predict() -> list[object]:
        for row in pq.read_table(train_path).to_pylist():
            label = row.pop("label")
            classifier.learn_one(row, label)
        return [classifier.predict_one(row) for row in pq.read_table(test_path).drop_columns("label").to_pylist()]

    seconds, predictions = time_call(learn_and_predict)
    return {"warm": seconds, "accuracy": compute_accuracy(predictions, read_columns(test_path))}


# Run one operation, "learn" or "predict", on a saved model after it is loaded.


def _load_baseline_encoder(modality: str) -> Callable[[Columns], Any]:
    """Return a function from columns to a NumPy array of features (rows, features)."""
    import numpy as np

    if modality == "text":
        from sentence_transformers import SentenceTransformer

        encoder = SentenceTransformer(TEXT_MODEL, local_files_only=True)
        return lambda columns: encoder.encode(columns["text"])
    if modality == "table":
        return lambda columns: np.array([column for name, column in columns.items() if name != "label"]).T
    import torch
    from PIL import Image
    from transformers import AutoModel

    network = AutoModel.from_pretrained(IMAGE_MODEL, local_files_only=True).requires_grad_(False)

    def encode_images(columns: Columns) -> np.ndarray:
        files = (io.BytesIO(cell["bytes"] if isinstance(cell, dict) else cell) for cell in columns["image"])
        pixels = torch.from_numpy(np.stack([Image.open(file).convert("RGB").resize((224, 224)) for file in files]))
        batches = (pixels.permute(0, 3, 1, 2) / 64 - 2).split(8)
        return torch.cat([network(batch).pooler_output for batch in batches]).numpy()

    return encode_images


def run_refit_operation(modality: str, state_path: str, warm_up_path: str, operation: str, data_path: str) -> Metrics:
    """Run the baseline, which stores all features and refits a scikit-learn classifier. Only its first fit is saved."""
    import numpy as np
    from sklearn.base import ClassifierMixin
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.linear_model import LogisticRegression

    encode, has_state = _load_baseline_encoder(modality), Path(state_path).exists()
    features, labels, classifier = pickle.loads(Path(state_path).read_bytes()) if has_state else ([], [], None)
    if has_state:
        classifier.predict(encode(read_columns(warm_up_path)))  # the warm-up that lifelong gets
    if operation == "predict":
        return {"warm": time_call(lambda: classifier.predict(encode(read_columns(data_path))))[0]}

    def refit() -> ClassifierMixin:
        features.append(encode(columns := read_columns(data_path)))
        labels.extend(columns["label"])
        is_table = modality == "table"
        estimator = HistGradientBoostingClassifier() if is_table else LogisticRegression(alpha=0.01, max_iter=200)
        return estimator.fit(np.concatenate(features), labels)

    seconds, classifier = time_call(refit)
    if not has_state:
        Path(state_path).write_bytes(pickle.dumps((features, labels, classifier)))
    return {"warm": seconds}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
