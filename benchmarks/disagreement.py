"""What a group's several minima add to routing and to `unknown`, on finished runs of method_comparisons.py."""

from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow.parquet as pq
import torch
from harness import Metrics, record_measurements
from sklearn.metrics import roc_auc_score
from torch import Tensor

from lifelong import Learner
from lifelong.data.images import load_pixels
from lifelong.routing import retrieval
from lifelong.routing.experts import run_group
from lifelong.routing.uncertainty import compute_soft_variance

_DATASETS = {"cifar10": ("cifar10-jpeg", "cifar100"), "cifar100": ("cifar100", "cifar10-jpeg")}  # known, unknown
_UNKNOWN_ROW_STRIDE = 5
_combine_experts = retrieval._combine_experts


def _combine_without_disagreement(outputs: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    return _combine_experts(outputs, weights)[0], torch.ones(outputs.shape[1])


def measure_disagreement(run_name: str, data_directory: Path) -> Metrics:
    """Return the accuracy, and the AUROC for separating the test images from those of the other CIFAR."""
    names = _DATASETS[run_name.partition("_")[2]]
    known, unknown = (pq.read_table(data_directory / name / "test.parquet") for name in names)
    images = known["image"].to_pylist() + unknown["image"].to_pylist()[::_UNKNOWN_ROW_STRIDE]
    x = torch.from_numpy(load_pixels([image["bytes"] for image in images], 32)).permute(0, 3, 1, 2)
    learner, is_known = Learner.load(Path("runs", run_name, "driftnet-seed0", "model")), np.arange(len(x)) < len(known)
    model, classes = learner.get_model(), np.array(learner.classes_)
    method, router = model.method, model.method.routing.router

    def score_values(values: Tensor) -> Metrics:
        accuracy = np.mean(classes[values.argmax(1)][is_known] == known["label"].to_pylist())
        return {"accuracy": float(accuracy), "auroc": float(roc_auc_score(is_known, values.amax(1)))}

    # The router is the same in every variant, so it runs once.
    with model.runtime.activate(), patch.object(router, "predict_log_proba", return_value=router.predict_log_proba(x)):
        default = method.predict(x, 0, 1)
        with patch.object(retrieval, "_combine_experts", _combine_without_disagreement):
            without_disagreement = method.predict(x, 0, 1)
        with patch.object(method, "voters", 1):
            single_minimum = method.predict(x, 0, 1)
        variances = torch.zeros(len(x))
        for index, group in enumerate(method.expert_groups):
            rows = default.group_indices == index
            variances[rows] = compute_soft_variance(run_group(group, method.run_expert, x[rows])[1])
    return {
        "default": score_values(default.values),
        "without_disagreement": score_values(without_disagreement.values),
        "single_minimum": score_values(single_minimum.values),
        "variance_auroc": float(roc_auc_score(is_known, -variances)),
        "combined_auroc": float(roc_auc_score(is_known, default.values.amax(1) * (1 - variances))),
    }


if __name__ == "__main__":
    record_measurements({f"disagreement_{name}": partial(measure_disagreement, f"gpu_{name}") for name in _DATASETS})
