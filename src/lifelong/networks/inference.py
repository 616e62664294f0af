"""Running a network, or a snapshot of it, without gradients."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.weak import WeakIdKeyDictionary

from lifelong.networks.head import Snapshot
from lifelong.networks.network import Network
from lifelong.runtime.device import fits_on_device, upload

_device_copies = WeakIdKeyDictionary()  # of saved tensors, which are never modified; a copy is freed with its source


def scale_pixels(x: Tensor) -> Tensor:
    """Convert uint8 pixels to floats from 0 to 1, and return any other tensor unchanged."""
    return x / 255 if x.dtype == torch.uint8 else x


@contextmanager
def use_eval_mode(module: nn.Module) -> Iterator[None]:
    """Disable gradients and training mode, and restore each submodule's mode on exit."""
    modes = {submodule: submodule.training for submodule in module.modules()}
    try:
        with torch.no_grad():
            module.eval()
            yield
    finally:
        for submodule, mode in modes.items():
            submodule.training = mode


def get_device_weights(snapshot: Snapshot, device: torch.device) -> Snapshot:
    """Return `snapshot` on `device`. The copies are cached while the device has enough memory."""
    weights = {name: _device_copies.get(tensor, tensor) for name, tensor in snapshot.items()}
    missing = {name: tensor.to(device) for name, tensor in weights.items() if tensor.device != device}
    if missing and fits_on_device(sum(copy.nbytes for copy in (*_device_copies.values(), *missing.values())), device):
        for name, copy in missing.items():
            _device_copies[snapshot[name]] = copy
    return weights | missing


def run_on_device(network: Network, x: Tensor, snapshot: Snapshot) -> tuple[Tensor, Tensor]:
    """Return outputs (rows, rotations, classes) and features (rows, features). `snapshot` overrides the weights."""
    device = network.head.weight.device
    weights = get_device_weights(snapshot, device)
    with use_eval_mode(network):
        results = [
            functional_call(network, weights, (scale_pixels(upload(batch, device)), True), tie_weights=False)
            for batch in x.split(128 if x.ndim > 2 and device.type == "cpu" else 2048)
        ]
    outputs, features = zip(*results, strict=True)
    return torch.cat(outputs).float(), torch.cat(features).float()


def run_inference(network: Network, x: Tensor, snapshot: Snapshot) -> tuple[Tensor, Tensor]:
    """Return the results of `run_on_device` on the CPU."""
    outputs, features = run_on_device(network, x, snapshot)
    return outputs.cpu(), features.cpu()
