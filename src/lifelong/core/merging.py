"""Adding the states of models that were learned separately, or of the shards of one increment."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import nn

from lifelong import progress
from lifelong.core.datasets import LabeledChunk, encode_chunk
from lifelong.core.fingerprints import combine_columns, pair_equal_values
from lifelong.core.model import Model
from lifelong.core.reexports import summarize_datasets
from lifelong.data.label_sets import validate_label_names
from lifelong.data.source import CHUNK_SIZE, normalize_name
from lifelong.errors import ConfigError, format_count, format_names
from lifelong.methods.base import Method
from lifelong.methods.protocols import SupportsMerge
from lifelong.runtime.cluster import Cluster
from lifelong.runtime.device import Runtime
from lifelong.storage.archive import deserialize_tree, serialize_tree
from lifelong.training.increment import Increment

_MAX_CHUNKS_PER_SHARD = 16


def require_mergeable(model: Model) -> SupportsMerge:
    if not isinstance(model.method, SupportsMerge):
        raise ConfigError(f'Merging and Ray need a method of sums, such as "analytic", got "{model.method_name}".')
    return model.method


def _get_feature_signature(model: Model) -> dict[str, object]:
    """Return everything that determines what a row adds to the method's state."""
    encoder = model.require_encoder()
    table, fingerprint = encoder.table, encoder.pretrained and encoder.pretrained["fingerprint"]
    columns = sorted((normalize_name(name), kind) for name, kind in encoder.schema.inputs.items())
    scales = [(table.knots[column], column in table.linear_columns) for column in table.column_order]
    return {
        "method": model.method_name,
        "backbone": (fingerprint, encoder.module_digest, encoder.max_tokens, encoder.image_size),
        "columns": (encoder.schema.problem_type, encoder.shape, columns),
        "scales": (scales, encoder.target_scale),
        "seed": model.seed,
        "weight scale": model.row_index.weight_exponent,
    } | require_mergeable(model).get_merge_signature()


def _check_overlap(model: Model, other: Model, other_entries: np.ndarray) -> None:
    """Raise `ConfigError` if both models learned the same dataset, and warn if they have other rows in common."""
    entries = model.row_index.read_entries()
    hashes, other_hashes = (combine_columns(e["key"], e["identifier"], e["target"]) for e in (entries, other_entries))
    signatures, digests = set(summarize_datasets(entries, hashes)), model.registry.unindexed_digests
    other_ids = np.unique(other_entries["dataset_id"]).tolist()
    other_signatures = dict(zip(other_ids, summarize_datasets(other_entries, other_hashes), strict=True))
    if names := [
        dataset["name"]
        for dataset in other.registry.history
        if other_signatures.get(dataset["id"]) in signatures
        or (dataset["row_count"] and dataset["unindexed"] and dataset["unindexed"]["digest"] in digests)
    ]:
        raise ConfigError(f"Both models learned {format_names(names, 3)}. Forget that data in one of them first.")
    if common_count := len(pair_equal_values(hashes, other_hashes)[0]):
        progress.logger.warning(
            f"The models have {format_count(common_count, 'input')} in common. The merged model counts both copies."
        )


def merge_models(model: Model, other: Model) -> None:
    """Add `other` to `model`."""
    other.require_trainable()
    if model.row_index.decay or other.row_index.decay:
        raise ConfigError("A model with a half-life cannot be merged, because the order of the rows would be unknown.")
    schema, other_schema = model.require_encoder().schema, other.require_encoder().schema
    if schema.is_multi_label != other_schema.is_multi_label:
        raise ConfigError("One model is multi-label and the other is not, so their sums cannot be added.")
    if schema.label_separator:
        validate_label_names(other.registry.labels, schema.label_separator)
    signature, other_signature = _get_feature_signature(model), _get_feature_signature(other)
    if differences := [name for name in signature if signature[name] != other_signature.get(name)]:
        raise ConfigError(
            f"The models differ in {format_names(differences)}, so their sums cannot be added. "
            "Create each with `features_from` set to the same model."
        )
    model.require_encoder().table.is_frozen |= other.require_encoder().table.is_frozen
    entries = other.row_index.read_entries()
    _check_overlap(model, other, entries)
    entries["dataset_id"] += model.registry.increment_count
    class_mapping = model.registry.merge(other.registry)
    entries["class_index"] = np.take(
        model.registry.merge_targets(other.registry, class_mapping), entries["class_index"]
    )
    model.row_index.add_entries(entries)
    model.row_index.is_weighted |= other.row_index.is_weighted
    model.row_index.forgotten_classes += [
        forgotten | {"class_index": class_mapping[forgotten["class_index"]]}
        for forgotten in other.row_index.forgotten_classes
    ]
    require_mergeable(model).add_state(require_mergeable(other), torch.tensor(class_mapping))


def _create_empty_method(model: Model) -> Method:
    method = type(model.method).create(model.method.get_settings())
    method.initialize(model.method.spec)
    return method


def _learn_shard(
    empty_model: bytes, module: nn.Module | None, task_id: int, chunks: list[LabeledChunk]
) -> tuple[int, bytes]:
    """Run on a worker. Return the number of chunks, and the state of an empty method that has learned them."""
    model = Model.from_state_dict(deserialize_tree(empty_model), Runtime.resolve(), module)
    increment = Increment(
        iterate_batches=lambda first_chunk: (encode_chunk(model.require_encoder(), chunk) for chunk in chunks),
        row_count=sum(len(rows) for rows, _ in chunks),
        index=model.registry.increment_count,
        task_id=task_id,
        class_task_ids=model.registry.class_task_ids,
    )
    with model.runtime.activate():
        model.method.learn(increment)
    return len(chunks), serialize_tree(model.method.state_dict())


def _inline_images(chunk: LabeledChunk) -> LabeledChunk:
    """Replace image paths by the files' bytes, because a worker may not have the files."""
    rows, class_indices = chunk
    images = rows.images and [image.read_bytes() if isinstance(image, Path) else image for image in rows.images]
    return replace(rows, images=images), class_indices


def learn_on_cluster(model: Model, increment: Increment, chunks: Iterator[LabeledChunk], cluster: Cluster) -> None:
    """Learn shards on workers and add their states. Workers have no side effects, so a retried shard counts once."""
    shard_method = _create_empty_method(model)
    assert isinstance(shard_method, SupportsMerge)
    empty_model = serialize_tree(model.state_dict() | {"method_state": shard_method.state_dict()})
    shard_size = min(_MAX_CHUNKS_PER_SHARD, 1 + increment.row_count // (CHUNK_SIZE * 2 * cluster.worker_count))
    shards = iter(lambda: list(map(_inline_images, islice(chunks, shard_size))), [])
    tasks = ((empty_model, model.module, increment.task_id, shard) for shard in shards)
    completed_count = increment.resume_position or 0
    for chunk_count, state in cluster.map(_learn_shard, tasks):
        shard_method.load_state_dict(deserialize_tree(state))
        require_mergeable(model).add_state(shard_method, torch.arange(len(increment.class_task_ids)))
        completed_count += chunk_count
        if increment.is_checkpoint_due():
            increment.save_checkpoint(completed_count)
