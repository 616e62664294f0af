"""Defaults shared by the Python API and the CLI. Each method declares the defaults of its settings."""

DEFAULT_METHOD = "analytic"
DEFAULT_TRAINED_METHOD = "driftnet"  # where weights must be trained: for LoRA, and for images from scratch
DEFAULT_UNKNOWN_RATE = 0.05
