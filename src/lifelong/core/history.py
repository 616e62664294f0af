"""The versions of a model that are kept. A history is immutable, so a transaction can keep the previous one."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Self, cast

from lifelong.errors import ConfigError, ModelFormatError
from lifelong.settings import SettingSpec
from lifelong.storage.manifest import DEFAULT_KEEP_VERSIONS, Change, VersionInfo
from lifelong.storage.state import Tree, create_state_error
from lifelong.storage.state_file import StateFile, are_trees_equal

_KEEP_VERSIONS_SPEC = SettingSpec(default=DEFAULT_KEEP_VERSIONS, minimum=1, maximum=1000, annotation=int)
_MAX_UNCOUNTED_VERSIONS = 50  # that share the learned state of another version


def _split_state(state: Tree) -> dict[str, Tree]:
    """Split a model's state into the parts that versions can share. A part's name starts with its file's kind."""
    if "method_state" not in state:
        return {"model": state}
    parts = {
        "model": state
        | {"method_state": None, "row_index": state["row_index"] | dict.fromkeys(("segments", "forgotten_classes"))},
        "state": {"method_state": state["method_state"]},
    }
    if forgotten_classes := state["row_index"]["forgotten_classes"]:
        parts["rows.forgotten"] = forgotten_classes
    return parts | {f"rows.{index}": segment for index, segment in enumerate(state["row_index"]["segments"])}


@dataclass(frozen=True)
class Version:
    info: VersionInfo
    files: dict[str, StateFile] = field(default_factory=dict)  # by part

    @property
    def number(self) -> int:
        return self.info["version"]

    def read_state(self) -> Tree:
        """Return the model's state tree, or raise `ModelFormatError` if a file is missing or damaged."""
        parts = {part: file.read_tree() for part, file in self.files.items()}
        if not isinstance(state := parts.pop("model", None), dict) or not isinstance(parts.get("state", {}), dict):
            raise create_state_error("state", "it is not a dict")
        if "state" not in parts:
            return state
        method_state, forgotten_classes = parts.pop("state").get("method_state"), parts.pop("rows.forgotten", [])
        if not isinstance(state.get("row_index"), dict):
            raise create_state_error("row_index", "it is not a dict")
        row_index = state["row_index"] | {"segments": list(parts.values()), "forgotten_classes": forgotten_classes}
        return state | {"method_state": method_state, "row_index": row_index}

    def replace_state(self, state: Tree, others: Iterable["Version"] = ()) -> "Version":
        """Return this version with `state`. A part that it or `others` already have keeps its file."""
        files, others = {}, tuple(others)
        for part, tree in _split_state(state).items():
            candidates = (version.files[part] for version in (self, *others) if part in version.files)
            file = next((file for file in candidates if are_trees_equal(file.read_tree(), tree)), None)
            files[part] = file or StateFile(part.partition(".")[0], tree)
        return replace(self, files=files)


def _create_version(number: int, change: Change, row_count: int) -> VersionInfo:
    time = datetime.now().astimezone().isoformat(timespec="seconds")
    return VersionInfo(
        version=number, time=time, change=change, rows=row_count, undo_version=None, weights_version=number
    )


@dataclass(frozen=True)
class History:
    """The kept versions, oldest first. The last is the current one, whose files `capture_state` brings up to date."""

    versions: tuple[Version, ...]
    keep_count: int = DEFAULT_KEEP_VERSIONS

    @classmethod
    def create(cls, row_count: int = 0) -> Self:
        return cls((Version(_create_version(0, {"action": "create"}, row_count)),))

    @property
    def current(self) -> Version:
        return self.versions[-1]

    def with_keep_count(self, value: object) -> "History":
        """Apply the setting `keep_versions`, unless `value` is None."""
        if value is None:
            return self
        return replace(
            self, keep_count=cast(int, _KEEP_VERSIONS_SPEC.validate("keep_versions", value))
        ).drop_old_versions()

    def find_version(self, number: int | None) -> Version | None:
        return next((version for version in self.versions if version.number == number), None)

    def require_version(self, number: int) -> Version:
        """Return an intact version, or raise `ConfigError` or `ModelFormatError`."""
        if not (version := self.find_version(number)):
            numbers = ", ".join(str(version.number) for version in self.versions)
            raise ConfigError(
                f"The model has no version {number}. It keeps {numbers}. To keep more, raise `keep_versions`."
            )
        try:
            version.read_state()
        except ModelFormatError as error:
            raise ModelFormatError(f"Version {number} is damaged: {error}. Other versions are not affected.") from None
        return version

    def capture_state(self, state: Tree) -> "History":
        """Store the current state. Versions with the same weights get its file, which may now include a solution."""
        current = self.current.replace_state(state)
        shared_files = {"state": current.files["state"]} if "state" in current.files else {}
        versions = [
            replace(version, files=version.files | shared_files)
            if version.info["weights_version"] == current.info["weights_version"] and "state" in version.files
            else version
            for version in self.versions[:-1]
        ]
        return replace(self, versions=(*versions, current))

    def add_version(
        self, change: Change, row_count: int, undo_version: int | None, base: Version | None = None
    ) -> "History":
        """Append a version, and drop the oldest ones. `base` is a version with the same weights, if there is one."""
        info = _create_version(self.current.number + 1, change, row_count) | {"undo_version": undo_version}
        if base:
            info["weights_version"] = base.info["weights_version"]
        version = Version(info, (base or self.current).files)
        return replace(self, versions=(*self.versions, version)).drop_old_versions()

    def amend_version(self, change: Change, row_count: int) -> "History":
        """Add the `change` of another `learn` call to the current version, which `learn` must have created."""
        total = self.current.info["change"].copy()
        total["added_rows"] = total.get("added_rows", 0) + change["added_rows"]
        total["corrected_rows"] = total.get("corrected_rows", 0) + change["corrected_rows"]
        total["updated_rows"] = total.get("updated_rows", 0) + change["updated_rows"]
        total["inputs"] = total.get("inputs", []) + change["inputs"]
        total["labels"] = list(dict.fromkeys(total.get("labels", []) + change.get("labels", [])))
        version = replace(self.current, info=self.current.info | {"change": total, "rows": row_count})
        return replace(self, versions=(*self.versions[:-1], version))

    def drop_old_versions(self) -> "History":
        """Keep the latest versions that have at most `keep_count` distinct weights among them."""
        kept: list[Version] = []
        weights_versions = set()
        for version in reversed(self.versions[-self.keep_count - _MAX_UNCOUNTED_VERSIONS :]):
            if version.info["rows"]:
                weights_versions.add(version.info["weights_version"])
            if len(weights_versions) > self.keep_count:
                break
            kept.append(version)
        return replace(self, versions=tuple(reversed(kept)))
