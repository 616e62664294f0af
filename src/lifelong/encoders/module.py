"""A user-supplied `torch.nn.Module` as a frozen backbone."""

import copy
import hashlib

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from lifelong.errors import ConfigError
from lifelong.networks.inference import scale_pixels, use_eval_mode
from lifelong.runtime.device import translate_oom_error

_BATCH_SIZE = 64


def compute_module_digest(module: nn.Module) -> str:
    """Return the SHA-256 digest of the module's state dict values as float32."""
    weights = (weight.detach().cpu().float().numpy().tobytes() for weight in module.state_dict().values())
    return hashlib.sha256(b"".join(weights)).hexdigest()


def copy_to_device(module: nn.Module, device: torch.device) -> nn.Module:
    """Return `module` if it is on `device`, and otherwise a copy on `device`, so the user's module is never moved."""
    if all(tensor.device == device for tensor in (*module.parameters(), *module.buffers())):
        return module
    return copy.deepcopy(module).to(device)


def compute_module_features(module: nn.Module, x: Tensor, device: torch.device) -> Tensor:
    """Run `module`, which must be on `device`. Returns unit-length float32 features (rows, features) on the CPU."""
    try:
        with translate_oom_error(), use_eval_mode(module):
            outputs = [
                module(scale_pixels(batch.to(device))).flatten(1).float().cpu() for batch in x.split(_BATCH_SIZE)
            ]
    except (RuntimeError, AttributeError) as error:
        raise ConfigError(f"`backbone` must map rows of shape {list(x.shape[1:])} to a tensor: {error}") from None
    return normalize(torch.cat(outputs))
