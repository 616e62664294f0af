"""Subtracting rows from one version of a model."""

import numpy as np

from lifelong.core.datasets import ValidatedDataset
from lifelong.core.fingerprints import combine_columns, find_first_equal, pair_equal_values
from lifelong.core.forgotten import decrypt_classes
from lifelong.core.matching import RowMatcher, create_matcher
from lifelong.core.model import Model
from lifelong.core.weighting import SupportsWeights, add_weighted_batches
from lifelong.errors import ConfigError
from lifelong.methods.protocols import SupportsUnlearning


def require_unlearning(model: Model) -> SupportsUnlearning:
    if not isinstance(model.method, SupportsUnlearning):
        raise ConfigError(
            f'The {model.method_name} method cannot remove learned rows, as "analytic" can. Use undo, or forget labels.'
        )
    return model.method


def unlearn_rows(model: Model, data: ValidatedDataset, row_indices: np.ndarray, entries: np.ndarray) -> None:
    """Subtract `entries` from the method. Their inputs are the valid rows of `data` at `row_indices`."""
    order = np.argsort(row_indices, kind="stable")
    row_indices, entries = row_indices[order], entries[order]
    task_ids = np.take(model.registry.get_target_task_ids(), entries["class_index"])
    for task_id in np.unique(task_ids):
        mask = task_ids == task_id
        increment = data.create_removal(model, row_indices[mask], entries["class_index"][mask])
        if model.row_index.is_weighted and isinstance(model.method, SupportsWeights):
            batches = increment.iterate_batches(0)
            add_weighted_batches(model.row_index, model.method, batches, entries["log_weight"][mask], sign=-1)
        else:
            require_unlearning(model).unlearn(increment)


def _match_erased_rows(data: ValidatedDataset, matcher: RowMatcher) -> np.ndarray:
    """Return the row that erases each entry, or -1.

    An identified row erases all of its copies. A table row without an ID erases one, because the others may be other
    observations. A label need not match, because it may have been corrected, but a number must.
    """
    schema, all_rows = data.dataset.schema, np.ones(len(matcher.rows), bool)
    requires_target = not schema.problem_type.has_labels
    matcher.pair_once(True, all_rows)
    matcher.pair_once(requires_target, all_rows)
    copies = matcher.find_rows(requires_target, all_rows & (not data.may_coincide))
    return np.where(matcher.partner_indices >= 0, matcher.partner_indices, copies)


def erase_forgotten_rows(model: Model, data: ValidatedDataset, is_excluded: np.ndarray | None = None) -> np.ndarray:
    """Subtract the rows of `data` that were learned under a label since forgotten, and return their indices."""
    erased_indices, row_index = [np.zeros(0, np.int64)], model.row_index
    is_used = np.zeros(len(data.fingerprints.entries), bool) if is_excluded is None else is_excluded.copy()
    for class_index, content in decrypt_classes(row_index.forgotten_classes, data.fingerprints.entries["key"]).items():
        entries = content.entries.copy()
        entries["class_index"] = class_index  # a merge changes it
        matcher = create_matcher(model, data, entries)
        matcher.is_row_paired = is_used
        row_indices = _match_erased_rows(data, matcher)
        if (is_erased := row_indices >= 0).any():
            row_index.forgotten_classes = [c for c in row_index.forgotten_classes if c["class_index"] != class_index]
            factor, state = 2 ** (content.decay - row_index.decay), content.method_state
            require_unlearning(model).restore_class(
                class_index, state if factor == 1 else [s.double() * factor for s in state]
            )
            unlearn_rows(model, data, row_indices[is_erased], entries[is_erased])
            model.forget_class(class_index, entries[~is_erased])
            erased_indices.append(row_indices[is_erased])
    return np.concatenate(erased_indices)


def _hash_observations(entries: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return combine_columns(entries["key"], entries["identifier"], entries["target"], entries["dataset_id"], labels)


def erase_rows(model: Model, data: ValidatedDataset, current: Model | None = None) -> np.ndarray:
    """Subtract the rows of `data` that `model` has, and return the row index of each erased copy.

    For an earlier version, `current` is the current one after the same erasure. An equal table row that it kept is
    another observation, and is kept here too.
    """
    keys = data.fingerprints.entries["key"]
    stored, positions = model.row_index.find_entries(keys)
    if current and data.may_coincide and len(kept := current.row_index.find_entries(keys)[0]):
        codes, current_codes = model.registry.encode_common_targets(current.registry)
        hashes = (
            _hash_observations(stored, codes[stored["class_index"]]),
            _hash_observations(kept, current_codes[kept["class_index"]]),
        )
        kept_indices = pair_equal_values(*hashes)[0]
        stored, positions = np.delete(stored, kept_indices), np.delete(positions, kept_indices)
    matcher = create_matcher(model, data, stored)
    # A row whose label is not in use belongs to a forgotten class before it belongs to an equal row with another label.
    labels_in_use = np.array([text in model.registry.labels for text, _ in data.fingerprints.class_keys])
    is_excluded = labels_in_use[data.fingerprints.entries["class_index"]] & (find_first_equal(keys, stored["key"]) >= 0)
    forgotten_indices = erase_forgotten_rows(model, data, is_excluded)
    matcher.is_row_paired[forgotten_indices] = True
    row_indices = _match_erased_rows(data, matcher)
    is_erased = row_indices >= 0
    unlearn_rows(model, data, row_indices[is_erased], stored[is_erased])
    model.row_index.remove_entries(positions[is_erased])
    model.registry.subtract_rows(stored[is_erased])
    model.registry.history = [dataset for dataset in model.registry.history if dataset["row_count"]]
    return np.concatenate([forgotten_indices, row_indices[is_erased]])
