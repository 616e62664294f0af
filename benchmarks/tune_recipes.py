"""A search over the baselines' settings in the `cpu` image recipe, on held-out training rows of CIFAR-100."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow.parquet as pq
from harness import Metrics, record_measurements

from lifelong.bench.compare import compare_methods
from lifelong.settings import Settings

_HELD_OUT_FRACTION = 0.1
_MAX_EPOCH_COUNT = 12
_ADAMW: Settings = {"optimiser": "adamw", "rate": 0.002, "weight_decay": 0.0}
_MUON: Settings = {"optimiser": "muon", "rate": 0.006}
_SLOW_MUON: Settings = {"optimiser": "muon", "rate": 0.002, "weight_decay": 0.0}
_NULL_SPACE_CANDIDATES = [
    _MUON | {"strength": 200, "norm_rate": 0.02},
    _MUON | {"strength": 200, "norm_rate": 0.002},
    _MUON | {"strength": 20_000, "norm_rate": 0.002},
    _MUON | {"strength": 20_000, "norm_rate": 0.002, "leak": 0.02, "projected_rate": 0.001},
    _MUON | {"strength": 20_000, "norm_rate": 0.002, "leak": 0.05, "projected_rate": 0.0003},
    _ADAMW | {"strength": 20_000, "norm_rate": 0.002, "leak": 0.02, "projected_rate": 0.0005},
]
_REPLAY_CANDIDATES: list[Settings] = [{"rate": rate} for rate in (0.01, 0.03, 0.1)]
CANDIDATES: dict[str, list[Settings]] = {
    "nscl": _NULL_SPACE_CANDIDATES,
    "adns": _NULL_SPACE_CANDIDATES[1:5],
    "gpm": [
        {"rate": 0.1, "leak": 0.005},
        {"rate": 0.1, "leak": 0.03, "projected_rate": 0.01},
        {"rate": 0.1, "leak": 0.005, "projected_rate": 0.02},
        {"rate": 0.03, "leak": 0.015},
    ],
    "owm": [
        {"rate": 0.1, "alpha": 0.01, "projected_rate": 0.01},
        {"rate": 0.1, "alpha": 0.001, "projected_rate": 0.01},
        {"rate": 0.1, "alpha": 0.0001, "projected_rate": 0.01},
        {"rate": 0.1, "alpha": 0.0001},
    ],
    "ewc": [base | {"strength": strength} for base in (_ADAMW, _SLOW_MUON) for strength in (1000, 10_000, 100_000)],
    "mas": [base | {"strength": strength} for base in (_ADAMW, _SLOW_MUON) for strength in (0.1, 1, 10)],
    "gem": _REPLAY_CANDIDATES,
    "agem": _REPLAY_CANDIDATES,
    "mega": _REPLAY_CANDIDATES,
}


def write_held_out_split(source_directory: Path, output_directory: Path) -> None:
    """Split the training file of `source_directory` into a training and a test file."""
    table = pq.read_table(source_directory / "train.parquet")
    is_held_out = np.random.default_rng(0).random(len(table)) < _HELD_OUT_FRACTION
    output_directory.mkdir()
    pq.write_table(table.filter(~is_held_out), output_directory / "train.parquet")
    pq.write_table(table.filter(is_held_out), output_directory / "test.parquet")


def score_candidates(method: str, data_directory: Path) -> list[Metrics]:
    """Return the accuracy and backward transfer of each candidate after all ten tasks, best first."""
    scores = []
    with TemporaryDirectory() as directory:
        write_held_out_split(data_directory / "cifar100", Path(directory, "cifar100"))
        for settings in CANDIDATES[method]:
            epoch_count = _MAX_EPOCH_COUNT // 4 if method == "gem" else _MAX_EPOCH_COUNT
            (result,) = compare_methods(
                "cifar100",
                [method],
                scenario="task",
                data_dir=Path(directory),
                settings=settings | {"epochs": epoch_count},
            )
            scores.append({"settings": settings, "accuracy": result["accuracy"], "bwt": result["bwt"]})
            print(method, scores[-1], flush=True)
    return sorted(scores, key=lambda score: -score["accuracy"])


if __name__ == "__main__":
    record_measurements({f"tune_{method}": partial(score_candidates, method) for method in CANDIDATES})
