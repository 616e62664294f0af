"""Add labels and tasks to a model without forgetting old ones or keeping the old data."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from lifelong.errors import (
    CheckFailedError,
    ConfigError,
    DataError,
    LifelongError,
    ModelFormatError,
    ResourceError,
    TrainingDivergedError,
)

if TYPE_CHECKING:
    from lifelong.export.predictor import TextPredictor
    from lifelong.learner import Learner
    from lifelong.runtime.cluster import on_ray
    from lifelong.runtime.distributed import data_parallel

__all__ = [
    "CheckFailedError",
    "ConfigError",
    "DataError",
    "Learner",
    "LifelongError",
    "ModelFormatError",
    "ResourceError",
    "TextPredictor",
    "TrainingDivergedError",
    "data_parallel",
    "on_ray",
]

# Libraries read these when they are first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime's official builds upload usage events
if "OMP_WAIT_POLICY" not in os.environ:
    # By default, OpenMP's threads spin for milliseconds, and take the core from the thread that they wait for whenever
    # another process is busy. A short spin still bridges the gap between consecutive operations.
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")

# Imported on first use, so that `lifelong --help` and `lifelong info` do not import PyTorch.
_LAZY_MODULES = {
    "Learner": "learner",
    "TextPredictor": "export.predictor",
    "data_parallel": "runtime.distributed",
    "on_ray": "runtime.cluster",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'lifelong' has no attribute {name!r}")
    return getattr(import_module(f"lifelong.{_LAZY_MODULES[name]}"), name)
