"""The label and task of each class index, and the list of learned datasets."""

import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor

from lifelong.data.labels import MINOR_DIFFERENCES, normalize_label, simplify_label
from lifelong.data.limits import MAX_LABEL_COUNT
from lifelong.data.rows import Label
from lifelong.data.source import normalize_name
from lifelong.data.statistics import ClassKey, DatasetStatistics
from lifelong.errors import ConfigError, DataError, format_names
from lifelong.storage.state import Stateful, create_state_error, saved


class ClassEntry(TypedDict):
    label: Label | None  # None once the class is removed; its index is never reused
    task_id: int
    row_count: int
    origins: list[str]  # one hash for each class merged into this one; they identify it in other versions
    aliases: list[str]  # the hashes of its former labels
    children: list[str]  # if it has been split, an origin of each class that replaces it


class UnindexedClass(TypedDict):
    name_hash: str  # of the label and the task name in the file
    class_index: int
    row_count: int


class UnindexedRows(TypedDict):
    """What format 1 recorded of a dataset."""

    digest: str
    classes: list[UnindexedClass]


class DatasetEntry(TypedDict):
    id: int
    name: str
    date: str
    row_count: int  # of its rows that the model still has
    unindexed: UnindexedRows | None  # None if its rows are in the row index


def hash_names(*names: object) -> str:
    """Return a hash that recognizes `names` without storing them. It is part of the model format."""
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()[:16]


@dataclass(kw_only=True, eq=False)
class ClassRegistry(Stateful):
    """A *target index* is what the row index stores of a row's label. Here it is the class index."""

    classes: list[ClassEntry] = saved(list)
    task_names: list[str] = saved(list)
    history: list[DatasetEntry] = saved(list, training_only=True)
    increment_count: int = saved(int)
    child_means: list[Tensor] = saved(list)  # for each split class, only in an export that has no sums
    column_hashes: list[str] = saved(list, training_only=True)  # of the columns of learned files that are not read

    def validate(self) -> None:
        """Raise `ModelFormatError` if an index refers to a task or a class that does not exist."""
        for index, entry in enumerate(self.classes):
            if not 0 <= entry["task_id"] < max(1, len(self.task_names)) or entry["row_count"] < 0:
                raise create_state_error(f"registry.classes.{index}", "its task ID or row count is out of range")
            if entry["children"] and not self.get_child_indices(index):
                raise create_state_error(f"registry.classes.{index}", "none of its children exists")
        for index, dataset in enumerate(self.history):
            classes = dataset["unindexed"]["classes"] if dataset["unindexed"] else []
            if not all(0 <= entry["class_index"] < len(self.classes) for entry in classes):
                raise create_state_error(f"registry.history.{index}", "a class index is out of range")

    @property
    def labeled_classes(self) -> dict[int, ClassEntry]:
        """The classes that have not been removed, by index."""
        return {index: entry for index, entry in enumerate(self.classes) if entry["label"] is not None}

    @property
    def active_classes(self) -> dict[int, ClassEntry]:
        """The classes that can be predicted, by index: those that have been neither removed nor split."""
        return {index: entry for index, entry in self.labeled_classes.items() if not entry["children"]}

    @property
    def labels(self) -> dict[str, Label]:
        """The labels by their text, in order of arrival. 7 and "7" are the same label."""
        return {str(e["label"]): e["label"] for e in self.classes if e["label"] is not None and not e["children"]}

    @property
    def has_labels(self) -> bool:
        return any(entry["label"] is not None and not entry["children"] for entry in self.classes)

    @property
    def split_labels(self) -> dict[str, int]:
        """The class index of each label that has been split, by its text, unless a child has the same text."""
        indices = {str(entry["label"]): index for index, entry in enumerate(self.classes) if entry["children"]}
        labels = self.labels if indices else {}
        return {text: index for text, index in indices.items() if text not in labels}

    def get_child_indices(self, class_index: int) -> list[int]:
        origins = set(self.classes[class_index]["children"])
        return [index for index, entry in enumerate(self.classes) if not origins.isdisjoint(entry["origins"])]

    @property
    def label_row_counts(self) -> Counter[str]:
        row_counts: Counter[str] = Counter()
        for entry in self.active_classes.values():
            row_counts[str(entry["label"])] += entry["row_count"]
        return row_counts

    @property
    def row_count(self) -> int:
        return sum(entry["row_count"] for entry in self.classes)

    @property
    def class_task_ids(self) -> list[int]:
        """The task ID of each class, or -1 if it has been removed."""
        return [-1 if entry["label"] is None else entry["task_id"] for entry in self.classes]

    @property
    def target_count(self) -> int:
        return len(self.classes)

    def get_target_texts(self, target_indices: np.ndarray) -> list[str | None]:
        """Return the text that identifies each of these targets in a dataset, or None if it has been removed."""
        labels = (self.classes[index]["label"] for index in target_indices.tolist())
        return [None if label is None else str(label) for label in labels]

    def get_target_task_ids(self) -> list[int]:
        return [entry["task_id"] for entry in self.classes]

    def encode_targets(self, target_indices: np.ndarray) -> Tensor:
        """Return the targets of rows in the form that the method learns."""
        return torch.from_numpy(target_indices).long()

    def encode_common_targets(self, other: "ClassRegistry") -> tuple[np.ndarray, np.ndarray]:
        """Return a code for each target here and in `other`, a later version. A target's successor has its code."""
        codes = np.full(len(self.classes), -1)
        other_indices = {id(entry): index for index, entry in enumerate(other.classes)}
        for index, entry in self.find_successors(other).items():
            codes[index] = other_indices[id(entry)]
        return codes, np.arange(len(other.classes))

    def get_class_indices(self, label: Label) -> list[int]:
        return [index for index, entry in self.labeled_classes.items() if str(entry["label"]) == str(label)]

    @property
    def unindexed_digests(self) -> set[str]:
        """The digests of the datasets whose rows have no fingerprints."""
        return {entry["unindexed"]["digest"] for entry in self.history if entry["unindexed"] and entry["row_count"]}

    def find_renamed_labels(self, labels: list[Label | None]) -> dict[str, Label]:
        """Return the current label for each of `labels` that is a former one, by its text."""
        current = {alias: entry["label"] for entry in self.classes for alias in entry["aliases"]}
        if not current:
            return {}
        known = self.labels
        unknown = {str(label): label for label in labels if label is not None and str(label) not in known}
        renamed = {text: current.get(hash_label(label)) for text, label in unknown.items()}
        return {text: label for text, label in renamed.items() if label is not None}

    def canonicalize_labels(self, labels: list[Label]) -> list[Label]:
        """Replace each former label, and each that equals a known one after `simplify_label`, by the known one."""
        known, renamed = self.labels, self.find_renamed_labels(list(labels))
        canonical = {simplify_label(label): label for label in known.values()}
        labels = [renamed.get(str(label), label) for label in labels]
        return [label if str(label) in known else canonical.get(simplify_label(label), label) for label in labels]

    def find_successors(self, other: "ClassRegistry") -> dict[int, ClassEntry]:
        """Return the entry in `other`, another version of this registry, of each active class that has one."""
        entries = {origin: entry for entry in other.classes for origin in entry["origins"]}
        return {
            index: entries[origin]
            for index, entry in self.labeled_classes.items()
            for origin in reversed(entry["origins"])
            if origin in entries
        }

    def translate_labels(self, other: "ClassRegistry") -> dict[str, Label]:
        """Return the name that `other`, another version of this registry, has for each label that it has."""
        successors = self.find_successors(other).items()
        return {str(self.classes[index]["label"]): e["label"] for index, e in successors if e["label"] is not None}

    def require_label(self, label: Label) -> None:
        if str(label) not in self.labels:
            raise ConfigError(f'The model has no label "{label}". Its labels are {format_names(self.labels)}.')

    def get_task_id(self, task_name: str | None) -> int:
        if task_name is not None and task_name not in self.task_names:
            raise ConfigError(f'The model has no task "{task_name}". Its tasks are {format_names(self.task_names)}.')
        return 0 if task_name is None else self.task_names.index(task_name)

    def _check_label_limit(self, new_labels: dict[str, Label]) -> None:
        if (label_count := len(self.labels | new_labels)) > MAX_LABEL_COUNT:
            raise DataError(f"The model would have {label_count:,} labels, but the limit is {MAX_LABEL_COUNT:,}.")

    def add_dataset(
        self, name: str, statistics: DatasetStatistics, creates_task: bool, extends_last: bool
    ) -> dict[ClassKey, int]:
        """Record a dataset's rows, and return the index of each of its targets. New classes and tasks are added.

        With `creates_task`, rows without a task name form a new task that is named by a number. With `extends_last`,
        the rows count toward the last dataset if it has the same name.
        """
        self._check_label_limit(statistics.labels)
        target_mapping = self._add_targets(statistics, creates_task)
        if not (extends_last and self.history and self.history[-1]["name"] == name):
            today = date.today().isoformat()
            self.history.append(
                DatasetEntry(id=self.increment_count, name=name, date=today, row_count=0, unindexed=None)
            )
        self.history[-1]["row_count"] += statistics.row_count
        return target_mapping

    def _add_class(self, label: Label, task_id: int) -> int:
        origins = [hash_names(str(label), task_id, self.increment_count)]
        self.classes.append(
            ClassEntry(label=label, task_id=task_id, row_count=0, origins=origins, aliases=[], children=[])
        )
        return len(self.classes) - 1

    def _add_targets(self, statistics: DatasetStatistics, creates_task: bool) -> dict[ClassKey, int]:
        indices = {(str(entry["label"]), entry["task_id"]): index for index, entry in self.active_classes.items()}
        indices |= {(text, self.classes[index]["task_id"]): index for text, index in self.split_labels.items()}
        default_name = next(
            name for name in map(str, itertools.count(len(self.task_names) + 1)) if name not in self.task_names
        )
        class_mapping = {}
        for (text, given_name), row_count in statistics.class_counts.items():
            task_name = default_name if given_name is None and creates_task else given_name
            if task_name is not None and task_name not in self.task_names:
                self.task_names.append(task_name)
            task_id = self.get_task_id(task_name)
            index = class_mapping[text, given_name] = indices.get((text, task_id), len(self.classes))
            if index == len(self.classes):
                self._add_class(statistics.labels[text], task_id)
            self.classes[index]["row_count"] += row_count
        return class_mapping

    def record_unused_columns(self, names: list[str]) -> list[str]:
        """Record the columns of a dataset that the model does not read, and return those that no earlier one had."""
        new_names = {hash_names(normalize_name(name)): name for name in names}
        new_names = {digest: name for digest, name in new_names.items() if digest not in self.column_hashes}
        self.column_hashes = [*self.column_hashes, *new_names]
        return list(new_names.values())

    def merge(self, other: "ClassRegistry") -> list[int]:
        """Add the classes and datasets of `other`, and return the index here of each of its classes.

        The IDs of its datasets increase by the previous `increment_count`.
        """
        self._check_label_limit(other.labels)
        renamed = self.find_renamed_labels(list(other.labels.values()))
        other_labels = [label for text, label in other.labels.items() if text not in renamed]
        for label, canonical in zip(other_labels, self.canonicalize_labels(other_labels), strict=True):
            if str(label) != str(canonical):
                raise ConfigError(
                    f'The labels "{label}" and "{canonical}" differ only in {MINOR_DIFFERENCES}. Rename one.'
                )
        indices = {str(entry["label"]): index for index, entry in self.active_classes.items()} | self.split_labels
        class_mapping = []
        for entry in other.classes:
            text = str(renamed.get(str(entry["label"]), entry["label"]))
            is_active = entry["label"] is not None and not entry["children"]
            index = indices.get(text, len(self.classes)) if is_active else len(self.classes)
            if index == len(self.classes):
                children = [hash_names(origin, self.increment_count) for origin in entry["children"]]
                self.classes.append(entry | {"row_count": 0, "origins": [], "aliases": [], "children": children})
            origins = [hash_names(origin, self.increment_count) for origin in entry["origins"]]
            _absorb_class(self.classes[index], entry | {"origins": origins})
            class_mapping.append(index)
        for dataset in other.history:
            unindexed = dataset["unindexed"]
            if unindexed:
                classes = [
                    entry | {"class_index": class_mapping[entry["class_index"]]} for entry in unindexed["classes"]
                ]
                unindexed = unindexed | {"classes": classes}
            self.history.append(dataset | {"id": dataset["id"] + self.increment_count, "unindexed": unindexed})
        self.increment_count += other.increment_count
        return class_mapping

    def merge_targets(self, other: "ClassRegistry", class_mapping: list[int]) -> list[int]:
        """Return the index here of each target of `other`, given the result of `merge`."""
        return class_mapping

    def require_mergeable_classes(self, merges: Mapping[int, int]) -> None:
        """Raise `ConfigError` if a row has two classes that `merges` maps to one. No row here has two classes."""

    def subtract_rows(self, entries: np.ndarray) -> None:
        """Subtract entries of the row index from the counts, and remove any class that is left without rows."""
        dataset_counts = Counter(entries["dataset_id"].tolist())
        for dataset in self.history:
            dataset["row_count"] -= dataset_counts[dataset["id"]]
        self._subtract_targets(Counter(entries["class_index"].tolist()))

    def _subtract_targets(self, row_counts: Mapping[int, int]) -> None:
        for index, row_count in row_counts.items():
            self.classes[index]["row_count"] -= row_count
            if not self.classes[index]["row_count"]:
                self.remove_class(index)

    def remove_class(self, class_index: int, target_index: int | None = None) -> None:
        """Remove a class. Its rows move to the class `target_index`, or are erased."""
        if target_index is not None:
            _absorb_class(self.classes[target_index], self.classes[class_index])
        else:  # a split class is predicted again once it has no child left
            origins = self.classes[class_index]["origins"]
            for parent in self.classes:
                parent["children"] = [origin for origin in parent["children"] if origin not in origins]
        self.classes[class_index].update({"label": None, "row_count": 0, "origins": [], "aliases": [], "children": []})
        for dataset in self.history:
            classes = dataset["unindexed"]["classes"] if dataset["unindexed"] else []
            for entry in [entry for entry in classes if entry["class_index"] == class_index]:
                if target_index is None:
                    classes.remove(entry)
                    dataset["row_count"] -= entry["row_count"]
                else:
                    entry["class_index"] = target_index

    def assign_labels(self, labels: Mapping[int, Label]) -> None:
        """Set the labels of classes, by index. A former label becomes an alias, unless another class now has it."""
        for index, label in labels.items():
            entry = self.classes[index]
            assert entry["label"] is not None
            entry["aliases"], entry["label"] = [*entry["aliases"], hash_label(entry["label"])], label
        texts = {hash_label(label): str(label) for label in labels.values()}
        for entry in self.classes:
            own_text = str(entry["label"])
            entry["aliases"] = [a for a in dict.fromkeys(entry["aliases"]) if texts.get(a, own_text) == own_text]


def _absorb_class(entry: ClassEntry, other: ClassEntry) -> None:
    entry["row_count"] += other["row_count"]
    entry["origins"] = list(dict.fromkeys(entry["origins"] + other["origins"]))
    entry["aliases"] = list(dict.fromkeys(entry["aliases"] + other["aliases"]))


def hash_label(label: Label) -> str:
    return hash_names(normalize_label(label))
