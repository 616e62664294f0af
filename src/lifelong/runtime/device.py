"""The compute device, its precision, its random number generator and its memory errors."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from lifelong.errors import ConfigError, ResourceError

_MAX_DATA_FRACTION = 0.25  # of a GPU's memory
_ALLOCATION_FAILURES = ("allocate memory", "out of memory", "_ALLOC_FAILED", "ALLOCATION_FAILED")


@cache
def cpu_supports(*features: str) -> bool:
    """Return whether the CPU has any of these instruction set extensions."""
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(feature) for feature in features)


def _resolve_device(requested: str | torch.device | None) -> torch.device:
    origin = "LIFELONG_DEVICE" if requested is None else "`device`"
    name = str(requested or os.environ.get("LIFELONG_DEVICE") or ("cuda" if torch.cuda.is_available() else "cpu"))
    device_type, separator, index = name.partition(":")
    if device_type not in ("cpu", "cuda") or (separator and not index.isdecimal()):
        raise ConfigError(f'{origin} must be "cpu", "cuda" or "cuda:INDEX", got "{name}".')
    if device_type == "cpu":
        return torch.device("cpu")
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if int(index or 0) >= gpu_count:
        raise ResourceError(f'{origin} is "{name}", but this machine has {gpu_count} CUDA devices. Use "cpu".')
    current_index = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    return torch.device("cuda", int(index or os.environ.get("LOCAL_RANK") or current_index) % gpu_count)


@dataclass(frozen=True)
class Runtime:
    """The resources that one `Learner` computes with. They are not saved with the model."""

    device: torch.device
    cache_directory: Path | None = None  # for backbone features; None disables the cache

    @classmethod
    def resolve(
        cls, device: str | torch.device | None = None, cache_directory: str | os.PathLike[str] | None = None
    ) -> Self:
        """Validate the arguments, and take the defaults from `LIFELONG_DEVICE`, `LIFELONG_CACHE` and the hardware."""
        cache_directory = cache_directory or os.environ.get("LIFELONG_CACHE")
        return cls(_resolve_device(device), Path(cache_directory) if cache_directory else None)

    @property
    def fast_dtype(self) -> torch.dtype:
        """bfloat16 if the device supports it natively, else float32, which is faster than emulation."""
        if self.device.type == "cuda":
            is_native = torch.cuda.get_device_capability(self.device) >= (8, 0)
        else:
            is_native = cpu_supports("avx512_bf16", "amx_bf16")
        return torch.bfloat16 if is_native else torch.float32

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make the device current, with deterministic kernels and exact float32, and translate memory errors."""
        with translate_oom_error(), ExitStack() as stack:
            if self.device.type == "cuda":
                stack.enter_context(torch.cuda.device(self.device))
                cudnn = torch.backends.cudnn
                for backend, flag, value in (
                    (cudnn, "deterministic", True),
                    (cudnn, "benchmark", False),
                    (cudnn.conv, "fp32_precision", "ieee"),  # type: ignore[attr-defined]
                    (torch.backends.cuda.matmul, "fp32_precision", "ieee"),
                ):
                    stack.callback(setattr, backend, flag, getattr(backend, flag))
                    setattr(backend, flag, value)
            yield


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy an input to `device` without waiting. Token IDs (int32) stay on the CPU, where batching reads them."""
    return tensor if tensor.dtype == torch.int32 else tensor.to(device, non_blocking=True)


def fits_on_device(byte_count: int, device: torch.device) -> bool:
    """Return whether `device` can hold this much data besides a model. The result ignores other processes."""
    return device.type != "cuda" or byte_count <= _MAX_DATA_FRACTION * torch.cuda.mem_get_info(device)[1]


def get_generators(device: torch.device) -> list[torch.Generator]:
    """Return the default generator of the CPU, and that of `device` if it is a GPU."""
    if device.type != "cuda":
        return [torch.default_generator]
    torch.cuda.init()
    return [torch.default_generator, torch.cuda.default_generators[device.index]]


@contextmanager
def seed_generators(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the generators of the CPU and `device` and enable gradients. The caller's states are restored on exit."""
    with ExitStack() as stack, torch.enable_grad():
        for generator in get_generators(device):
            stack.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        yield


@contextmanager
def translate_oom_error() -> Iterator[None]:
    """Convert a failed allocation into a `ResourceError` that names the settings to lower."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        is_oom_type = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not is_oom_type and not any(text in str(error) for text in _ALLOCATION_FAILURES):
            raise
        raise ResourceError(
            "Out of memory. With LoRA, lower `tokens_at_once` or `max_tokens`, or use `checkpointing=True`. "
            "Otherwise lower `batch_size`, `width` or `features`, or learn fewer rows per call."
        ) from None
