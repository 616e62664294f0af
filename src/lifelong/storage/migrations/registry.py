"""Format 1 to 2: the class registry, the row index and the versions."""

import hashlib
import json

from lifelong.storage.migrations.nodes import Node


def _hash_names(*names: object) -> str:
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()[:16]


def _migrate_v1_class(entry: Node) -> Node:
    label = entry["label"]  # format 1 let `rename` store any value, and identified it by its text
    label = label if label is None or isinstance(label, str | int | float) else str(label)
    origins = [] if label is None else [_hash_names(str(label), entry["task"])]
    return {
        "label": label,
        "task_id": entry["task"],
        "row_count": entry["rows"],
        "origins": origins,
        "aliases": [],
        "children": [],
    }


def _migrate_v1_dataset(dataset_id: int, entry: Node) -> Node:
    classes = [
        {
            "name_hash": _hash_names(item["written"], item["task"]),
            "class_index": item["slot"],
            "row_count": item["rows"],
        }
        for item in entry["shares"]
    ]
    return {
        "id": dataset_id,
        "name": entry["name"],
        "date": entry["date"],
        "row_count": sum(item["row_count"] for item in classes),
        "unindexed": {"digest": entry["digest"], "classes": classes},
    }


def migrate_v1_registry(state: Node) -> Node:
    """Return the top-level keys that replace the "ledger" of `state`."""
    ledger = state["ledger"]
    registry = {
        "classes": list(map(_migrate_v1_class, ledger["slots"])),
        "task_names": ledger["tasks"],
        "history": [_migrate_v1_dataset(index, entry) for index, entry in enumerate(ledger["files"])],
        "increment_count": ledger["lessons"],
        "child_means": [],
        "column_hashes": [],
    }
    row_index = {"segments": [], "forgotten_classes": [], "is_weighted": False, "weight_exponent": 0, "decay": 0.0}
    return {"registry": registry, "row_index": row_index, "is_inference_only": False}


def migrate_v1_summary(summary: Node) -> Node:
    return summary | {"version": 2, "keep_versions": 3, "inference_only": False}
