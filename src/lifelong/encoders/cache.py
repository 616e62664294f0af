"""Caches of embeddings, for workloads that encode the same rows repeatedly.

Embeddings reveal much about their inputs, so they outlive a call only if the `Runtime` has a `cache_directory`.
"""

import hashlib
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lifelong.data.rows import serialize_value

_temporary_database: ContextVar[sqlite3.Connection | None] = ContextVar("temporary_database", default=None)


@contextmanager
def reuse_embeddings() -> Iterator[None]:
    """Encode each input once until the end of the outermost such block."""
    if _temporary_database.get():
        yield
        return
    with closing(sqlite3.connect("")) as database:  # SQLite deletes it, even if the process is killed
        token = _temporary_database.set(database)
        try:
            yield
        finally:
            _temporary_database.reset(token)


def is_cache_active(cache_directory: Path | None) -> bool:
    return bool(cache_directory or _temporary_database.get())


def _compute_key(value: object) -> bytes:
    """Hash an input. An array's bytes do not determine its shape."""
    return hashlib.sha256(f"{getattr(value, 'shape', ())}".encode() + serialize_value(value)).digest()


def _embed_missing[T](
    embed: Callable[[list[T]], Tensor], inputs: list[T], database: sqlite3.Connection, table: str
) -> Tensor:
    keys = list(map(_compute_key, inputs))
    with database:
        database.execute(f"CREATE TABLE IF NOT EXISTS {table} (key BLOB PRIMARY KEY, vector BLOB)")
        records = {key: database.execute(f"SELECT vector FROM {table} WHERE key = ?", [key]).fetchone() for key in keys}
        missing = {key: value for key, value in zip(keys, inputs, strict=True) if records[key] is None}
        if missing:
            for key, vector in zip(missing, embed(list(missing.values())).numpy(), strict=True):
                records[key] = (vector.tobytes(),)
                database.execute(f"INSERT OR REPLACE INTO {table} VALUES (?, ?)", [key, *records[key]])
    return torch.from_numpy(np.stack([np.frombuffer(records[key][0], np.float32) for key in keys]))


def embed_with_cache[T](
    embed: Callable[[list[T]], Tensor], inputs: list[T], cache_directory: Path | None, definition_digest: str
) -> Tensor:
    """Return `embed(inputs)`, computing only the rows that the active cache lacks. `is_cache_active` must hold.

    The hexadecimal `definition_digest` covers everything besides the input that determines an embedding.
    """
    if cache_directory is None:
        database = _temporary_database.get()
        assert database
        return _embed_missing(embed, inputs, database, f"features_{definition_digest}")
    cache_directory.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(cache_directory / f"{definition_digest}.sqlite", timeout=600)) as database:
        return _embed_missing(embed, inputs, database, "features")
