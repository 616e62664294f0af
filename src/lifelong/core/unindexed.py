"""Datasets that were learned in format 1, which stored one digest for a whole file and no fingerprints.

When such a file is read again, alone or at either end of a longer one, its rows are added to the row index.
"""

import hashlib
from itertools import accumulate

import numpy as np

from lifelong.core.datasets import ValidatedDataset
from lifelong.core.model import Model
from lifelong.core.registry import hash_names
from lifelong.data.statistics import filter_valid_rows, get_class_keys


def index_format1_datasets(model: Model, data: ValidatedDataset) -> None:
    """Record the fingerprints of each unindexed dataset that `data` contains."""
    if not model.registry.unindexed_digests or data.dataset.target_column is None:
        return
    hashes, class_keys = [], []
    for rows in filter_valid_rows(data.dataset):  # with the labels as they are written, before any renaming
        hashes += rows.compute_hashes().tolist()
        class_keys += get_class_keys(rows, data.dataset.schema.is_regression)
    if len(hashes) != len(data.fingerprints.entries):
        return
    sums, starts, ends = [0, *accumulate(hashes)], {0}, {len(hashes)}
    name_hashes = {key: hash_names(*key) for key in set(class_keys)}
    for dataset in model.registry.history:
        if not (unindexed := dataset["unindexed"]):
            continue
        count, class_indices = dataset["row_count"], {c["name_hash"]: c["class_index"] for c in unindexed["classes"]}
        blocks = [
            (0, len(hashes)),
            *((start, start + count) for start in starts),
            *((end - count, end) for end in ends),
        ]
        for start, end in (block for block in blocks if block[0] >= 0 and block[1] <= len(hashes)):
            if (
                hashlib.sha256(f"{end - start} {sums[end] - sums[start]}".encode()).hexdigest()[:32]
                == unindexed["digest"]
            ):
                entries = data.fingerprints.entries[start:end].copy()
                entries["class_index"] = [class_indices.get(name_hashes[key], -1) for key in class_keys[start:end]]
                entries["dataset_id"], entries["log_weight"], dataset["unindexed"] = dataset["id"], 0, None
                model.row_index.add_entries(entries[np.flatnonzero(entries["class_index"] >= 0)])
                starts.add(end)
                ends.add(start)
                break
