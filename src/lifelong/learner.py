"""The public interface to a model: each call is a transaction on the model and its history."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch
from torch import nn

from lifelong.core import (
    comparison,
    editing,
    evaluation,
    forgetting,
    generation,
    inference,
    learning,
    merging,
    persistence,
    splitting,
)
from lifelong.core.datasets import get_dataset_name
from lifelong.core.history import History
from lifelong.core.inference import InferenceOptions
from lifelong.core.model import Model
from lifelong.core.results import Comparison, LearnResult, Metrics, ModelInfo, Predictions
from lifelong.core.streaming import PendingBatches
from lifelong.curation.annotated_rows import AnnotatedRows
from lifelong.curation.auditing import audit_labels
from lifelong.curation.discovery import Discovery, discover_labels
from lifelong.curation.embedding import Embeddings, embed_rows
from lifelong.curation.explanation import Explanations, explain_rows
from lifelong.curation.selection import select_rows
from lifelong.data.label_sets import validate_label_names
from lifelong.data.labels import parse_label
from lifelong.data.objects import concatenate_sources
from lifelong.data.opening import open_labeled, open_unlabeled
from lifelong.data.options import ColumnNames, DataOptions, InputOptions, PredictOptions, Values
from lifelong.data.rows import Label
from lifelong.data.schema import ColumnSelection, ProblemType, Schema
from lifelong.data.source import CHUNK_SIZE, Source
from lifelong.defaults import DEFAULT_UNKNOWN_RATE
from lifelong.encoders.hub import download_snapshot
from lifelong.errors import CheckFailedError, ConfigError
from lifelong.runtime.cluster import active_cluster
from lifelong.runtime.device import Runtime
from lifelong.runtime.distributed import active_process_group
from lifelong.settings import SettingValue
from lifelong.storage.card import is_hub_name
from lifelong.storage.directory import ModelDirectory
from lifelong.storage.manifest import DEFAULT_KEEP_VERSIONS, DEFAULT_MAX_DROP, Change, VersionInfo
from lifelong.training.context import StepCallback

type PathLike = str | os.PathLike[str]
type Device = str | torch.device | None
type _ModelAndData = tuple[Model, Source, ColumnSelection]
type Data = object
"""A path, list, array, dict of columns, data frame or dataset. `open_source` recognizes them by their interface."""


class Learner:
    """A model that learns incrementally. A call that raises leaves it unchanged. It is not thread-safe.

    >>> learner = Learner(features=256)
    >>> learner.learn([[0.0], [0.1]], ["low", "low"]).new_labels
    ['low']
    >>> learner.learn([[5.0], [5.2]], ["high", "high"]).new_labels
    ['high']
    >>> learner.predict([[0.05], [5.1]])
    ['low', 'high']

    Args:
        method: The method's name. The default is "analytic", or "driftnet" with LoRA.
        backbone: A hub name, a local directory, a built-in architecture or a `torch.nn.Module`, which is copied.
        tune: What is trained: "head", "lora" or "all". The default depends on `backbone`.
        seed: The seed of all randomness.
        features_from: A learner or saved model whose encoder this one copies, so that the two can be merged.
        device: "cpu", "cuda" or "cuda:INDEX". The default is `LIFELONG_DEVICE`, or a GPU if there is one.
        cache_directory: Where to cache backbone features. The default is `LIFELONG_CACHE`, or no cache.
        **settings: Settings of the method, which `lifelong methods NAME` lists, and `keep_versions`.

    Raises:
        ConfigError: An argument or setting is invalid.
        ResourceError: The device is not available.
    """

    def __init__(
        self,
        method: str | None = None,
        *,
        backbone: nn.Module | PathLike | None = None,
        tune: str | None = None,
        seed: int = 0,
        features_from: "Learner | PathLike | None" = None,
        device: Device = None,
        cache_directory: PathLike | None = None,
        **settings: SettingValue,
    ) -> None:
        backbone = os.fspath(backbone) if isinstance(backbone, os.PathLike) else deepcopy(backbone)
        self._runtime = Runtime.resolve(device, cache_directory)
        self._history = History.create().with_keep_count(settings.pop("keep_versions", None))
        self._model = Model(method, backbone, tune, int(seed), settings, self._runtime)
        self._known_checksums: set[str] = set()  # the checksums that this learner has loaded or saved
        self._checkpoint_path: Path | None = None
        self._pending = PendingBatches()
        if features_from is not None:
            if isinstance(backbone, str) or tune or seed:
                raise ConfigError("`features_from` also sets `backbone`, `tune` and `seed`, so they must be omitted.")
            if not isinstance(features_from, Learner):
                features_from = Learner.load(features_from, self._model.module, device=device)
            self._model = features_from.get_model().create_with_same_encoder(method, settings, self._runtime)
        self._module = self._model.module

    @cached_property
    def _model(self) -> Model:
        """The current version, restored on first use. A failed call's device memory has been released by then."""
        with self._runtime.activate():
            return Model.from_state_dict(self._history.current.read_state(), self._runtime, self._module)

    def get_model(self) -> Model:
        """Flush any pending batches, and return the internal model. It is not a stable interface."""
        self.flush()
        return self._model

    def _capture_history(self) -> History:
        """Store the model's state as the current version, and return the history."""
        state = self.get_model().state_dict()
        self._history = self._history.capture_state(state)
        return self._history

    def _restore_history(self, history: History) -> None:
        self._history = history
        vars(self).pop("_model", None)

    @contextmanager
    def _open_transaction(self) -> Iterator[History]:
        """Yield the history, and return to it if the block raises."""
        self.get_model().require_trainable()
        history = self._capture_history()
        try:
            with self._runtime.activate():
                yield history
        except BaseException:
            self._restore_history(history)
            raise

    def _add_version(self, change: Change, has_new_weights: bool = True) -> None:
        """Record the model as a new version. `undo` reverts it only if it has added rows."""
        current = self._history.current
        undo_version = current.number if "added_rows" in change else current.info["undo_version"]
        base = None if has_new_weights else current
        self._history = self._history.add_version(change, self._model.registry.row_count, undo_version, base)

    @property
    def classes_(self) -> list[Label]:
        """The labels as they were given, in order of arrival, including those in pending batches."""
        labels = self._model.registry.labels
        return [labels.get(text, label) for text, label in (labels | self._pending.labels).items() if text]

    @property
    def _problem_type(self) -> ProblemType:
        encoder = self.get_model().encoder
        return encoder.schema.problem_type if encoder else ProblemType.CLASSIFICATION

    def info(self) -> ModelInfo:
        """Describe the model.

        Returns:
            What `lifelong info --json` prints.
        """
        model, history = self.get_model(), self._history
        can_undo = history.find_version(history.current.info["undo_version"]) is not None
        return model.get_info(can_undo, history.current.number, history.keep_count)

    def configure(self, **settings: SettingValue) -> None:
        """Change settings for all later calls.

        Args:
            **settings: New values of the method's settings, or of `keep_versions`, the number of versions to keep.

        Raises:
            ConfigError: A setting is unknown or invalid, or is fixed because the model has learned.
        """
        if not settings:
            return
        history = self._capture_history().with_keep_count(settings.pop("keep_versions", None))
        previous = self._model.method.get_settings()
        self._model.configure(settings)
        self._history, names = history, [k for k, v in self._model.method.get_settings().items() if v != previous[k]]
        if names and self._model.registry.labels:
            self._add_version({"action": "configure", "settings": names}, has_new_weights=False)

    @property
    def _schema(self) -> Schema | None:
        return self._model.encoder.schema if self._model.encoder else None

    @contextmanager
    def _open_labeled(self, data: Data, labels: Values, options: DataOptions) -> Iterator[_ModelAndData]:
        """Yield the model and the opened data, with the runtime active."""
        model = self.get_model()
        with self._runtime.activate():
            yield model, *open_labeled(data, labels, options, self._schema)

    @contextmanager
    def _open_unlabeled(self, data: Data, options: InputOptions) -> Iterator[_ModelAndData]:
        model = self.get_model()
        with self._runtime.activate():
            yield model, *open_unlabeled(data, options, self._schema)

    # Learning.

    def learn(
        self,
        data: Data,
        labels: Values = None,
        *,
        stream: bool = False,
        again: bool = False,
        trust_labels: bool = False,
        add_inputs: ColumnNames = (),
        check: Data = None,
        check_labels: Values = None,
        max_drop: float = DEFAULT_MAX_DROP,
        dry_run: bool = False,
        amend: bool = False,
        callbacks: Sequence[StepCallback] = (),
        **options: Unpack[DataOptions],
    ) -> LearnResult:
        """Learn rows with new labels, known labels, or both. A known input with another label is a correction.

        Args:
            data: A path, list, array, dict of columns, data frame or dataset.
            labels: The label of each row, if `data` has no label column. With `multi_label`, its list of labels.
            stream: Whether the rows are ordered, and may span several tasks.
            again: Whether to learn rows that the model already has, instead of skipping them.
            trust_labels: Whether to accept a label column of nearly unique values, and labels that differ from known
                ones only in case, whitespace or final punctuation.
            add_inputs: Table columns to add to the inputs of an existing model. They count as empty in earlier rows.
            check: Labeled rows on which the update must not lower the accuracy, or R², by more than `max_drop`.
            check_labels: The label of each row, if `check` has no label column.
            max_drop: The largest acceptable decrease, as a fraction.
            dry_run: Whether to discard the update, and only report what it would change.
            amend: Whether to extend the current version, if `learn` created it, instead of adding one. `check` then
                compares with the version before it.
            callbacks: Functions to call with the `TrainingContext` and the loss after each training step.
            **options: The columns and the file format; see `DataOptions`.

        Returns:
            The numbers of added, skipped and corrected rows, and the labels that were added.

        Raises:
            CheckFailedError: The update did not pass `check`.
            DataError: The data is invalid, or does not match the model.
            ConfigError: The arguments conflict, or the method does not support them.
            TrainingDivergedError: Training produced non-finite values.
            ResourceError: Memory ran out, or the backbone could not be downloaded.
        """
        self.flush()
        source, selection = open_labeled(data, labels, options, self._schema)
        amend = amend and self._history.current.info["change"]["action"] == "learn"
        learn_options = learning.LearnOptions(
            is_stream=stream,
            allow_duplicates=again,
            trust_labels=trust_labels,
            added_columns=[add_inputs] if isinstance(add_inputs, str) else add_inputs,
            extends_last_dataset=amend,
            checkpoint_path=None if dry_run else self._checkpoint_path,
            callbacks=callbacks,
            process_group=active_process_group.get(),
            cluster=active_cluster.get(),
        )
        gate = None if check is None else comparison.Gate.open(self._model, check, check_labels, options, max_drop)
        with self._open_transaction() as history:
            if selection.answer and not self._model.encoder:
                self._model = self._model.create_generation_model()
            result = learning.learn(self._model, source, selection, learn_options)
            if result.is_changed:
                change = Change(action="learn", added_rows=result.rows, corrected_rows=result.corrected)
                change["labels"], change["dataset"] = list(map(str, result.new_labels)), get_dataset_name(source)
                change["inputs"], change["updated_rows"] = result.new_inputs, result.updated
                if amend:
                    self._history = history.amend_version(change, self._model.registry.row_count)
                else:
                    self._add_version(change)
            if gate:
                previous = history.find_version(history.current.info["undo_version"]) if amend else None
                numbers = (previous or history.current).number, self._history.current.number
                old_model = editing.restore_model(history, numbers[0], self._model)
                result = replace(result, check=gate.check_update(old_model, self._model, numbers))
        if dry_run:
            self._restore_history(history)
        return result

    def feed(
        self, data: Data, labels: Values = None, *, target: str | Values = None, multi_label: bool | None = None
    ) -> None:
        """Validate and buffer the next batch of a stream.

        The buffer is flushed when it has 4,096 rows, and before any other method of the learner uses the model.

        Args:
            data: The rows, as for `learn`.
            labels: As for `learn`.
            target: As for `learn`.
            multi_label: As for `learn`.

        Raises:
            DataError: The batch is invalid, or has other columns than the previous one. Earlier batches are kept.
            ConfigError: The method does not support streams.
        """
        options = DataOptions(target=target, multi_label=multi_label or self._pending.selection.is_multi_label or None)
        self._pending.add_batch(self._model, *open_labeled(data, labels, options, self._schema))
        if self._pending.row_count >= CHUNK_SIZE:
            self.flush()

    def flush(self) -> None:
        """Learn the batches that `feed` has buffered, if any.

        Raises:
            LifelongError: As for `learn`.
        """
        if self._pending.sources:
            pending, self._pending = self._pending, PendingBatches()
            source = concatenate_sources(pending.sources)
            options = DataOptions(target=pending.selection.target, multi_label=pending.selection.is_multi_label)
            self.learn(source, stream=True, again=True, trust_labels=True, **options)

    # Inference.

    def predictions(
        self,
        data: Data,
        *,
        unknown_rate: float = DEFAULT_UNKNOWN_RATE,
        min_confidence: float | None = None,
        pool: int = 1,
        keep: Sequence[str] = (),
        **options: Unpack[InputOptions],
    ) -> Iterator[Predictions]:
        """Predict one chunk of rows at a time, in bounded memory.

        Args:
            data: The rows, as for `learn`.
            unknown_rate: The approximate fraction of in-distribution rows that are flagged as unknown.
            min_confidence: The probability below which a label is withheld. `evaluate` finds it for a `precision`.
            pool: Declares that each `pool` consecutive rows belong to one task.
            keep: Input columns to copy to the result.
            **options: The columns and the file format; see `InputOptions`.

        Yields:
            The predictions for consecutive chunks.

        Raises:
            DataError: The data is invalid, or does not match the model.
            ConfigError: An argument is invalid, or the model has learned nothing.
        """
        model, inference_options = self.get_model(), InferenceOptions(unknown_rate, pool, keep, min_confidence)
        source, selection = open_unlabeled(data, options, self._schema)
        chunks = inference.score_source(model, source, selection, inference_options)
        results = map(partial(generation.add_answers, model), chunks)
        while True:
            with self._runtime.activate():  # not held across the yield, where the caller's code runs
                result = next(results, None)
            if result is None:
                return
            yield result

    def predict(self, data: Data, **options: Unpack[PredictOptions]) -> list[Any]:
        """Predict every row. The arguments and errors are those of `predictions`.

        Returns:
            For each row, its most probable label as it was given, its regression value, or its generated answer.
            A label below `min_confidence` is None. A multi-label model gives a list of labels.
        """
        return [value for chunk in self.predictions(data, **options) for value in chunk.answers or chunk.labels]

    def predict_proba(self, data: Data, **options: Unpack[PredictOptions]) -> np.ndarray:
        """Predict the probability of every label. The arguments are those of `predictions`.

        Returns:
            An array (rows, labels), with columns in the order of `classes_`.

        Raises:
            ConfigError: The model is not a classifier.
        """
        if not self._problem_type.has_labels:
            raise ConfigError(f"A {self._problem_type} model has no label probabilities. Use predict.")
        chunks = self.predictions(data, **options)
        return np.concatenate([chunk.values for chunk in chunks] or [np.empty((0, len(self.classes_)))])

    def predict_table(
        self, data: Data, *, top: int = 1, keep: Sequence[str] = (), **options: Unpack[PredictOptions]
    ) -> dict[str, list[Any]]:
        """Predict every row, as a table. The other arguments and the errors are those of `predictions`.

        Args:
            top: The number of most probable labels to include.

        Returns:
            The columns that `lifelong predict` writes, such as `label`, `confidence` and `unknown`.
        """
        table: dict[str, list[Any]] = {}
        for chunk in self.predictions(data, keep=keep, **options):
            for name, column in chunk.columns(top).items():
                table.setdefault(name, []).extend(column)
        return table

    def reply(
        self,
        prompt: str,
        listen: Callable[[str], None],
        *,
        unknown_rate: float = DEFAULT_UNKNOWN_RATE,
        task: str | None = None,
    ) -> str:
        """Generate the answer to one prompt as a stream.

        Args:
            prompt: The prompt.
            listen: Called with each piece of the answer as it is generated.
            unknown_rate: As for `predictions`.
            task: As for `predictions`.

        Returns:
            The skill that answered, or "(backbone)".

        Raises:
            ConfigError: The model does not generate text.
        """
        model = self.get_model()
        model.require_generation()
        source, selection = open_unlabeled([prompt], {"task": task}, self._schema)
        with self._runtime.activate():
            chunk = next(inference.score_source(model, source, selection, InferenceOptions(unknown_rate)))
            generation.generate_answers(model, chunk, listen)
        return chunk.predictions.knowledge[0]

    def evaluate(
        self,
        data: Data,
        labels: Values = None,
        *,
        precision: float | None = None,
        unknown_rate: float = DEFAULT_UNKNOWN_RATE,
        pool: int = 1,
        write: bool = True,
        **options: Unpack[DataOptions],
    ) -> Metrics:
        """Compute metrics on labeled rows. The other arguments and the errors are those of `learn` and `predictions`.

        Args:
            precision: A fraction of answers that should be correct. The result's "threshold" has the `min_confidence`
                that reaches it on these rows, which the model must not have learned.
            write: Whether a generation model generates every answer, which exact match and F1 need.

        Returns:
            What `lifelong evaluate --json` prints: `ClassificationMetrics`, `MultiLabelMetrics`, `RegressionMetrics` or
            `GenerationMetrics`.
        """
        with self._open_labeled(data, labels, options) as opened:
            return evaluation.evaluate(*opened, InferenceOptions(unknown_rate, pool), write, precision)

    # Curation. None of these changes the model.

    def discover(
        self,
        data: Data,
        *,
        min_size: int = 6,
        unknown_rate: float = DEFAULT_UNKNOWN_RATE,
        **options: Unpack[InputOptions],
    ) -> Discovery:
        """Group the rows that fit no label into candidate labels. The other arguments are those of `predictions`.

        Args:
            min_size: The smallest number of rows in a cluster.

        Returns:
            All rows with the column "cluster", and a summary of each cluster.

        Raises:
            ConfigError: The model predicts no labels, or has no frozen features.
        """
        with self._open_unlabeled(data, options) as opened:
            return discover_labels(*opened, InferenceOptions(unknown_rate), min_size)

    def select(self, data: Data, count: int = 100, **options: Unpack[InputOptions]) -> AnnotatedRows:
        """Select the rows that are most worth labeling. The other arguments are those of `predictions`.

        Args:
            count: The number of rows. Learned, labeled and repeated rows are never selected.

        Returns:
            The rows, the most useful first, with an empty label column.

        Raises:
            ConfigError: The model predicts no labels, or has no frozen features.
        """
        with self._open_unlabeled(data, options) as opened:
            return select_rows(*opened, count)

    def audit(
        self, data: Data, labels: Values = None, *, count: int | None = None, **options: Unpack[DataOptions]
    ) -> AnnotatedRows:
        """Rank labeled rows, likeliest mistake first. The other arguments are those of `learn`.

        Args:
            count: The number of rows to return. The default is all.

        Returns:
            The rows, with the columns "suggested_label" and "score".

        Raises:
            ConfigError: The model does not predict one label for each row, or is inference-only; or its method is not
                "analytic", and has learned some of the rows.
        """
        with self._open_labeled(data, labels, options) as opened:
            return audit_labels(*opened, count)

    def explain(self, data: Data, *, top: int = 3, **options: Unpack[InputOptions]) -> Explanations:
        """Find the words, columns or image regions that decide each answer. `options` are those of `predictions`.

        Args:
            top: The number of parts that the columns "evidence" and "counterevidence" name.

        Returns:
            All rows with their answer and runner-up, and the effect of every part.

        Raises:
            ConfigError: The model generates text, or reads only vectors.
        """
        with self._open_unlabeled(data, options) as opened:
            return explain_rows(*opened, top)

    def embed(self, data: Data, **options: Unpack[InputOptions]) -> Embeddings:
        """Compute the backbone's features. The arguments are those of `predictions`.

        Returns:
            All rows with the column "embedding", which `vectors` holds as an array.

        Raises:
            ConfigError: The model generates text, or has no frozen features.
        """
        with self._open_unlabeled(data, options) as opened:
            return embed_rows(*opened)

    # Versions.

    def get_history(self) -> list[VersionInfo]:
        """List the versions that the model keeps.

        Returns:
            What `lifelong history --json` prints: the versions, oldest first. The last is the current one.
        """
        self.flush()
        return deepcopy([version.info for version in self._history.versions])

    def undo(self) -> None:
        """Revert the last `learn`, `split`, `merge` or `rollback`. Labels renamed or erased after a `learn` stay so.

        Raises:
            ConfigError: There is nothing to undo, or the earlier version is no longer kept.
            ModelFormatError: That version is damaged.
        """
        with self._open_transaction() as history:
            self._history, self._model = editing.undo_update(history, self._model)

    def rollback(self, version: int) -> None:
        """Restore a kept version, as a new version. Erased labels and rows stay erased.

        Args:
            version: Its number, as `get_history` lists it.

        Raises:
            ConfigError: The model does not keep that version.
            ModelFormatError: That version is damaged.
        """
        with self._open_transaction() as history:
            self._history, self._model = editing.roll_back(history, self._model, version)

    def diff(
        self,
        data: Data,
        labels: Values = None,
        *,
        old_version: int | None = None,
        new_version: int | None = None,
        **options: Unpack[DataOptions],
    ) -> Comparison:
        """Compare the answers of two versions. The other arguments are those of `learn`, but labels are optional.

        Args:
            old_version: The first version. The default is the latest one before `new_version` that answers differently.
            new_version: The second version. The default is the current one.

        Returns:
            What `lifelong diff --json` prints: the accuracies by label, and the rows whose answer changed.

        Raises:
            ConfigError: The model does not keep such a version, or generates text.
        """
        history = self._capture_history()
        with self._open_labeled(data, labels, options) as opened:
            return comparison.compare_versions(history, *opened, old_version, new_version)

    # Editing.

    def _commit_erasure(self, history: History, row_count: int) -> None:
        if "state" in history.current.files:
            self._history = history
        else:  # no row is left, so the model has been reset
            self._restore_history(history)
        self._add_version({"action": "erase", "removed_rows": row_count}, has_new_weights=False)

    def forget(self, *labels: Label) -> None:
        """Remove labels, and erase the state that belongs only to them, from every kept version.

        Args:
            *labels: The labels or skills to remove.

        Raises:
            ConfigError: The model does not have one of the labels.
        """
        with self._open_transaction() as history:
            self._commit_erasure(*forgetting.forget_labels(history, self._model, labels))

    def forget_data(self, data: Data, labels: Values = None, **options: Unpack[DataOptions]) -> int:
        """Erase any learned rows exactly, from every kept version. The arguments are those of `learn`.

        A classifier needs only the inputs of the rows. Rows that the model does not have are reported and ignored.

        Returns:
            The number of rows removed from the current version.

        Raises:
            ConfigError: The method cannot remove rows. Of the built-in methods, only "analytic" can.
            DataError: No version has any of the rows.
        """
        with self._open_transaction() as history, self._open_labeled(data, labels, options) as opened:
            history, row_count = forgetting.forget_rows(history, *opened)
            self._commit_erasure(history, row_count)
        return row_count

    def rename(self, old: Label, new: Label) -> None:
        """Rename a label. Later data that still has the label `old` is read as `new`.

        Args:
            old: The current label.
            new: The new label. If the model already has it, the two are merged.

        Raises:
            ConfigError: The model has no label `old`, `new` is empty, or rows of a multi-label model have both.
            DataError: `new` is a list or a dict, or contains the label separator.
        """
        self.get_model().registry.require_label(old)
        if (label := parse_label(new)) is None:
            raise ConfigError(f'The new label must not be empty, got "{new}".')
        if separator := self._model.require_encoder().schema.label_separator:
            validate_label_names([label], separator)
        with self._open_transaction():
            has_merged = self._model.rename_classes(dict.fromkeys(self._model.registry.get_class_indices(old), label))
            self._add_version({"action": "rename", "old_label": str(old), "labels": [str(label)]}, has_merged)

    def split(self, parent: Label, data: Data, labels: Values = None, **options: Unpack[DataOptions]) -> LearnResult:
        """Replace a label by finer ones. Its earlier rows still help to recognize them.

        Args:
            parent: The label to replace.
            data: Rows with the finer labels, as for `learn`. They may be rows that were learned as `parent`.
            labels: As for `learn`.
            **options: As for `learn`.

        Returns:
            What `learn` returns.

        Raises:
            ConfigError: The model has no such label, or its method is not "analytic".
            DataError: The data is invalid, or has fewer than two labels.
        """
        with self._open_transaction(), self._open_labeled(data, labels, options) as opened:
            result, children = splitting.split_label(*opened, parent)
            change = Change(action="split", old_label=str(parent), labels=children, added_rows=result.rows)
            self._add_version(change | {"corrected_rows": result.corrected})
        return result

    def merge(self, *others: "Learner") -> None:
        """Add models that were learned separately, as if this one had learned their rows.

        Args:
            *others: "analytic" learners with the same features. They are not modified.

        Raises:
            ConfigError: The models have different features, or learned the same dataset.
        """
        with self._open_transaction() as history:
            for other in others:
                merging.merge_models(self._model, other.get_model())
            self._add_version(
                {"action": "merge", "added_rows": self._model.registry.row_count - history.current.info["rows"]}
            )

    # Saving and loading.

    def _load_history(self, history: History, module: nn.Module | None) -> None:
        self._module = module
        self._restore_history(history)
        self.get_model()  # reports an invalid state now

    def _continue_history(self, previous: "Learner") -> "Learner":
        """Put the versions of `previous`, whose model is empty, before those of this new learner."""
        history, keep_count = previous._capture_history(), self._history.keep_count
        history = history.add_version({"action": "create"}, self.get_model().registry.row_count, undo_version=None)
        self._history = history.with_keep_count(None if keep_count == DEFAULT_KEEP_VERSIONS else keep_count)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return persistence.convert_to_tree(self._capture_history()) | {"module": self._module}

    def __deepcopy__(self, memo: dict[int, object]) -> "Learner":
        """Copy the learner on the same device. An unpickled learner selects its device as a new one does."""
        learner = Learner(device=self._runtime.device, cache_directory=self._runtime.cache_directory)
        learner._load_history(self._capture_history(), deepcopy(self._module, memo))
        return learner

    def __setstate__(self, state: dict[str, Any]) -> None:
        Learner.__init__(self)
        self._load_history(persistence.convert_from_tree(state), state["module"])

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the model directory atomically, with the versions that the model keeps.

        Args:
            path: The directory, which is created if necessary.
            overwrite: Whether to replace a model version that this learner has neither loaded nor saved.

        Raises:
            ConfigError: `path` holds such a version, or something other than a model.
            ResourceError: The files cannot be written.
        """
        directory, model = ModelDirectory(path), self.get_model()
        if model.encoder:
            with self._runtime.activate():
                model.method.finalize()
        with directory.lock():
            if (
                not overwrite
                and directory.has_model()
                and directory.read_manifest()["checksum"] not in self._known_checksums
            ):
                raise ConfigError(
                    f"{path} holds a model that this learner did not load, or that has changed since. "
                    "Use Learner.editing(path) to update it, or pass `overwrite=True` to replace it."
                )
            self._known_checksums.add(persistence.write_history(directory, self._capture_history(), self.info()))

    @classmethod
    def load(
        cls,
        path: PathLike,
        backbone: nn.Module | None = None,
        *,
        device: Device = None,
        cache_directory: PathLike | None = None,
    ) -> "Learner":
        """Load a saved model of this or any earlier format.

        Args:
            path: The model directory. A string "owner/name" is a hub repository, unless the directory "owner" exists.
            backbone: A module with the same architecture, if the model was created with a `torch.nn.Module`.
            device: As for `Learner`.
            cache_directory: As for `Learner`.

        Returns:
            The learner.

        Raises:
            ModelFormatError: There is no model at `path`, or it is corrupt or in a newer format.
            ConfigError: `backbone` is missing or does not match.
            ResourceError: The download failed, or the model does not fit on the device.
        """
        if isinstance(path, str) and is_hub_name(path) and not Path(path).parent.exists():
            path = download_snapshot(path, None, persistence.MODEL_FILE_PATTERNS, "model")
        history, checksum = persistence.read_history(ModelDirectory(path))
        learner = cls(device=device, cache_directory=cache_directory)
        learner._load_history(history, deepcopy(backbone))
        learner._known_checksums.add(checksum)
        return learner

    @classmethod
    @contextmanager
    def editing(
        cls,
        path: PathLike,
        *,
        new: "Callable[[], Learner] | None" = None,
        backbone: nn.Module | None = None,
        device: Device = None,
        cache_directory: PathLike | None = None,
    ) -> Iterator["Learner"]:
        """Load a model under its write lock, and save it at the end of the block unless the block raises.

        Inside, `learn` writes checkpoints to the directory, and resumes from them when it is run again. The other
        arguments and the errors are those of `load` and `save`.

        Args:
            new: Creates the learner if `path` has no model yet.

        Yields:
            The learner.
        """
        directory, group = ModelDirectory(path), active_process_group.get()
        with directory.lock() if group.rank == 0 else nullcontext():
            group.barrier()
            if new is not None and not directory.has_model():
                learner = new()
            else:
                learner = cls.load(path, backbone, device=device, cache_directory=cache_directory)
                if new is not None and not learner._model.encoder:  # all rows have been undone or erased
                    learner = new()._continue_history(learner)
            learner._checkpoint_path = directory.checkpoint_path
            try:
                yield learner
            except CheckFailedError:
                directory.checkpoint_path.unlink(missing_ok=True)
                raise
            finally:
                learner._checkpoint_path = None
            group.barrier()
            if group.rank == 0:
                learner.save(path, overwrite=True)
