"""An immutable state tree, and the content-addressed file that stores it. Versions share unchanged files."""

import sys
from collections.abc import Buffer
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError
from torch import Tensor

from lifelong.errors import ModelFormatError
from lifelong.storage.archive import deserialize_tree, load_tree, serialize_tree
from lifelong.storage.atomic import retry_while_open, write_atomically
from lifelong.storage.manifest import compute_digest
from lifelong.storage.state import Tree


def are_trees_equal(left: Tree, right: Tree) -> bool:
    """Return whether two trees serialize to the same bytes."""
    if left is right:
        return True
    if type(left) is not type(right):
        return False
    if isinstance(left, Tensor):
        return left.dtype == right.dtype and left.device == right.device and torch.equal(left, right)
    if isinstance(left, dict):
        return list(left) == list(right) and all(map(are_trees_equal, left.values(), right.values()))
    if isinstance(left, list):
        return len(left) == len(right) and all(map(are_trees_equal, left, right))
    return bool(left == right)


def _get_file_identity(path: Path) -> tuple[Path, int, int] | None:
    status = path.stat() if path.is_file() else None
    return status and (path.absolute(), status.st_size, status.st_mtime_ns)


class StateFile:
    """A tree that is hashed only when it is first written, or a file that is verified only when it is first read."""

    def __init__(self, kind: str, tree: Tree) -> None:
        self._kind, self._tree, self._name = kind, tree, ""
        self._unverified_content: Buffer | None = None
        self._error = ""
        self._identity: tuple[Path, int, int] | None = None  # of the file that is known to hold the tree

    @classmethod
    def open(cls, path: Path) -> Self:
        """Open a file, which stays readable after a writer deletes it. Errors are deferred until `read_tree`."""
        file = cls(path.name.partition("-")[0], None)
        file._name, file._identity = path.name, _get_file_identity(path)
        try:
            if file._identity is None:
                file._error = "is missing"
            elif sys.platform == "win32":  # a mapped file could not be deleted there, even by an erasure
                file._unverified_content = content = retry_while_open(path.read_bytes)
                file._tree = deserialize_tree(content)
            else:
                file._tree = load_tree(path)
                mapping = torch.from_file(str(path), size=file._identity[1], dtype=torch.uint8)
                file._unverified_content = mapping.numpy().data
        except OSError as error:
            file._error = f"cannot be read ({error})"
        except (SafetensorError, ValueError, KeyError, TypeError, RuntimeError):
            file._error = "was truncated or modified"
        return file

    def read_tree(self) -> Tree:
        """Return the tree, or raise `ModelFormatError` if the file is missing or damaged."""
        content, self._unverified_content = self._unverified_content, None
        if content is not None and compute_digest(content) not in self._name:
            self._error = "was truncated or modified"
        if self._error:
            raise ModelFormatError(f"{self._name} {self._error}")
        return self._tree

    def write_to(self, directory: Path) -> str:
        """Write the file unless `directory` already has it, and return its name."""
        if self._error or not self._identity or self._identity != _get_file_identity(directory / self._name):
            content = serialize_tree(self.read_tree())
            self._name = f"{self._kind}-{compute_digest(content)}.safetensors"
            write_atomically(directory / self._name, content)
            self._identity = _get_file_identity(directory / self._name)
        return self._name
