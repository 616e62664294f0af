"""The content of `lifelong.json`. This module does not import PyTorch, so that `info` and `history` start quickly."""

import hashlib
import json
import re
from collections.abc import Buffer, Mapping
from typing import Any, Literal, NotRequired, TypedDict

from lifelong.errors import format_count, format_names

DEFAULT_KEEP_VERSIONS = 3
DEFAULT_MAX_DROP = 0.01  # of the accuracy, in an update that is checked
STATE_NAME_PATTERN = re.compile(r"(model|state|rows)-[0-9a-f]{32}\.safetensors")

type Action = Literal["create", "learn", "split", "merge", "rename", "configure", "erase", "undo", "rollback"]


class Change(TypedDict):
    """The operation that created a version. Erasure removes the names of erased labels and datasets from it.

    Attributes:
        action: "create", "learn", "split", "merge", "rename", "configure", "erase", "undo" or "rollback".
        dataset: The name of the learned file.
        labels: The labels that were added, or the new name of a renamed label.
        old_label: The label that was renamed or split.
        added_rows: The number of rows that were added.
        corrected_rows: The number of rows whose label was corrected.
        updated_rows: The number of rows that gained values in added columns.
        inputs: The input columns that were added.
        removed_rows: The number of rows that were erased.
        restored_version: The version that an undo or a rollback restored.
        settings: The names of the settings that were changed.
    """

    action: Action
    dataset: NotRequired[str]
    labels: NotRequired[list[str]]
    old_label: NotRequired[str]
    added_rows: NotRequired[int]
    corrected_rows: NotRequired[int]
    updated_rows: NotRequired[int]
    inputs: NotRequired[list[str]]
    removed_rows: NotRequired[int]
    restored_version: NotRequired[int]
    settings: NotRequired[list[str]]


class VersionInfo(TypedDict):
    """One version of a model.

    Attributes:
        version: Its number. Numbers increase, and are never reused.
        time: When it was created, in ISO 8601 format.
        change: The operation that created it.
        rows: The number of rows that it has.
        undo_version: The version that `undo` restores from this one, which may no longer be kept.
        weights_version: The first version with the same learned state. A rename or a rollback learns nothing.
    """

    version: int
    time: str
    change: Change
    rows: int
    undo_version: int | None
    weights_version: int


class DatasetInfo(TypedDict):
    name: str
    date: str
    rows: int


class ModelSummary(TypedDict):
    """The keys that the result of `Learner.info` has for every method. `ModelInfo` documents them."""

    method: str
    backbone: str | None
    tune: str
    seed: int
    settings: dict[str, Any]
    inputs: dict[str, str]
    target: str
    regression: bool
    generation: bool
    labels: list[str]
    counts: dict[str, int]
    rows: int
    tasks: list[str]
    keeps_rows: bool
    history: list[DatasetInfo]
    can_undo: bool
    version: int
    keep_versions: int
    inference_only: bool


class Manifest(TypedDict):
    """The content of `lifelong.json`."""

    format: int
    files: dict[str, str]  # state file names by "VERSION/PART"; in format 1, by "current" and "undo"
    versions: NotRequired[list[VersionInfo]]  # oldest first; absent in format 1
    summary: dict[str, Any]  # the result of `Learner.info`
    checksum: str  # of the other keys


def compute_digest(data: Buffer) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def compute_checksum(manifest: Mapping[str, object]) -> str:
    return compute_digest(json.dumps({**manifest, "checksum": None}, sort_keys=True).encode())


def get_versions(manifest: Manifest) -> list[VersionInfo]:
    """Return the versions, oldest first. The undo copy and the current state of format 1 are versions 1 and 2."""
    if "versions" in manifest:
        return manifest["versions"]
    summary = manifest["summary"]
    datasets = summary["history"] or [{"name": "", "date": "", "rows": 0}]
    current = VersionInfo(
        version=2,
        time=datasets[-1]["date"],
        change={"action": "create"},
        rows=summary["rows"],
        undo_version=None,
        weights_version=2,
    )
    if "undo" not in manifest["files"]:
        return [current]
    row_count, time = datasets[-1]["rows"], datasets[-2:][0]["date"]
    change = Change(action="learn", dataset=datasets[-1]["name"], added_rows=row_count)
    return [
        current | {"version": 1, "time": time, "rows": summary["rows"] - row_count, "weights_version": 1},
        current | {"change": change, "undo_version": 1},
    ]


def describe_change(change: Change) -> str:
    """Describe `change` in one line.

    >>> describe_change({"action": "learn", "dataset": "a.csv", "added_rows": 2, "labels": ["x"]})
    'learn a.csv: 2 rows added, new labels "x"'
    """
    labels, action = change.get("labels"), change["action"]
    old_label = format_names([change["old_label"]]) if "old_label" in change else "a label"
    counts = {
        "added": change.get("added_rows"),
        "corrected": change.get("corrected_rows"),
        "updated": change.get("updated_rows"),
        "removed": change.get("removed_rows"),
    }
    details = [f"{format_count(count, 'row')} {verb}" for verb, count in counts.items() if count]
    if action in ("rename", "split"):
        return f"{action} {old_label}" + (f" to {format_names(labels, 4)}" if labels else "")
    if "restored_version" in change:
        return f"{action} to version {change['restored_version']}"
    if labels:
        details.append(f"new labels {format_names(labels, 4)}")
    if inputs := change.get("inputs"):
        details.append(f"new inputs {format_names(inputs, 4)}")
    subject = " ".join(filter(None, [action, change.get("dataset"), ", ".join(change.get("settings", []))]))
    return f"{subject}: {', '.join(details)}" if details else subject
