"""Serialization of a state tree as one safetensors file, with everything but the tensors as JSON in its metadata."""

import json
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
from torch import Tensor

from lifelong.storage.state import Tree, map_tree

_REFERENCE_KEY = "$tensor"


def serialize_tree(tree: Tree) -> bytes:
    """Return the bytes of the safetensors file for `tree`."""
    tensors: dict[str, Tensor] = {}
    storage_pointers: set[int] = set()

    def replace_by_reference(leaf: object) -> object:
        if not isinstance(leaf, Tensor):
            return leaf
        is_shared = leaf.untyped_storage().data_ptr() in storage_pointers  # safetensors rejects shared storage
        storage_pointers.add(leaf.untyped_storage().data_ptr())
        name = str(len(tensors))
        tensors[name] = (leaf.clone() if is_shared else leaf).cpu().contiguous()
        return {_REFERENCE_KEY: [name]}

    structure = json.dumps(map_tree(tree, replace_by_reference))
    return safetensors.torch.save(tensors, metadata={"tree": structure})


def _resolve_references(structure: str, get_tensor: Callable[[str], Tensor]) -> Tree:
    return json.loads(
        structure,
        object_hook=lambda node: get_tensor(*node[_REFERENCE_KEY]) if list(node) == [_REFERENCE_KEY] else node,
    )


def deserialize_tree(data: bytes) -> Tree:
    """Invert `serialize_tree`."""
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return _resolve_references(header["__metadata__"]["tree"], safetensors.torch.load(data).__getitem__)


def load_tree(path: Path) -> Tree:
    """Load a file's tree with memory-mapped tensors, which use memory only once they are read."""
    with safetensors.safe_open(path, "pt") as file:
        return _resolve_references(file.metadata()["tree"], file.get_tensor)
