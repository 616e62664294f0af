"""Text classifiers that `text_speed.py` times, each in its own process, as `workloads.py` does."""

import json
import os
import pickle
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from workloads import Metrics, compute_accuracy, measure_latency, read_columns, time_call

ONNX_REPOSITORY = "Xenova/all-MiniLM-L6-v2"
ONNX_FILES = {"float32": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}
PEER_BATCH_SIZE = 32

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def measure_prediction(predict: Callable[[list[str]], list[object]], test_path: str) -> Metrics:
    """Return the accuracy, the texts per second in one call, and the median seconds for one text."""
    test = read_columns(test_path)
    predict(test["text"][:100])
    start_cpu_seconds = time.process_time()
    seconds, labels = time_call(lambda: predict(test["text"]))
    return {
        "accuracy": compute_accuracy(labels, test),
        "rate": len(labels) / seconds,
        "cpu_seconds_per_text": (time.process_time() - start_cpu_seconds) / len(labels),
        "latency": measure_latency(lambda text: predict([text]), test["text"])["latency"],
    }


def run_learner(model_path: str, test_path: str) -> Metrics:
    from lifelong import Learner

    return measure_prediction(Learner.load(model_path).predict, test_path)


def run_text_predictor(export_path: str, test_path: str) -> Metrics:
    from lifelong import TextPredictor

    predictor = TextPredictor.load(export_path)
    return measure_prediction(lambda texts: predictor.predict_texts(texts).labels, test_path)


def _load_onnx_encoder(precision: str, order: str) -> Callable[[list[str]], np.ndarray]:
    """Return MiniLM on ONNX Runtime with default options. It batches texts in "file" order, or "sorted" by tokens."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    session = onnxruntime.InferenceSession(hf_hub_download(ONNX_REPOSITORY, ONNX_FILES[precision]))
    tokenizer = Tokenizer.from_file(hf_hub_download(ONNX_REPOSITORY, "tokenizer.json"))
    tokenizer.enable_truncation(256)
    tokenizer.no_padding()

    def encode_texts(texts: list[str]) -> np.ndarray:
        sequences = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        indices = np.argsort(list(map(len, sequences))) if order == "sorted" else np.arange(len(texts))
        embeddings = np.empty((len(texts), 384), np.float32)
        for start in range(0, len(texts), PEER_BATCH_SIZE):
            batch = [sequences[index] for index in indices[start : start + PEER_BATCH_SIZE]]
            length = max(map(len, batch))
            token_ids = np.array([sequence + [0] * (length - len(sequence)) for sequence in batch])
            mask = (token_ids > 0).astype(np.int64)
            (states,) = session.run(None, {"input_ids": token_ids, "attention_mask": mask, "token_type_ids": 0 * mask})
            embeddings[indices[start : start + PEER_BATCH_SIZE]] = (mask[:, None].astype(np.float32) @ states)[:, 0]
        return embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)

    return encode_texts


def fit_onnx_peer(precision: str, head_path: str, train_path: str) -> Metrics:
    from sklearn.linear_model import LogisticRegression

    train = read_columns(train_path)
    x = _load_onnx_encoder(precision, "sorted")(train["text"])
    classifier = LogisticRegression(alpha=0.01, max_iter=200).fit(x, train["label"])
    Path(head_path).write_bytes(
        pickle.dumps((classifier.coef_.T.astype(np.float32), classifier.intercept_, classifier.classes_))
    )
    return {}


def run_onnx_peer(precision: str, order: str, head_path: str, test_path: str) -> Metrics:
    encode_texts = _load_onnx_encoder(precision, order)
    weights, bias, classes = pickle.loads(Path(head_path).read_bytes())
    return measure_prediction(lambda texts: classes[(encode_texts(texts) @ weights + bias).argmax(1)], test_path)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
