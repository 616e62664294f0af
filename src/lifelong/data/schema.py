"""The columns that a model reads, and their kinds. The schema is inferred from the first file and then saved."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal, NotRequired, TypedDict

InputKind = Literal["text", "image", "array", "number", "category", "word"]
"""A "category" column may mix numbers and words. In a "word" column, numbers are treated as words too."""


class ColumnFormat(TypedDict):
    """The format of a column in the model's first file. None means undetermined.

    A model from format 1 has only the first two keys.
    """

    decimal_mark: str | None
    date_format: str | None  # as for `strptime`; only the order of its fields and its separator apply
    delimiter: NotRequired[str | None]  # of the file
    unit: NotRequired[str | None]
    has_words: NotRequired[bool]


class ProblemType(StrEnum):
    """What a model predicts: a class, any number of labels, a number or a text."""

    CLASSIFICATION = "classification"
    MULTI_LABEL = "multi-label"
    REGRESSION = "regression"
    GENERATION = "generation"

    @property
    def keyword(self) -> str:
        """The keyword that selects the target column, which is also that column's default name."""
        return {"regression": "target", "generation": "answer"}.get(self.value, "label")

    @property
    def default_columns(self) -> list[str]:
        """The default names of the target column. `predict` writes the labels of a multi-label model as "labels"."""
        return ["labels", "label"] if self is ProblemType.MULTI_LABEL else [self.keyword]

    @property
    def has_labels(self) -> bool:
        """Whether the targets are labels, which the row index records so that they can be corrected."""
        return self.keyword == "label"


@dataclass(kw_only=True)
class ColumnSelection:
    """The columns that the user selected in one call. Omitted ones come from the schema or are inferred."""

    label: str | None = None
    target: str | None = None
    answer: str | None = None
    inputs: Sequence[str] = ()
    categories: Sequence[str] = ()
    task_column: str | None = None
    task: str | None = None  # a task name for all rows, instead of `task_column`
    id_column: str | None = None
    weight: str | None = None
    decimal_mark: str | None = None
    date_order: str | None = None
    is_multi_label: bool = False
    label_separator: str | None = None

    @property
    def target_column(self) -> str | None:
        """The selected column to predict, if any."""
        return self.answer or self.target or self.label or None

    @property
    def problem_type(self) -> ProblemType:
        """The problem type that the selection implies, which is classification by default."""
        if self.answer:
            return ProblemType.GENERATION
        if self.target:
            return ProblemType.REGRESSION
        return ProblemType.MULTI_LABEL if self.is_multi_label else ProblemType.CLASSIFICATION


@dataclass(kw_only=True)
class Schema:
    """A model's input columns and target column."""

    inputs: dict[str, InputKind] = field(default_factory=dict)
    target: str = "label"
    problem_type: ProblemType = ProblemType.CLASSIFICATION
    task_column: str | None = None
    id_column: str | None = None
    weight_column: str | None = None
    label_separator: str | None = None  # set if and only if the model is multi-label
    column_formats: dict[str, ColumnFormat] = field(default_factory=dict)

    def get_columns(self, *kinds: InputKind) -> list[str]:
        """Return the names of the input columns of the given `kinds`."""
        return [name for name, kind in self.inputs.items() if kind in kinds]

    @property
    def target_names(self) -> list[str]:
        """The names under which a file may have the target column, in order of precedence."""
        return [self.target, *self.problem_type.default_columns]

    @property
    def is_multi_label(self) -> bool:
        return self.problem_type == ProblemType.MULTI_LABEL

    @property
    def is_regression(self) -> bool:
        return self.problem_type == ProblemType.REGRESSION

    @property
    def is_generation(self) -> bool:
        return self.problem_type == ProblemType.GENERATION

    @property
    def table_columns(self) -> list[str]:
        """The names of the numeric and categorical input columns."""
        return self.get_columns("number", "category", "word")

    @property
    def input_description(self) -> str:
        """A short description of the inputs, for messages."""
        nouns = {"text": "text", "image": "images", "array": "arrays"}
        parts = [noun for kind, noun in nouns.items() if kind in self.inputs.values()]
        if self.table_columns:
            parts.append(f"a table of {len(self.table_columns)} columns")
        return " and ".join(parts)
