"""A backbone as a graph on ONNX Runtime, and the disk cache of such graphs. This module does not import PyTorch."""

import hashlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import safetensors.numpy
from platformdirs import user_cache_path
from safetensors import SafetensorError, safe_open

from lifelong.encoders.hub import PretrainedBackbone
from lifelong.errors import ModelFormatError, ResourceError
from lifelong.progress import Advance
from lifelong.runtime.onnx import Session, create_session
from lifelong.storage.atomic import write_atomically

type Arrays = dict[str, np.ndarray]
type WeightReader = Callable[[str], np.ndarray]

_GRAPH_VERSION = 1  # part of the cache key; increase it whenever a graph changes


@dataclass(eq=False)
class OnnxBackbone:
    """A frozen graph whose output is "embeddings" (rows, size)."""

    graph: bytes
    shared_inputs: Arrays = field(default_factory=dict)  # large weights, which all sessions read from one copy
    _sessions: dict[int, Session] = field(default_factory=dict, init=False)  # by thread count

    def load_session(self, thread_count: int) -> Session:
        """Return the session that divides each operator among `thread_count` threads."""
        if thread_count not in self._sessions:
            self._sessions[thread_count] = create_session(self.graph, thread_count)
        return self._sessions[thread_count]

    def run_batches(
        self, batches: list[Arrays], thread_count: int, advance: Advance = lambda count: None
    ) -> np.ndarray:
        """Embed each batch on one thread, so that none waits for another. A single batch uses all threads."""
        if len(batches) == 1:
            return self.load_session(thread_count)(batches[0] | self.shared_inputs)[0]
        run_graph, parts = self.load_session(1), []
        with ThreadPoolExecutor(thread_count) as executor:
            for (part,) in executor.map(run_graph, (batch | self.shared_inputs for batch in batches)):
                parts.append(part)
                advance(len(part))
        return np.concatenate(parts)


@contextmanager
def open_weights(backbone: PretrainedBackbone, prefix: str = "") -> Iterator[WeightReader]:
    """Yield the function that reads a weight as float32. Its name in the checkpoint may start with `prefix`."""
    with safe_open(backbone.directory / "model.safetensors", "numpy") as checkpoint:
        names = {name.removeprefix(prefix): name for name in checkpoint.offset_keys()}

        def read_weight(name: str) -> np.ndarray:
            if name not in names:
                raise ModelFormatError(f'The checkpoint of the backbone "{backbone.name}" lacks "{name}".')
            return np.asarray(checkpoint.get_tensor(names[name]), np.float32)

        yield read_weight


def read_linear_layers(read_weight: WeightReader, *names: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the weight and the bias of the layer that concatenates the outputs of the layers with these names."""
    weight, bias = (np.concatenate([read_weight(f"{name}.{kind}") for name in names]) for kind in ("weight", "bias"))
    return weight, bias


def load_cached_arrays(
    backbone: PretrainedBackbone, options: tuple[object, ...], build: Callable[[], Arrays]
) -> Arrays:
    """Return the result of `build` from the user's cache directory. A missing or truncated entry is built again.

    An entry is made of the verified files of `backbone`, so using it needs neither them nor the hub client.
    """
    key = repr((backbone.fingerprint, tuple(options), _GRAPH_VERSION))
    path = user_cache_path("lifelong") / f"backbone-{hashlib.sha256(key.encode()).hexdigest()[:32]}.safetensors"
    with suppress(OSError, SafetensorError):
        return safetensors.numpy.load_file(path)
    arrays = build()
    with suppress(OSError, ResourceError):  # the cache may be read-only or full
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent) as directory:  # other processes may be writing the same entry
            write_atomically(Path(directory, path.name), safetensors.numpy.save(arrays))
            Path(directory, path.name).replace(path)
    return arrays
