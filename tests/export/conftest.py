"""Configuration of the export tests."""

import logging

import torch  # noqa: F401

# pytest attaches its handlers to loggers that do not propagate, and with a handler PyTorch records every traced symbol.
logging.getLogger("torch.__trace").propagate = True
