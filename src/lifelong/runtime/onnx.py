"""Inference sessions of ONNX Runtime. This module does not import PyTorch."""

from collections.abc import Callable, Mapping

import numpy as np

type Session = Callable[[Mapping[str, np.ndarray]], list[np.ndarray]]
"""Maps a graph's inputs, by name, to its outputs. It is thread-safe, and raises `RuntimeError`."""

_FATAL_SEVERITY = 4  # the runtime would otherwise log each error that it also raises


def create_session(graph: bytes, thread_count: int) -> Session:
    """Load a serialized ONNX model for the CPU, without rewriting it."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = thread_count, _FATAL_SEVERITY
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_pattern = False  # it plans memory for each input shape, and texts have many
    options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads sleep between calls
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])

    def run_graph(inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        try:
            return session.run(None, inputs)
        except Exception as error:  # the runtime's errors have no narrower common base
            raise RuntimeError(str(error)) from error

    return run_graph
