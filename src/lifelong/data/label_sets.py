"""Cells that hold several labels: lists, and names that are joined by a separator."""

import ast
import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, Self

from lifelong.data.cells import ERROR_VALUES, get_cell_text
from lifelong.data.labels import LabelParser
from lifelong.data.rows import Label
from lifelong.errors import DataError

DEFAULT_LABEL_SEPARATOR = ";"
_COMMON_SEPARATORS = ";|,"
_COMMA_NUMBER_PATTERN = re.compile(r"-?\d+,\d+")
_ITEM_PATTERN = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+"|-?\d++(?:\.\d*+)?""")
# JSON, or the text of a Python list, tuple, set or NumPy array, which is what pandas writes to a CSV file.
_LIST_PATTERN = re.compile(rf"[\[({{]\s*+(?:(?:{_ITEM_PATTERN.pattern})(?:[,\s]++|(?=.$)))*+[\])}}]")


class LabelSet(tuple[Label, ...]):
    """The distinct labels of one row, sorted by their text. Its own text identifies it, as a label's does.

    >>> str(LabelSet(["b", 7, "7"]))
    '["7", "b"]'
    """

    __slots__ = ()

    def __new__(cls, labels: Iterable[Label] = ()) -> Self:
        by_text = {str(label): label for label in labels}
        return super().__new__(cls, map(by_text.__getitem__, sorted(by_text)))

    def __str__(self) -> str:
        return json.dumps(list(map(str, self)), ensure_ascii=False)

    @classmethod
    def from_text(cls, text: str) -> Self:
        return cls(json.loads(text))


def flatten_labels(targets: list[Any]) -> list[Any]:
    """Return `targets` with each `LabelSet` replaced by its labels."""
    if LabelSet not in set(map(type, targets)):
        return targets
    return [label for target in targets for label in (target if isinstance(target, LabelSet) else [target])]


def replace_labels(targets: list[Any], replacements: Mapping[str, Label]) -> list[Any]:
    """Replace each label whose text is in `replacements`, also inside a `LabelSet`."""

    def replace_target(target: Any) -> Any:
        if isinstance(target, LabelSet):
            return LabelSet(map(replace_target, target))
        return None if target is None else replacements.get(str(target), target)

    return list(map(replace_target, targets)) if replacements else targets


def validate_label_names(labels: Iterable[object], separator: str) -> None:
    """Raise `DataError` for a label that could not be told from two labels in a joined cell."""
    for label in labels:
        if separator in str(label):
            raise DataError(
                f'The label "{str(label)[:60]}" contains the label separator "{separator}". Use another name, or '
                "create the model with another `label_separator`."
            )


def _parse_list_item(item: str) -> str:
    try:
        return json.loads(item) if item[0] == '"' else ast.literal_eval(item) if item[0] == "'" else item
    except (ValueError, SyntaxError):  # an invalid escape sequence
        return item[1:-1]


def parse_list_text(text: str) -> list[str] | None:
    """Return the items of a list that has been written as text, or None if `text` is not one.

    >>> parse_list_text("['a' 'b']"), parse_list_text('["a, b", 7]'), parse_list_text("[urgent]")
    (['a', 'b'], ['a, b', '7'], None)
    """
    return list(map(_parse_list_item, _ITEM_PATTERN.findall(text))) if _LIST_PATTERN.fullmatch(text) else None


def split_cell(cell: object, separator: str) -> list[object] | None:
    """Return the unparsed labels in `cell`, or None if it holds a spreadsheet's error value."""
    value = cell.tolist() if hasattr(cell, "tolist") else cell
    if isinstance(value, str):
        if (text := value.strip()) in ERROR_VALUES:
            return None
        items = parse_list_text(text)
        return list(text.split(separator) if items is None else items)
    if not isinstance(value, list | tuple | set | frozenset):
        return [value]
    if len(value) > 2 and all(item in (0, 1, "0", "1") for item in value):
        raise DataError(f"A label cell must list the names of its labels, got the indicators {str(value)[:60]}.")
    return list(value)


class LabelSetParser:
    """Parses a multi-label column. An empty cell is the empty set."""

    def __init__(
        self, known_labels: Iterable[Label], iter_cells: Callable[[], Iterable[object]], separator: str
    ) -> None:
        def iter_items() -> Iterator[object]:
            return (item for cell in iter_cells() for item in split_cell(cell, separator) or ())

        self._labels, self._separator = LabelParser(known_labels, iter_items), separator
        self.has_empty_cells = False  # unlike an empty list, such a cell may mean that a row is not labeled yet

    def parse_cells(self, cells: Iterable[object]) -> list[LabelSet | None]:
        """Return the labels of each cell, or None for a spreadsheet's error value."""
        rows = [split_cell(cell, self._separator) for cell in cells]
        self.has_empty_cells |= any(len(row) == 1 and not get_cell_text(row[0]) for row in rows if row)
        labels = iter(self._labels.parse_cells(item for row in rows for item in row or ()))
        return [
            None if row is None else LabelSet(label for label in islice(labels, len(row)) if label is not None)
            for row in rows
        ]


def _find_joined_text(new_texts: Collection[str], known_texts: Collection[str], separator: str) -> str | None:
    """Return a text whose parts recur as whole labels or, unlike the levels of a hierarchy, in other positions."""
    joined_candidates = (text for text in new_texts if separator in text and not _COMMA_NUMBER_PATTERN.fullmatch(text))
    parts_by_text = {text: [part.strip() for part in text.split(separator)] for text in joined_candidates}
    whole_texts, positions = {*new_texts, *known_texts}, defaultdict(set)
    for parts in parts_by_text.values():
        for position, part in enumerate(parts):
            positions[part].add(position)
    joined_texts = [
        text
        for text, parts in parts_by_text.items()
        if len(set(parts)) > 1 and all(part in whole_texts or len(positions[part]) > 1 for part in parts)
    ]
    return joined_texts[0] if joined_texts and 4 * len(joined_texts) >= len(parts_by_text) else None


def find_joined_labels(new_texts: Collection[str], known_texts: Collection[str]) -> tuple[str, str] | None:
    """Return a new label that evidently holds several labels, and their separator.

    >>> find_joined_labels(["card", "card|refund"], ["refund"]), find_joined_labels(["Food, Drink", "Food"], [])
    (('card|refund', '|'), None)
    """
    for text in new_texts:
        if len(parse_list_text(text) or ()) > 1 and text[0] == "[" and text[1] in "'\"":
            return text, DEFAULT_LABEL_SEPARATOR
    for separator in _COMMON_SEPARATORS:
        if joined_text := _find_joined_text(new_texts, known_texts, separator):
            return joined_text, separator
    return None
