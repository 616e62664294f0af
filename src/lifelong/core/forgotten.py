"""What allows the rows of a forgotten label to be erased later.

Forgetting a label erases its sums, but its rows' scatter about their mean stays in the shared second moment.
Subtracting one row from that scatter needs the mean. The sums and the fingerprints are therefore kept encrypted, under
a key that each of the label's rows unwraps. The model alone reveals neither.
"""

import hashlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lifelong.core.row_index import ForgottenClass, pack_entries, unpack_entries
from lifelong.storage.archive import deserialize_tree, serialize_tree


class ClassContent(NamedTuple):
    method_state: list[Tensor]
    entries: np.ndarray
    decay: float  # of the row index, when the class was forgotten


def _derive_secrets(row_keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return two independent one-way hashes of each row's key: a tag that finds it, and a mask of the cipher key."""
    digests = (hashlib.blake2b(key.to_bytes(8, "little", signed=True), digest_size=16) for key in row_keys.tolist())
    tags, masks = np.frombuffer(b"".join(digest.digest() for digest in digests), "<i8").reshape(-1, 2).T
    return tags, masks


def _apply_keystream(data: np.ndarray, cipher_key: int) -> np.ndarray:
    keystream = hashlib.shake_256(cipher_key.to_bytes(8, "little", signed=True)).digest(len(data))
    return data ^ np.frombuffer(keystream, np.uint8)


def encrypt_class(class_index: int, content: ClassContent) -> ForgottenClass:
    plaintext = serialize_tree(content._asdict() | {"entries": pack_entries(content.entries)})
    # Deriving the key from the content keeps the state reproducible, and never reuses a keystream.
    cipher_key = int.from_bytes(hashlib.sha256(plaintext).digest()[:8], signed=True)
    tags, masks = _derive_secrets(np.unique(content.entries["key"]))
    order = tags.argsort()
    return ForgottenClass(
        class_index=class_index,
        tags=torch.from_numpy(tags[order]),
        wrapped_keys=torch.from_numpy(masks[order] ^ cipher_key),
        ciphertext=torch.from_numpy(_apply_keystream(np.frombuffer(plaintext, np.uint8), cipher_key)),
    )


def decrypt_classes(classes: list[ForgottenClass], row_keys: np.ndarray) -> dict[int, ClassContent]:
    """Return the content of each class that has a row with one of `row_keys`, by class index."""
    contents = {}
    tags, masks = _derive_secrets(row_keys if classes else row_keys[:0])
    for forgotten in classes:
        _, row_indices, stored_indices = np.intersect1d(tags, forgotten["tags"].numpy(), return_indices=True)
        if len(row_indices):
            cipher_key = int(forgotten["wrapped_keys"][stored_indices[0]]) ^ int(masks[row_indices[0]])
            tree = deserialize_tree(_apply_keystream(forgotten["ciphertext"].numpy(), cipher_key).tobytes())
            contents[forgotten["class_index"]] = ClassContent(**tree | {"entries": unpack_entries(tree["entries"])})
    return contents
