"""Learning a dataset."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from lifelong import progress
from lifelong.core.columns import Backfill, add_input_columns, subtract_backfilled_rows
from lifelong.core.datasets import ValidatedDataset, get_dataset_name
from lifelong.core.erasure import erase_forgotten_rows, unlearn_rows
from lifelong.core.families import SupportsSplit, find_family_roots
from lifelong.core.label_checks import validate_labels
from lifelong.core.matching import LearnPlan, find_conflicts, plan_learning
from lifelong.core.merging import learn_on_cluster, require_mergeable
from lifelong.core.model import Model
from lifelong.core.results import LearnResult
from lifelong.core.row_index import concatenate_entries
from lifelong.core.unindexed import index_format1_datasets
from lifelong.core.weighting import SupportsWeights, add_weighted_batches, assign_log_weights
from lifelong.data.inference import infer_schema
from lifelong.data.label_sets import LabelSet
from lifelong.data.rows import Label
from lifelong.data.schema import ColumnSelection, ProblemType
from lifelong.data.source import Source
from lifelong.data.statistics import ClassKey
from lifelong.encoders.encoder import Encoder
from lifelong.errors import ConfigError, DataError, format_count, format_names
from lifelong.methods.base import TaskUsage
from lifelong.methods.protocols import SupportsUnlearning
from lifelong.runtime.cluster import Cluster
from lifelong.runtime.distributed import ProcessGroup
from lifelong.storage.checkpoint import CheckpointFile
from lifelong.storage.migrations import FORMAT_VERSION
from lifelong.storage.state import Tree
from lifelong.training.context import StepCallback

_MAX_SCALED_TARGET = 50  # the largest median that gradient descent is expected to reach
_MAX_CONFLICT_EXAMPLE_COUNT = 3


@dataclass(frozen=True, kw_only=True)
class LearnOptions:
    is_stream: bool = False
    allow_duplicates: bool = False
    trust_labels: bool = False
    added_columns: Sequence[str] = ()
    parent_index: int | None = None  # of a class that is being split into the dataset's labels
    extends_last_dataset: bool = False
    checkpoint_path: Path | None = None
    callbacks: Sequence[StepCallback] = ()
    process_group: ProcessGroup = ProcessGroup()
    cluster: Cluster | None = None


def require_streaming(model: Model) -> None:
    if not model.method.tags.supports_streaming:
        raise ConfigError(f"The {model.method_name} method needs one task per call, and cannot learn a `stream`.")


def learn(model: Model, source: Source, selection: ColumnSelection, options: LearnOptions) -> LearnResult:
    """Validate all rows of `source`, learn those that the model lacks, and move those whose label has changed."""
    if options.is_stream:
        require_streaming(model)
    if selection.is_multi_label:
        model.require_multi_label_support()
    if options.cluster:
        require_mergeable(model)
    added_columns = add_input_columns(model, source, selection, options.added_columns) if options.added_columns else []
    schema = model.encoder.schema if model.encoder else infer_schema(source, selection)
    data, known_labels = ValidatedDataset.scan(model, source, schema, selection), model.registry.labels
    if data.dataset.weight_column and not isinstance(model.method, SupportsWeights):
        raise ConfigError(f'The {model.method_name} method does not support `weight`. Use `method="analytic"`.')
    if not options.trust_labels:
        validate_labels(data, known_labels)
    if (new_columns := model.registry.record_unused_columns(data.dataset.unused_columns)) and model.encoder:
        progress.logger.warning(
            f"{source.name} has the new {'column' if len(new_columns) == 1 else 'columns'} "
            f"{format_names(new_columns)}, which the model does not read. To read a table column, pass `add_inputs`."
        )
    index_format1_datasets(model, data)
    plan = _validate_corrections(model, data, plan_learning(model, data, options.allow_duplicates))
    if len(plan.stale_entries):
        unlearn_rows(model, data, plan.stale_row_indices, plan.stale_entries)
        model.row_index.remove_entries(plan.stale_positions)
    backfill = Backfill() if options.allow_duplicates else subtract_backfilled_rows(model, data, plan)
    labels = _add_rows(model, data.select(plan.row_indices), options) if len(plan.row_indices) else {}
    for text in model.registry.split_labels.keys() & labels.keys():
        progress.logger.warning(f'"{text}" has been split, so its new rows only help to recognize the finer labels.')
        labels = {other: label for other, label in labels.items() if other != text}
    # This comes last, so that a class that loses and gains rows is not removed.
    model.registry.subtract_rows(concatenate_entries([plan.stale_entries, backfill.entries]))
    if added_columns and not len(plan.row_indices):
        raise DataError(f"{source.name} has no value in {format_names(added_columns)} to learn. Omit `add_inputs`.")
    result = LearnResult(
        rows=len(plan.row_indices) - plan.moved_count - len(backfill.entries),
        new_labels=[label for text, label in labels.items() if text not in known_labels],
        extended_labels=[known_labels[text] for text in labels if text in known_labels],
        without_label=data.statistics.missing_label_count,
        without_input=data.statistics.missing_input_count,
        skipped=data.statistics.row_count - len(plan.row_indices),
        corrected=len(plan.stale_entries) + backfill.corrected_count,
        updated=len(backfill.entries),
        new_inputs=added_columns,
        conflicts=_report_conflicts(data),
        renamed_labels=data.renamed_labels,
    )
    _report_result(data, plan, result)
    if model.is_multi_label and result.new_labels:
        _report_negative_rows(model.registry.row_count - data.statistics.row_count, result.new_labels)
    return result


def _validate_corrections(model: Model, data: ValidatedDataset, plan: LearnPlan) -> LearnPlan:
    """Return the part of `plan` that the model can carry out, or raise `DataError` if it cannot move a row."""
    problem_type, can_unlearn = data.dataset.schema.problem_type, isinstance(model.method, SupportsUnlearning)
    if can_unlearn and problem_type.has_labels:
        return plan
    if problem_type is ProblemType.GENERATION:  # a prompt's latest answer takes precedence, so nothing is unlearned
        plan = plan._replace(moved_count=0)
    if plan.moved_count and model.method.tags.task_usage is TaskUsage.ROUTED and not data.dataset.has_tasks:
        return plan_learning(model, data, allow_duplicates=True)  # the rows form a new task, which has its own labels
    if plan.moved_count:
        cause = (
            "The model does not store the old values, so it cannot subtract them. Forget the old rows first"
            if can_unlearn
            else f"The {model.method_name} method cannot unlearn the old rows. Roll back to a version without them"
        )
        raise DataError(
            f"{data.dataset.source.name} gives another {problem_type.keyword} to "
            f"{format_count(plan.moved_count, 'learned row')}, such as row "
            f"{data.fingerprints.row_numbers[plan.stale_row_indices.min()]:,}. {cause}, "
            "or pass `again=True` to learn all rows in addition to them."
        )
    return plan._replace(stale_entries=plan.stale_entries[:0])


def _add_rows(model: Model, data: ValidatedDataset, options: LearnOptions) -> dict[str, Label]:
    """Register the classes and fingerprints of all rows, encode the rows for the method, and return their labels."""
    method, tags, fingerprints = model.method, model.method.tags, data.fingerprints
    erase_forgotten_rows(model, data)  # their scatter would otherwise count twice
    is_first = model.encoder is None
    _update_encoder(model, data)
    registry = model.registry  # the first dataset selects its type
    name, creates_task = get_dataset_name(data.dataset.source), tags.task_usage is TaskUsage.ROUTED
    class_mapping = registry.add_dataset(name, data.statistics, creates_task, options.extends_last_dataset)
    entries, class_indices = (
        fingerprints.entries.copy(),
        [class_mapping.get(key, -1) for key in fingerprints.class_keys],
    )
    entries["class_index"] = np.take(class_indices, entries["class_index"])
    entries["dataset_id"] = registry.history[-1]["id"]
    if isinstance(method, SupportsWeights):
        entries["log_weight"] = assign_log_weights(model.row_index, method, entries["log_weight"], is_first)
    model.row_index.add_entries(entries)
    if isinstance(method, SupportsSplit):
        new_family = None if options.parent_index is None else (options.parent_index, list(class_mapping.values()))
        method.class_families = find_family_roots(registry, new_family)
    if tags.forgets_without_task_names and not registry.task_names and not registry.increment_count:
        progress.logger.warning(f"Without task names, {model.method_name} is known to forget most earlier labels.")
    if model.row_index.is_weighted and isinstance(method, SupportsWeights):
        if options.cluster:
            raise ConfigError("Ray does not support weighted rows or a half-life. Learn on one machine.")
        batches = data.create_increment(model, class_mapping).iterate_batches(0)
        add_weighted_batches(model.row_index, method, batches, entries["log_weight"])
        registry.increment_count += 1
    else:
        _learn_increments(model, data, class_mapping, options)
    return {} if data.dataset.schema.is_regression else data.statistics.labels


def _report_conflicts(data: ValidatedDataset) -> int:
    """Warn about the inputs that the dataset has under several labels, and return their number."""
    fingerprints = data.fingerprints
    if len(pairs := find_conflicts(fingerprints, is_table=data.may_coincide)):
        row_numbers, class_indices = fingerprints.row_numbers, fingerprints.entries["class_index"]
        examples = (
            f"rows {row_numbers[pair[0]]:,} and {row_numbers[pair[1]]:,} "
            f"({format_names(fingerprints.class_keys[index][0] for index in class_indices[pair])})"
            for pair in pairs[:_MAX_CONFLICT_EXAMPLE_COUNT]
        )
        progress.logger.warning(
            f"{data.dataset.source.name} has conflicting labels for {format_count(len(pairs), 'input')}, such as "
            f"{'; '.join(examples)}. Each label is learned. To resolve a conflict, learn the input with one label."
        )
    return len(pairs)


def _report_result(data: ValidatedDataset, plan: LearnPlan, result: LearnResult) -> None:
    """Warn about every row that was not learned as it is written."""
    name, warn = data.dataset.source.name, progress.logger.warning
    for old_label, label in result.renamed_labels.items():
        warn(f'"{old_label}" has been renamed, so its rows are learned as "{label}".')
    if result.skipped:
        count = format_count(result.skipped, "row")
        warn(f"Skipped {count} of {name} that the model already has. To count such rows twice, pass `again=True`.")
    if result.corrected:
        warn(f"Corrected the label of {format_count(result.corrected, 'learned row')}.")
    empty_count = data.statistics.class_counts[str(LabelSet()), None]
    if result.is_changed and data.dataset.has_empty_label_cells and empty_count:
        warn(
            f"{name} has {format_count(empty_count, 'row')} with an empty label cell, which means that no label "
            "applies. Leave out rows that are not labeled yet."
        )
    if plan.coincident_count:
        progress.logger.info(
            f"{format_count(plan.coincident_count, 'row')} of {name} may equal learned rows by chance, and count as "
            "separate observations. To identify rows, pass `id_column`."
        )
    keyword = data.dataset.schema.problem_type.keyword + (" or a weight of 0" if data.dataset.weight_column else "")
    for missing_count, missing in ((result.without_label, keyword), (result.without_input, "input")):
        if missing_count:
            warn(f"Skipped {format_count(missing_count, 'row')} with no {missing}.")


def _report_negative_rows(row_count: int, new_labels: list[Label]) -> None:
    """Say how the `row_count` rows outside the dataset count for its new labels."""
    if row_count > 0:
        progress.logger.info(
            f"{format_names(new_labels, 3)} {'counts' if len(new_labels) == 1 else 'count'} as absent from the "
            f"{format_count(row_count, 'earlier row')}. To correct that, learn such a row again with all of its labels."
        )


def _update_encoder(model: Model, data: ValidatedDataset) -> None:
    """Extend the encoder to the dataset, or for the first dataset create it and initialize the method."""
    sample = next(data.read_chunks())
    if model.encoder is None:
        encoder = Encoder(schema=data.dataset.schema, runtime=model.runtime, module=model.module)
        method, is_fast = model.method, bool(model.method.get_settings().get("fast"))
        encoder.select_backbone(
            model.backbone, model.tune, sample, method.max_tokens, method.tags.is_trainable, is_fast
        )
        encoder.update(data.statistics, sample)
        model.initialize(encoder)
        return
    model.encoder.update(data.statistics, sample)
    if model.method.tags.is_trainable and model.encoder.schema.is_regression:
        median = model.encoder.scale_targets(sample).abs().median()
        if median > _MAX_SCALED_TARGET:
            raise DataError(
                f"These targets are {median:,.0f} times the scale of the first dataset's, which is too far to train "
                'on. Create the model from more typical data, or use `method="analytic"`.'
            )


def _learn_increments(
    model: Model, data: ValidatedDataset, class_mapping: dict[ClassKey, int], options: LearnOptions
) -> None:
    """Learn one increment for each task in the data, starting from the checkpoint if there is one."""
    method, registry, group, device = model.method, model.registry, options.process_group, model.runtime.device
    job = [FORMAT_VERSION, device.type, registry.increment_count, data.statistics.ordered_digest, options.is_stream]
    job_key = json.dumps([*job, {**model.get_info(), "history": None}])  # the history has today's date
    group.validate_job(job_key, device)
    stored = CheckpointFile(options.checkpoint_path, job_key).load()
    group.barrier()  # every process has read the checkpoint before the first one replaces it
    checkpoint = CheckpointFile(None if group.rank else options.checkpoint_path, job_key)

    def save_checkpoint(position: Tree) -> None:
        state = method.state_dict(is_checkpoint=True)
        checkpoint.save({"increment_index": registry.increment_count, "position": position, "method_state": state})

    if stored:
        method.load_state_dict(stored["method_state"], is_checkpoint=True)
    first_index = stored["increment_index"] if stored else 0
    for task_name in dict.fromkeys(task_name for _, task_name in class_mapping):
        if registry.increment_count >= first_index:
            task_mapping = {key: index for key, index in class_mapping.items() if key[1] == task_name}
            increment = replace(
                data.create_increment(model, task_mapping),
                is_stream=options.is_stream,
                process_group=group,
                callbacks=options.callbacks,
                resume_position=stored["position"] if stored and registry.increment_count == first_index else None,
                is_checkpoint_due=checkpoint.is_due,
                save_checkpoint=save_checkpoint,
            )
            if options.cluster:
                chunks = data.iterate_chunks(model, task_mapping, increment.resume_position or 0)
                learn_on_cluster(model, increment, chunks, options.cluster)
            else:
                method.learn(increment)
            if group.size > 1:  # each process computed its own bases and importances, which can differ by rounding
                method.load_state_dict(group.broadcast(method.state_dict()))
        registry.increment_count += 1
