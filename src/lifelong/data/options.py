"""The keywords that control how data is read. Every method of `Learner` that takes data accepts them."""

from collections.abc import Sequence
from typing import TypedDict

type ColumnNames = Sequence[str] | str
type Values = object
"""One value per row: a list, array, tensor or series."""


class FileOptions(TypedDict, total=False):
    """How a file is parsed. Omitted options are detected.

    Attributes:
        encoding: The encoding of a text file, such as "cp1252" or "gbk". It is required if detection is ambiguous.
        header: Whether the table has a header row. Without one, the columns are named "1", "2" and so on.
        delimiter: The character between the cells of a text file, or "tab".
        sheet: The name of the sheet of a workbook.
        decimal: The decimal mark, "." or ",".
        date_order: The order of the day, month and year in dates such as 01/02/03: "dmy", "mdy" or "ymd".
    """

    encoding: str | None
    header: bool | None
    delimiter: str | None
    sheet: str | None
    decimal: str | None
    date_order: str | None


class InputOptions(FileOptions, total=False):
    """The keywords for unlabeled data, in addition to `FileOptions`.

    Attributes:
        inputs: The input columns. The default is "text", "image", or all other columns.
        task: The task of all rows, for methods that use one. For generation, the name of the skill.
        task_column: The column that names each row's task.
    """

    inputs: ColumnNames
    task: str | int | None
    task_column: str | None


class PredictOptions(InputOptions, total=False):
    """The keywords for a prediction, in addition to `InputOptions`. `Learner.predictions` documents them."""

    unknown_rate: float
    min_confidence: float | None
    pool: int


class DataOptions(InputOptions, total=False):
    """The keywords for labeled data, in addition to `InputOptions`.

    Attributes:
        label: The label column, if it is not named "label".
        multi_label: Whether each row has any number of labels. It is needed only when the model is created.
        label_separator: What joins several labels in one cell. It implies `multi_label`. The default is that of the
            model's first file, or ";".
        target: A column name or values to predict as numbers, instead of labels.
        answer: A column name or texts to learn to generate, instead of labels.
        categories: Input columns to treat as categorical even if they look numeric.
        id_column: The column that identifies each row. It is not an input.
        weight: The column of each row's weight. It is not an input.
    """

    label: str | None
    multi_label: bool | None
    label_separator: str | None
    target: str | Values
    answer: str | Values
    categories: ColumnNames
    id_column: str | None
    weight: str | None
