"""The results that a `Learner` returns."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

import numpy as np

from lifelong.analysis.evaluation import ClassificationMetrics, RegressionMetrics
from lifelong.analysis.generation import GenerationMetrics
from lifelong.analysis.multi_label import MultiLabelMetrics
from lifelong.data.rows import Label
from lifelong.data.source import Chunk
from lifelong.errors import ConfigError
from lifelong.storage.manifest import ModelSummary

if TYPE_CHECKING:  # `TextPredictor` uses this module without PyTorch
    from lifelong.methods.projection.projector import LayerRank

BACKBONE_KNOWLEDGE = "(backbone)"
METRIC_NAMES = {"accuracy": "Accuracy", "micro_f1": "Micro-F1", "r2": "R²"}  # by `Comparison["metric"]`

type Metrics = ClassificationMetrics | MultiLabelMetrics | RegressionMetrics | GenerationMetrics


class LabelComparison(TypedDict):
    """The accuracy of two versions on the rows of one label, or for a multi-label model that label's F1."""

    rows: int
    old: float
    new: float


class ChangedRow(TypedDict):
    """A row that two versions answer differently. Several labels are joined by the model's separator.

    Attributes:
        row: Its number in the data, from 1.
        input: The start of its text, its image's file name or its ID, or else "".
        label: Its true label or target, if the data has one.
        old: The answer of the old version, under the name that the new version has for it.
        new: The answer of the new version.
    """

    row: int
    input: str
    label: Label | None
    old: Label | None
    new: Label | None


class Comparison(TypedDict):
    """The answers of two versions of a model on the same rows.

    Attributes:
        old_version: The number of the first version.
        new_version: The number of the second version.
        rows: The number of rows.
        metric: "accuracy", "micro_f1" for a multi-label model, or "r2" for a regression.
        old: The metric of the first version, or None if no row has a label.
        new: The metric of the second version.
        labels: The accuracies by true label, largest decrease first.
        changed: The rows whose answer changed. A number changes if it moves by a tenth of the answers' deviation.
    """

    old_version: int
    new_version: int
    rows: int
    metric: str
    old: float | None
    new: float | None
    labels: dict[str, LabelComparison]
    changed: list[ChangedRow]


@dataclass(frozen=True, kw_only=True)
class LearnResult:
    """What one `learn` call changed.

    Attributes:
        rows: The number of rows added; 0 if the model already had them.
        new_labels: The labels that the model did not have before.
        extended_labels: The known labels that gained rows.
        without_label: The number of rows skipped because their label, target or answer was empty.
        without_input: The number of rows skipped because their input was empty.
        skipped: The number of rows skipped because the model already had them.
        corrected: The number of learned rows whose label was corrected.
        updated: The number of learned rows that gained values in added columns.
        new_inputs: The columns that `add_inputs` added.
        conflicts: The number of inputs that the data has under several labels.
        renamed_labels: For each former label in the data, the current label that it was learned as.
        check: The comparison with the previous version, if `check` was passed.
    """

    rows: int
    new_labels: list[Label] = field(default_factory=list)
    extended_labels: list[Label] = field(default_factory=list)
    without_label: int = 0
    without_input: int = 0
    skipped: int = 0
    corrected: int = 0
    updated: int = 0
    new_inputs: list[str] = field(default_factory=list)
    conflicts: int = 0
    renamed_labels: dict[str, Label] = field(default_factory=dict)
    check: Comparison | None = None

    @property
    def is_changed(self) -> bool:
        """Whether any row was added, corrected or updated."""
        return bool(self.rows or self.corrected or self.updated)


class ModelInfo(ModelSummary):
    """The description of a model.

    Attributes:
        method: The method's name.
        backbone: The backbone's name, if there is one.
        tune: "head", "lora" or "all".
        seed: The random seed.
        settings: All settings of the method.
        inputs: The kind of each input column.
        target: The name of the predicted column.
        regression: Whether it predicts a number.
        generation: Whether it generates text.
        labels: The labels or skills, as text.
        counts: The number of rows of each label.
        rows: The total number of rows.
        tasks: The task names.
        keeps_rows: Whether it stores training rows.
        history: The name, date and row count of each learned dataset.
        can_undo: Whether `undo` is possible.
        version: The number of the current version.
        keep_versions: The number of versions that are kept.
        inference_only: Whether it is an export that can only predict.
        multi_label: True for a multi-label model, and otherwise absent.
        label_separator: What joins the labels of a multi-label model in one cell.
        weights: The number of trainable weights, for trained methods.
        groups: The number of minima in each group, for DriftNet.
        room: The fraction of input dimensions in the null space, for the null-space methods.
        layers: Their protected rank, by increment and layer.
    """

    multi_label: NotRequired[bool]
    label_separator: NotRequired[str]
    weights: NotRequired[int]
    groups: NotRequired[list[int]]
    room: NotRequired[float]
    layers: NotRequired[list[dict[str, "LayerRank"]]]


def validate_thresholds(unknown_rate: float, min_confidence: float | None) -> None:
    """Raise `ConfigError` unless both are fractions."""
    for name, value in (("unknown_rate", unknown_rate), ("min_confidence", min_confidence or 0)):
        if not 0 <= value <= 1:
            raise ConfigError(f"`{name}` must be between 0 and 1, got {value}.")


@dataclass(frozen=True)
class Predictions:
    """The predictions for one chunk of consecutive rows.

    Attributes:
        classes: The labels in the order of the columns of `values`, or the skills. None for a regression.
        values: Probabilities (rows, classes), or regression values (rows, 1).
        unknown: Whether each row is out of distribution or empty.
        groups: The group of experts that answered each row, or -1 if the method has none.
        kept_columns: The input columns that `keep` selected.
        answers: The generated texts, for a generation model.
        min_confidence: The probability below which a label is withheld, if any. In a multi-label model it replaces
            `label_threshold`.
        label_threshold: The probability from which a multi-label model predicts a label.
        label_separator: Set for a multi-label model, whose probabilities are independent.
        in_distribution_scores: The estimated fraction of in-distribution rows that are less typical than each row.
    """

    classes: list[Label] | None
    values: np.ndarray
    unknown: np.ndarray
    groups: np.ndarray
    kept_columns: Chunk = field(default_factory=dict)
    answers: list[str] | None = None
    min_confidence: float | None = None
    label_threshold: float | None = None
    label_separator: str | None = None
    in_distribution_scores: np.ndarray | None = None

    @property
    def labels(self) -> list[Any]:
        """The most probable label of each row, even if it is unknown, or None if it is below `min_confidence`.

        For a multi-label model, the list of its labels, most probable first. For a regression, the value.
        """
        if self.classes is None:
            return self.values[:, 0].tolist()
        if self.label_separator:
            return [[self.classes[index] for index in indices] for indices in self._select_classes()]
        return self._get_labels(self.values.argmax(1))

    def _select_classes(self) -> list[np.ndarray]:
        """Return the indices of the classes that apply to each row of a multi-label model, most probable first."""
        threshold = np.float64(self.label_threshold if self.min_confidence is None else self.min_confidence)
        selected = ((row, np.flatnonzero(row >= threshold)) for row in self.values)
        return [indices[np.argsort(-row[indices], kind="stable")] for row, indices in selected]

    def _get_probabilities(self, class_indices: np.ndarray) -> np.ndarray:
        return self.values[np.arange(len(class_indices)), class_indices].astype(float)

    def _get_labels(self, class_indices: np.ndarray) -> list[Label | None]:
        assert self.classes is not None
        is_withheld = self._get_probabilities(class_indices) < (self.min_confidence or 0)
        pairs = zip(class_indices.tolist(), is_withheld.tolist(), strict=True)
        return [None if withheld else self.classes[index] for index, withheld in pairs]

    @property
    def confidence(self) -> np.ndarray:
        """The probability of each row's most probable label."""
        return self.values.max(1)

    @property
    def knowledge(self) -> list[str]:
        """For generation, the skill that answers each row, or "(backbone)"."""
        pairs = zip(self.labels, self.unknown, strict=True)
        return [BACKBONE_KNOWLEDGE if is_unknown else str(skill) for skill, is_unknown in pairs]

    def select(self, row_indices: list[int]) -> "Predictions":
        """Return the predictions for the rows at `row_indices`, without `kept_columns`."""
        answers = self.answers and [self.answers[index] for index in row_indices]
        values, unknown, groups = (array[row_indices] for array in (self.values, self.unknown, self.groups))
        scores = None if self.in_distribution_scores is None else self.in_distribution_scores[row_indices]
        selected = replace(self, values=values, unknown=unknown, groups=groups, in_distribution_scores=scores)
        return replace(selected, kept_columns={}, answers=answers)

    def _build_ranked_columns(self, top: int) -> dict[str, list[Any]]:
        ranking = np.argsort(-self.values, 1, kind="stable")[:, :top] if top > 1 else self.values.argmax(1)[:, None]
        table: dict[str, list[Any]] = {}
        for rank, class_indices in enumerate(ranking.T, 1):
            suffix = f"_{rank}" if rank > 1 or self.label_separator else ""
            table[f"label{suffix}"] = self._get_labels(class_indices)
            table[f"confidence{suffix}"] = self._get_probabilities(class_indices).round(4).tolist()
            table.setdefault("unknown", self.unknown.tolist())
        return table

    def _build_list_columns(self, separator: str | None) -> dict[str, list[Any]]:
        pairs = zip(self.values, self._select_classes(), strict=True)
        confidences = [row[indices].astype(float).round(4).tolist() for row, indices in pairs]
        table: dict[str, list[Any]] = {"labels": self.labels, "confidences": confidences}
        if separator:
            table = {name: [separator.join(map(str, cell)) for cell in cells] for name, cells in table.items()}
        return table | {"unknown": self.unknown.tolist()}

    def columns(self, top: int = 1, join_lists: bool = False) -> dict[str, list[Any]]:
        """Return the columns that `lifelong predict` writes, with the `top` most probable labels.

        The "labels" and "confidences" of a multi-label model are lists, unless `join_lists` is set.
        """
        table: dict[str, list[Any]]
        if self.answers is not None:
            table = {"answer": self.answers, "knowledge": self.knowledge, "unknown": self.unknown.tolist()}
        elif self.classes is None:
            table = {"prediction": self.labels, "unknown": self.unknown.tolist()}
        elif self.label_separator:
            table = self._build_list_columns(self.label_separator if join_lists else None)
            table |= self._build_ranked_columns(top) if top > 1 else {}
        else:
            table = self._build_ranked_columns(top)
        for name, column in self.kept_columns.items():
            table[f"input_{name}" if name in table else name] = (
                list(column) if isinstance(column, list) else column.tolist()
            )
        return table
