"""discover, select, audit and explain with default settings. The audit's peer needs `cleanlab` to be importable."""

import os
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from harness import Metrics, read_peak_megabytes, record_measurements
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import cross_val_predict

from lifelong import Learner
from lifelong.core.inference import score_rows
from lifelong.curation.occlusion import occlude_row, remove_columns

_TEMPORARY_DIRECTORY = TemporaryDirectory()
_CACHE_DIRECTORY = os.environ.get("LIFELONG_CACHE", _TEMPORARY_DIRECTORY.name)  # not used where time is measured
_WITHHELD_COUNT, _MIN_PURITY = 15, 0.8
_INITIAL_ROWS_PER_LABEL, _BATCH_SIZE = 5, 200
_FLIPPED_FRACTION = 0.1
_LARGE_ROW_COUNT = 100_000

type Split = tuple[np.ndarray, np.ndarray]
"""Inputs and labels."""


def read_split(data_directory: Path, name: str, split: str) -> Split:
    if name == "digits":
        inputs, labels = load_digits(return_X_y=True)
        is_selected = (np.arange(len(labels)) % 3 == 0) == (split == "test")
        return inputs[is_selected], labels[is_selected].astype(str)
    table = pq.read_table(data_directory / name / f"{split}.parquet").to_pydict()
    inputs = table.get("text") or [cell["bytes"] for cell in table["image"]]
    return np.array(inputs, object), np.array(table.get("label", ["oos"] * len(inputs)), object)


def train_learner(inputs: np.ndarray, labels: np.ndarray) -> Learner:
    learner = Learner(cache_directory=_CACHE_DIRECTORY)
    learner.learn(inputs, labels)
    return learner


def sample_rows_by_label(labels: np.ndarray, row_count: int, rng: np.random.Generator) -> np.ndarray:
    return np.concatenate([rng.permutation(np.flatnonzero(labels == label))[:row_count] for label in np.unique(labels)])


def average_runs(runs: list[Metrics]) -> Metrics:
    return {name: float(np.mean([run[name] for run in runs if name in run])) for name in runs[0]} | {"runs": runs}


def score_clusters(cluster_numbers: list[int | None], labels: np.ndarray, withheld: np.ndarray) -> Metrics:
    """Count the withheld labels with a pure cluster, and those for which that has at least half of their rows."""
    numbers, row_counts = np.array([number or 0 for number in cluster_numbers]), Counter(labels)
    recovered, half_recovered, known_count = set(), set(), 0
    for number in range(1, numbers.max() + 1):
        ((label, count),) = Counter(labels[numbers == number]).most_common(1)
        known_count += label not in withheld and label != "oos"
        if label in withheld and count >= _MIN_PURITY * (numbers == number).sum():
            recovered.add(label)
            half_recovered |= {label} if 2 * count >= row_counts[label] else set()
    counts = {"recovered": len(recovered), "half_recovered": len(half_recovered)}
    return counts | {"clusters": int(numbers.max()), "known_label_clusters": known_count}


def measure_discover(name: str, withheld_count: int, data_directory: Path) -> Metrics:
    """Withhold random labels from training. The traffic is the test split, with any out-of-scope rows.

    "frequent" adds the withheld labels' training rows to it, and "unknown_only" keeps only their test rows.
    """
    (inputs, labels), test = (read_split(data_directory, name, split) for split in ("train", "test"))
    traffic = [test, *([read_split(data_directory, name, "oos")] if name == "clinc150" else [])]
    runs: dict[str, list[Metrics]] = {}
    for seed in range(5):
        withheld = np.random.default_rng(seed).permutation(np.unique(labels))[:withheld_count]
        is_withheld, is_test_withheld = np.isin(labels, withheld), np.isin(test[1], withheld)
        learner = train_learner(inputs[~is_withheld], labels[~is_withheld])
        for case, parts in {
            "test": traffic,
            "frequent": [*traffic, (inputs[is_withheld], labels[is_withheld])],
            "unknown_only": [(test[0][is_test_withheld], test[1][is_test_withheld])],
        }.items():
            traffic_inputs, traffic_labels = map(np.concatenate, zip(*parts, strict=True))
            numbers = learner.discover(traffic_inputs).annotations["cluster"]
            runs.setdefault(case, []).append(score_clusters(numbers, traffic_labels, withheld))
    return {case: average_runs(case_runs) for case, case_runs in runs.items()}


def count_labels_needed(
    train: Split, test: Split, accuracy: float, batch_size: int, seed: int, is_random: bool
) -> float:
    """Return the labeled rows at which the test accuracy first reaches `accuracy`, interpolated between batches."""
    (inputs, labels), rng = train, np.random.default_rng(seed)
    labeled = sample_rows_by_label(labels, _INITIAL_ROWS_PER_LABEL, rng)
    learner = train_learner(inputs[labeled], labels[labeled])
    curve = [(learner.evaluate(*test)["accuracy"], len(labeled))]
    while curve[-1][0] < accuracy and len(pool := np.setdiff1d(np.arange(len(labels)), labeled)):
        indices = rng.permutation(len(pool)) if is_random else learner.select(inputs[pool], batch_size).row_indices
        batch = pool[indices[:batch_size]]
        learner.learn(inputs[batch], labels[batch])
        labeled = np.concatenate([labeled, batch])
        curve.append((learner.evaluate(*test)["accuracy"], len(labeled)))
    return float(np.interp(accuracy, *zip(*curve[-2:], strict=True)))


def measure_select(name: str, accuracy: float, batch_size: int, seed_count: int, data_directory: Path) -> Metrics:
    """Count the labeled rows, including the initial ones, that selected and random batches need."""
    train, test = (read_split(data_directory, name, split) for split in ("train", "test"))
    count_labels = partial(count_labels_needed, train, test, accuracy, batch_size)
    runs = [{"select": count_labels(seed, False), "random": count_labels(seed, True)} for seed in range(seed_count)]
    return average_runs(runs) | {"accuracy": accuracy}


def flip_labels(labels: np.ndarray, vectors: np.ndarray, is_similar: bool, rng: np.random.Generator) -> np.ndarray:
    """Give a tenth of the rows any other label, or one of the three whose mean embedding is nearest."""
    names, indices = np.unique(labels, return_inverse=True)
    means = np.stack([vectors[indices == index].mean(0) for index in range(len(names))])
    others = np.linalg.norm(means[:, None] - means, axis=2).argsort(1)[:, 1 : 4 if is_similar else None]
    flipped = rng.permutation(len(labels))[: round(_FLIPPED_FRACTION * len(labels))]
    indices[flipped] = others[indices[flipped], rng.integers(others.shape[1], size=len(flipped))]
    return names[indices]


def rank_with_cleanlab(vectors: np.ndarray, labels: np.ndarray, penalty: float | None) -> tuple[Metrics, float]:
    """Return cleanlab's rankings from 5-fold logistic regression, and its `penalty`, by default tuned on log loss."""
    from cleanlab.rank import get_label_quality_scores

    indices = np.unique(labels, return_inverse=True)[1]
    predictions = {
        alpha: cross_val_predict(
            LogisticRegression(alpha=alpha, max_iter=300), vectors, indices, method="predict_proba"
        )
        for alpha in ([penalty] if penalty else np.array([0.03, 0.1, 0.3, 1, 3]) * vectors.var(0).sum())
    }
    penalty = min(predictions, key=lambda alpha: log_loss(indices, predictions[alpha]))
    rankings = {
        f"cleanlab_{method}": get_label_quality_scores(indices, predictions[penalty], method=method).argsort()
        for method in ("self_confidence", "normalized_margin")
    }
    return rankings, penalty


def measure_audit(name: str, seed_count: int, data_directory: Path) -> Metrics:
    """Return the fraction of flipped rows in the top tenth of the training split, which the model has learned.

    For "unlearned", the model has learned 5 clean rows of each label from the test split instead.
    """
    (inputs, labels), (test_inputs, test_labels) = (read_split(data_directory, name, s) for s in ("train", "test"))
    sample = sample_rows_by_label(test_labels, _INITIAL_ROWS_PER_LABEL, np.random.default_rng(0))
    small_learner = train_learner(test_inputs[sample], test_labels[sample])
    vectors, metrics, penalty = small_learner.embed(inputs).vectors, {}, None
    for noise, run_count in {"uniform": seed_count, "similar": 1}.items():
        runs = []
        for seed in range(run_count):
            noisy = flip_labels(labels, vectors, noise == "similar", np.random.default_rng(seed + 1))
            rankings, penalty = rank_with_cleanlab(vectors, noisy, penalty)
            rankings["learned"] = train_learner(inputs, noisy).audit(inputs, noisy).row_indices
            if not seed:
                rankings["unlearned"] = small_learner.audit(inputs, noisy).row_indices
            is_flipped = noisy != labels
            runs.append({key: float(is_flipped[order[: is_flipped.sum()]].mean()) for key, order in rankings.items()})
        metrics[noise] = average_runs(runs)
    return metrics


def measure_explain(name: str, rows_per_label: int, row_count: int, data_directory: Path) -> Metrics:
    """Return the mean absolute change of the answer's probability when its top part, or a random one, is removed."""
    (inputs, labels), rng = read_split(data_directory, name, "train"), np.random.default_rng(0)
    sample = sample_rows_by_label(labels, rows_per_label, rng)
    learner, test_inputs = train_learner(inputs[sample], labels[sample]), read_split(data_directory, name, "test")[0]
    explanations = learner.explain(rng.permutation(test_inputs)[:row_count])
    model, changes = learner.get_model(), []
    (rows,) = explanations.dataset
    for index, attributions in enumerate(explanations.attributions):
        occlusions = occlude_row(model.encoder, rows.select([index]))
        x = remove_columns(model.encoder, model.encoder.encode(occlusions.rows), occlusions.removed_columns)
        values = score_rows(model, occlusions.rows, 0.0, x=x).predictions.values
        differences = np.abs(values[1:] - values[0])[:, values[0].argmax()]
        changes.append((differences[occlusions.part_names.index(attributions[0].part)], differences.mean()))
    top, random = np.mean(changes, 0).tolist()
    return {"top": top, "random": random, "ratio": top / random}


def run_large_command(command: str, directory: Path, texts: list[str]) -> Metrics:
    """Run `command` on traffic.parquet, with embeddings that are generated from those of `texts` by adding noise.

    Each text that the command asks the backbone for, including windows, is charged at the measured rate.
    """
    learner, requested_counts = Learner.load(directory / "model"), []
    encoder = learner.get_model().encoder
    encoder.embed_inputs(texts[:64], is_exact=False)
    start_time = time.process_time()
    chunks = (texts[start : start + 1024] for start in range(0, len(texts), 1024))
    embeddings = torch.cat([encoder.embed_inputs(chunk, is_exact=False) for chunk in chunks])
    seconds_per_text, indices = (time.process_time() - start_time) / len(texts), {t: i for i, t in enumerate(texts)}
    noise = 0.005 * torch.randn(1024, embeddings.shape[1])

    def generate_embeddings(inputs: list[str], is_exact: bool) -> torch.Tensor:
        requested_counts.append(len(inputs))
        rows = [indices.get(text.rpartition(" #")[0], 0) for text in inputs]
        return embeddings[rows] + noise[torch.randint(len(noise), [len(rows)])]

    encoder.embed_inputs, start_time = generate_embeddings, time.process_time()
    options = {"count": 1000} if command == "select" else {}
    getattr(learner, command)(directory / "traffic.parquet", **options).save(directory / "out.csv")
    own_seconds, encoding_seconds = time.process_time() - start_time, seconds_per_text * _LARGE_ROW_COUNT
    return {
        "encoding_seconds": encoding_seconds,
        "own_seconds": own_seconds,
        "ratio": (own_seconds + seconds_per_text * sum(requested_counts)) / encoding_seconds,
        "megabytes": read_peak_megabytes(os.getpid()),
    }


def measure_scale(data_directory: Path) -> Metrics:
    """Return the CPU time and peak memory of discover and select on 100,000 rows, each in a new process."""
    (inputs, labels), rng = read_split(data_directory, "clinc150", "train"), np.random.default_rng(0)
    is_known = ~np.isin(labels, rng.permutation(np.unique(labels))[:_WITHHELD_COUNT])
    texts = [text for split in ("test", "oos") for text in read_split(data_directory, "clinc150", split)[0]]
    traffic = [f"{texts[index]} #{row}" for row, index in enumerate(rng.integers(len(texts), size=_LARGE_ROW_COUNT))]
    directory = Path(_TEMPORARY_DIRECTORY.name)
    train_learner(inputs[is_known], labels[is_known]).save(directory / "model")
    pq.write_table(pa.table({"text": traffic}), directory / "traffic.parquet")
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as executor:
        return {c: executor.submit(run_large_command, c, directory, texts).result() for c in ("discover", "select")}


MEASUREMENTS: dict[str, Callable[[Path], Metrics]] = {
    "discover_clinc150": partial(measure_discover, "clinc150", _WITHHELD_COUNT),
    "discover_banking77": partial(measure_discover, "banking77", 8),
    "discover_digits": partial(measure_discover, "digits", 3),
    "select_banking77": partial(measure_select, "banking77", 0.9, _BATCH_SIZE, 3),
    "select_clinc150": partial(measure_select, "clinc150", 0.94, 2 * _BATCH_SIZE, 1),
    "select_digits": partial(measure_select, "digits", 0.97, 25, 3),
    "audit_banking77": partial(measure_audit, "banking77", 3),
    "audit_clinc150": partial(measure_audit, "clinc150", 1),
    "audit_digits": partial(measure_audit, "digits", 3),
    "explain_banking77": partial(measure_explain, "banking77", 200, 200),
    "explain_digits": partial(measure_explain, "digits", 200, 300),
    "explain_cifar10": partial(measure_explain, "cifar10-jpeg", 10, 20),
    "curation_scale": measure_scale,
}

if __name__ == "__main__":
    record_measurements(MEASUREMENTS)
