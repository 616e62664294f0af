"""Replacing a label by finer ones.

The parent stays in the method as a class that is never predicted. Its many rows still decide whether an input belongs
to the family, and the children's few rows only decide which child it is.
"""

from lifelong.core import learning
from lifelong.core.datasets import ValidatedDataset
from lifelong.core.families import SupportsSplit
from lifelong.core.model import Model
from lifelong.core.results import LearnResult
from lifelong.data.rows import Label
from lifelong.data.schema import ColumnSelection, ProblemType
from lifelong.data.source import Source
from lifelong.errors import ConfigError, DataError, format_names

_PLACEHOLDER_LABEL = ""  # no row of a classifier has it


def split_label(
    model: Model, source: Source, selection: ColumnSelection, label: Label
) -> tuple[LearnResult, list[str]]:
    """Learn `source`, and make its labels the children of `label`. Return their texts too."""
    registry, schema = model.registry, model.require_encoder().schema
    registry.require_label(label)
    if not isinstance(model.method, SupportsSplit):
        raise ConfigError(f'The {model.method_name} method cannot split a label, as "analytic" can.')
    if schema.is_multi_label:
        raise ConfigError(
            f'A multi-label model cannot split a label, because a row of "{label}" may have any number of the finer '
            f'ones. Learn its rows again with the finer labels, which corrects them, and then forget "{label}".'
        )
    if schema.problem_type is not ProblemType.CLASSIFICATION:
        raise ConfigError(f"Only a classifier has labels to split, but this is a {schema.problem_type} model.")
    parent_index, parent = next(item for item in registry.active_classes.items() if str(item[1]["label"]) == str(label))
    # A child may have the parent's name, or a former one. It is still another class.
    parent_label, aliases, origins = parent["label"], parent["aliases"], parent["origins"]
    parent["label"], parent["aliases"] = _PLACEHOLDER_LABEL, []
    child_labels = list(ValidatedDataset.scan(model, source, schema, selection).statistics.labels)
    if len(child_labels) < 2:
        raise DataError(
            f"{source.name} must have at least two labels to split into, got {format_names(child_labels)}. "
            "To change one label, use rename."
        )
    if split_labels := registry.split_labels.keys() & set(child_labels):
        raise DataError(f"{source.name} has {format_names(sorted(split_labels))}, which has already been split.")
    ancestors = [entry for entry in registry.classes if not set(origins).isdisjoint(entry["children"])]
    result = learning.learn(model, source, selection, learning.LearnOptions(parent_index=parent_index))
    children = [
        entry["origins"][0] for entry in registry.active_classes.values() if str(entry["label"]) in child_labels
    ]
    for entry in ancestors:
        if entry["label"] is not None:
            entry["children"] = [
                origin for origin in dict.fromkeys(entry["children"] + children) if origin not in origins
            ]
    if parent["row_count"]:  # otherwise all of its rows have moved to the children
        parent.update({"label": parent_label, "aliases": aliases, "children": children})
    return result, child_labels
