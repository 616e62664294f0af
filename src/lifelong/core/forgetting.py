"""Erasing labels or rows from every kept version of a model.

An earlier version that cannot be rewritten is dropped, so that no stored version has what was erased.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from lifelong import progress
from lifelong.core.columns import erase_rows_in_any_form
from lifelong.core.datasets import ValidatedDataset
from lifelong.core.erasure import require_unlearning
from lifelong.core.history import History, Version
from lifelong.core.model import Model
from lifelong.core.registry import hash_label
from lifelong.core.unindexed import index_format1_datasets
from lifelong.data.rows import Label
from lifelong.data.schema import ColumnSelection
from lifelong.data.source import Source
from lifelong.encoders.cache import reuse_embeddings
from lifelong.errors import ConfigError, DataError, ModelFormatError, format_count, format_names
from lifelong.storage.manifest import Change


def _edit_earlier_versions(history: History, current: Model, edit: Callable[[Model], None]) -> dict[int, Model]:
    """Return the earlier versions by number, after calling `edit` on each that has learned anything."""
    models = {}
    for version in history.versions[:-1]:
        try:
            model = Model.from_state_dict(version.read_state(), current.runtime, current.module)
            if model.encoder:
                edit(model)
            models[version.number] = model
        except (ConfigError, DataError, ModelFormatError) as error:
            progress.logger.warning(f"Version {version.number} cannot be rewritten, so it is deleted. {error}")
    return models


def _remove_erased_names(change: Change, model: Model, previous: Model | None) -> Change:
    """Return `change` without the labels and the dataset that its version, or the previous one, no longer has."""
    change, labels = change.copy(), model.registry.labels
    if "labels" in change:
        change["labels"] = [label for label in change["labels"] if label in labels]
    if not previous or change.get("old_label") not in previous.registry.labels:
        change.pop("old_label", None)
    if change.get("dataset") not in {dataset["name"] for dataset in model.registry.history}:
        change.pop("dataset", None)
    return change


def _summarize_rows(model: Model) -> tuple[int, int, int]:
    """Return a value that is equal for two related versions only if they have the same rows."""
    entries, index = model.row_index.read_entries(), model.row_index
    checksum = int((entries["key"] * (2 * entries["dataset_id"] + 1)).sum())
    return model.registry.row_count, checksum, sum(len(c["tags"]) for c in index.forgotten_classes)


def _rebuild_history(history: History, models: dict[int, Model]) -> History:
    """Return the versions in `models` with their new states."""
    versions: list[Version] = []
    weights_versions: dict[object, int] = {}
    for version in (version for version in history.versions if version.number in models):
        model, info = models[version.number], version.info.copy()
        class_counts = tuple(entry["row_count"] for entry in model.registry.classes)
        weights_key = info["weights_version"], class_counts, _summarize_rows(model)
        info["weights_version"] = weights_versions.setdefault(weights_key, version.number)
        info["change"] = _remove_erased_names(info["change"], model, models.get(version.number - 1))
        info["rows"] = model.registry.row_count
        versions.append(Version(info).replace_state(model.state_dict(), reversed(versions)))
    return replace(history, versions=tuple(versions))


def forget_labels(history: History, current: Model, labels: Sequence[Label]) -> tuple[History, int]:
    """Remove `labels` from `current`, and from earlier versions under any name. Count the removed rows too."""
    texts, classes = set(map(str, labels)), current.registry.labeled_classes.values()
    selected = [entry for entry in classes if str(entry["label"]) in texts]
    origins = {origin for entry in selected for origin in entry["origins"]}
    other_origins = {origin for entry in classes if str(entry["label"]) not in texts for origin in entry["origins"]}
    aliases, row_count = {alias for entry in selected for alias in entry["aliases"]}, current.registry.row_count
    found_texts = set()

    def remove_classes(model: Model) -> None:
        for index, entry in model.registry.labeled_classes.items():
            label, is_kept = entry["label"], not other_origins.isdisjoint(entry["origins"])
            assert label is not None
            if is_kept and not origins.isdisjoint(entry["origins"]):
                raise ConfigError("It merged the label with one that is kept.")
            if not is_kept and (
                origins.intersection(entry["origins"]) or str(label) in texts or hash_label(label) in aliases
            ):
                found_texts.add(str(label))
                model.remove_class(index)

    models = _edit_earlier_versions(history, current, remove_classes)
    for label in labels:
        if str(label) not in found_texts | current.registry.split_labels.keys():
            current.registry.require_label(label)
    for index in [index for label in texts for index in current.registry.get_class_indices(label)]:
        current.remove_class(index)
    return _rebuild_history(history, models | {history.current.number: current}), row_count - current.registry.row_count


def _discard_unused_scales(history: History, models: dict[int, Model]) -> History:
    """Give each version whose last update has been erased entirely the encoder and undo target of its predecessor."""
    infos = {version.number: version.info for version in history.versions}
    for number, model in models.items():
        info, previous_number = infos[number], infos[number]["undo_version"]
        if not model.encoder or info["rows"] == model.registry.row_count:
            continue
        if previous_number is not None and (previous := models.get(previous_number)):
            operation = infos.get(previous_number + 1)
            is_learn = operation and operation["change"]["action"] == "learn"
            if is_learn and _summarize_rows(model) == _summarize_rows(previous):
                infos[number] = info | {"undo_version": infos[previous_number]["undo_version"]}
                if previous.encoder and previous.encoder.schema == model.encoder.schema:
                    model.encoder.load_state_dict(previous.encoder.state_dict())
        if not any(_summarize_rows(model)) and not model.encoder.table.is_frozen:
            models[number] = model.create_empty_model()
    return replace(history, versions=tuple(replace(v, info=infos[v.number]) for v in history.versions))


@reuse_embeddings()
def forget_rows(history: History, current: Model, source: Source, selection: ColumnSelection) -> tuple[History, int]:
    """Subtract the rows of `source` from `current` and all earlier versions. Return how many `current` had, too."""
    require_unlearning(current)
    found_numbers: set[int] = set()
    scans: list[ValidatedDataset] = []  # one for each distinct schema

    def erase_from(model: Model) -> int:
        assert model.encoder
        require_unlearning(model)
        schema = model.encoder.schema
        data = next((data for data in scans if data.dataset.schema == schema), None)
        if data is None:
            require_labels = not schema.problem_type.has_labels
            scans.append(data := ValidatedDataset.scan(model, source, schema, selection, require_labels))
        index_format1_datasets(model, data)
        if not model.registry.unindexed_digests <= current.registry.unindexed_digests:
            raise ConfigError("It has rows without fingerprints, which may include these.")
        row_indices = erase_rows_in_any_form(model, data, None if model is current else current)
        found_numbers.update(data.fingerprints.row_numbers[row_indices].tolist())
        return len(row_indices)

    def erase_from_earlier(model: Model) -> None:
        erase_from(model)

    erased_count = erase_from(current) if current.encoder else 0
    current_numbers = set(found_numbers)
    models = _edit_earlier_versions(history, current, erase_from_earlier) | {history.current.number: current}
    if not scans:
        current.require_encoder()
    _report_remaining_rows(current, scans[0], found_numbers)
    if current.added_columns and (numbers := found_numbers - current_numbers):
        progress.logger.warning(
            f"Only earlier versions had {format_count(len(numbers), 'row')}, such as row {min(numbers):,}. If the "
            f"model has since learned other values in {format_names(current.added_columns)}, forget those too."
        )
    history = _discard_unused_scales(history, models)
    return _rebuild_history(history, models), erased_count


def _report_remaining_rows(model: Model, data: ValidatedDataset, found_numbers: set[int]) -> None:
    """Raise `DataError` if no version had any row of `data`, and warn about the rows that were not erased."""
    name, note = data.dataset.source.name, ""
    if model.registry.unindexed_digests:
        note = " Rows that release 0.1.0 learned are recognized once their whole file has been passed to learn again."
    if not found_numbers:
        raise DataError(f"The model never learned any row of {name}, or has already erased them.{note}")
    if missing := sorted(set(data.fingerprints.row_numbers.tolist()) - found_numbers):
        count = format_count(len(missing), "row")
        progress.logger.warning(f"The model does not have {count} of {name}, such as row {missing[0]:,}.{note}")
    rows = data.fingerprints.entries
    if copy_count := len(model.row_index.find_entries(rows["key"][np.flatnonzero(rows["identifier"] == 0)])[0]):
        progress.logger.warning(
            f"The model still has {format_count(copy_count, 'row')} with the same inputs, as separate observations. "
            "If they are copies, forget the data again."
        )
