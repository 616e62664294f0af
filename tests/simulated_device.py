"""An accelerator simulated on the CPU, which checks device placement and records transfers as CUDA would."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cpu", 1)

_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "unique", "equal", "allclose"}
_METADATA_FUNCTIONS = {"__get__", "__set__", "_has_compatible_shallow_copy_type", "_parse_to", "backward"}


def _get_storage(tensor):
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def _is_on_device(tensor):
    return getattr(_get_storage(tensor), "is_on_simulated_device", False)


def _find_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _mark(result, is_on_device):
    for tensor in _find_tensors(result):
        _get_storage(tensor).is_on_simulated_device = is_on_device
    return result


class SimulatedDevice(TorchFunctionMode):
    """Tracks which storages are on `DEVICE`. `downloads` and `uploads` list the functions that transferred data."""

    def __init__(self):
        super().__init__()
        self.downloads, self.uploads = [], []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func == Tensor.device.__get__ and _is_on_device(args[0]):
            return DEVICE
        if name in _METADATA_FUNCTIONS:
            return func(*args, **kwargs)
        if name in ("to", "cpu"):
            return self._transfer(func, args, kwargs)
        tensors = _find_tensors((args, kwargs))
        if kwargs.get("device") is not None:
            is_device_result = torch.device(kwargs["device"]) == DEVICE
            if is_device_result and name in ("tensor", "as_tensor"):
                self.uploads.append(name)
            return _mark(func(*args, **kwargs | {"device": "cpu"}), is_device_result)
        if not any(map(_is_on_device, tensors)):
            return func(*args, **kwargs)
        self._check_operands(name, args, tensors)
        result = func(*args, **kwargs)
        return result if name == "copy_" else _mark(result, True)

    def _transfer(self, func, args, kwargs):
        source, is_device_result = args[0], func is not Tensor.cpu and _is_on_device(args[0])
        for argument in (*args[1:], kwargs.get("device")):
            if isinstance(argument, Tensor):
                is_device_result = _is_on_device(argument)
            elif isinstance(argument, str | torch.device):
                is_device_result = torch.device(argument) == DEVICE
        result = func(*args, **kwargs)
        if is_device_result != _is_on_device(source):
            (self.uploads if is_device_result else self.downloads).append(func.__name__)
            result = result.clone()
        elif result.device.index is not None or result is not source:
            result = (
                result if result.dtype != source.dtype or kwargs.get("copy") or "memory_format" in kwargs else source
            )
        return _mark(result, is_device_result)

    def _check_operands(self, name, args, tensors):
        host_tensors = [tensor for tensor in tensors if tensor.ndim and not _is_on_device(tensor)]
        is_indexing = name in ("__getitem__", "__setitem__")
        has_device_mask = is_indexing and any(
            t.dtype == torch.bool and _is_on_device(t) for t in _find_tensors(args[1])
        )
        if name in _READS or has_device_mask or (name == "copy_" and not _is_on_device(args[0])):
            self.downloads.append(name)
        elif name in ("numpy", "__array__"):
            raise TypeError("A device tensor cannot be converted to NumPy.")
        elif host_tensors and _is_on_device(tensors[0]) and (is_indexing or name in ("copy_", "new_tensor")):
            self.uploads.append(name)
        elif host_tensors:
            raise RuntimeError(f"{name} received tensors on two devices.")
