"""Thread counts and waiting policies. This module does not import PyTorch."""

import os

_MAX_DEFAULT_THREAD_COUNT = 4  # a few short texts gain nothing from more


def get_thread_count() -> int:
    """Return the number of threads for predicting a few short texts."""
    return min(_MAX_DEFAULT_THREAD_COUNT, os.process_cpu_count() or 1)
