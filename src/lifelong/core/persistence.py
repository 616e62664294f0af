"""Writing a history to a model directory, and reading one of any format."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lifelong import progress
from lifelong.core.history import History, Version
from lifelong.errors import ModelFormatError
from lifelong.storage.directory import MANIFEST_NAME, ModelDirectory
from lifelong.storage.manifest import DEFAULT_KEEP_VERSIONS, compute_digest, get_versions
from lifelong.storage.migrations import FORMAT_VERSION, migrate_state
from lifelong.storage.state import Tree
from lifelong.storage.state_file import StateFile

MODEL_FILE_PATTERNS = [MANIFEST_NAME, *(f"{kind}-*.safetensors" for kind in ("model", "state", "rows")), "backbone-*/*"]


def write_history(
    directory: ModelDirectory, history: History, summary: Mapping[str, Any], extra_files: Mapping[str, str] = {}
) -> str:
    """Write the files that `directory` lacks and the manifest, and return its checksum. The caller holds the lock.

    `extra_files` are the names, by key, of files that the caller has written and that belong to no version.
    """
    names = dict(extra_files)
    infos = []
    for version in reversed(history.versions):
        try:
            names |= {f"{version.number}/{part}": file.write_to(directory.path) for part, file in version.files.items()}
            infos.append(version.info)
        except ModelFormatError as error:
            if version is history.current:
                raise
            progress.logger.warning(f"Version {version.number} is damaged, and is no longer kept: {error}.")
    return directory.write_manifest(summary, infos[::-1], names)


def read_history(directory: ModelDirectory) -> tuple[History, str]:
    """Return the history and the manifest's checksum. Of the current format, only the current version is verified."""
    manifest, files = directory.read(StateFile.open)
    infos, keep_count = get_versions(manifest), manifest["summary"]["keep_versions"]
    numbers = [info["version"] for info in infos]
    if not infos or numbers != sorted(set(numbers)) or keep_count < 1:
        raise directory.create_corruption_error(f"{MANIFEST_NAME} has an invalid list of versions")
    parts: dict[str, dict[str, StateFile]] = {}
    for key, file in files.items():
        number, _, part = {"undo": "1/model", "current": "2/model"}.get(key, key).partition("/")
        parts.setdefault(number, {})[part] = file
    history = History(tuple(Version(info, parts.get(str(info["version"]), {})) for info in infos), keep_count)
    try:
        for file in history.current.files.values():
            file.read_tree()
    except ModelFormatError as error:
        raise directory.create_corruption_error(str(error)) from None
    return _use_bundled_backbone(_migrate_history(history, manifest["format"]), directory), manifest["checksum"]


def get_backbone_path(directory: ModelDirectory, fingerprint: str) -> Path:
    """Return where an export keeps its copy of the backbone with this fingerprint."""
    return directory.path / f"backbone-{compute_digest(fingerprint.encode())[:16]}"


def _use_bundled_backbone(history: History, directory: ModelDirectory) -> History:
    match state := history.current.read_state():
        case {"is_inference_only": True, "encoder": {"pretrained": {"fingerprint": str(fingerprint)} as pretrained}}:
            if (path := get_backbone_path(directory, fingerprint)).is_dir():
                local = dict(pretrained) | {"name": str(path.resolve()), "revision": None}
                return history.capture_state(state | {"encoder": state["encoder"] | {"pretrained": local}})
    return history


def _migrate_history(history: History, format_version: int) -> History:
    if format_version == FORMAT_VERSION:
        return history
    versions = []
    for version in history.versions:
        try:
            versions.append(Version(version.info).replace_state(migrate_state(version.read_state(), format_version)))
        except ModelFormatError as error:
            if version is history.current:
                raise
            progress.logger.warning(f"Version {version.number} is damaged, and is no longer kept: {error}.")
    return replace(history, versions=tuple(versions))


def convert_to_tree(history: History) -> dict[str, Tree]:
    """Return the intact versions as one tree, for pickling."""
    versions = []
    for version in history.versions:
        try:
            versions.append({"info": version.info, "state": version.read_state()})
        except ModelFormatError:
            continue
    return {"format": FORMAT_VERSION, "keep_versions": history.keep_count, "versions": versions}


def convert_from_tree(tree: Mapping[str, Tree]) -> History:
    """Invert `convert_to_tree`. The pickle of format 1 has only a "current" and an "undo" state."""
    entries = tree.get("versions") or _convert_format1_pickle(tree)
    versions: list[Version] = []
    for entry in entries:
        state = migrate_state(entry["state"], tree.get("format", 1))
        row_count = sum(item["row_count"] for item in state["registry"]["classes"]) if "registry" in state else 0
        versions.append(Version(entry["info"] | {"rows": row_count}).replace_state(state, reversed(versions)))
    return History(tuple(versions), tree.get("keep_versions", DEFAULT_KEEP_VERSIONS))


def _convert_format1_pickle(tree: Mapping[str, Tree]) -> list[dict[str, Tree]]:
    history = History.create()
    if "undo" in tree:
        history = history.add_version({"action": "learn"}, 0, undo_version=0)
    states = [tree[key] for key in ("undo", "current") if key in tree]
    return [{"info": version.info, "state": state} for version, state in zip(history.versions, states, strict=True)]
