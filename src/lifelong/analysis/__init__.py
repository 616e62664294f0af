"""Metrics for models and continual-learning runs, as plain functions that do not require PyTorch."""

from lifelong.analysis.continual import (
    compare_uncertainty,
    compute_adjusted_rand_index,
    compute_average_accuracy,
    compute_backward_transfer,
    compute_retrieval_accuracy,
    compute_standard_error,
)
from lifelong.analysis.drift import compute_drift
from lifelong.analysis.generation import compute_token_f1
from lifelong.analysis.precision import compute_precision_curve

__all__ = [
    "compare_uncertainty",
    "compute_adjusted_rand_index",
    "compute_average_accuracy",
    "compute_backward_transfer",
    "compute_drift",
    "compute_precision_curve",
    "compute_retrieval_accuracy",
    "compute_standard_error",
    "compute_token_f1",
]
