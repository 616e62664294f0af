"""Parsing of labels. Labels that differ only invisibly, or are equal numbers, are one label."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from decimal import Decimal
from functools import cached_property

import numpy as np

from lifelong.data.cells import ERROR_VALUES, get_cell_text, is_missing
from lifelong.data.rows import Label
from lifelong.data.source import normalize_name, validate_name
from lifelong.errors import DataError

MULTI_LABEL_HINT = "For a flat list of labels in each row, create the model with `multi_label=True`."
MINOR_DIFFERENCES = "case, whitespace, type or final punctuation"  # those that `simplify_label` removes

# Not "007" or "1e3", which are codes.
_NUMBER_PATTERN = re.compile(r"[-+]?(?:0|[1-9][0-9]{0,29})(?:\.[0-9]{1,30}(?:[eE][-+]?[0-9]{1,2})?|,[0-9]{1,2})?")
_TRAILING_PUNCTUATION = " .,;:!?。、،؟।"


def parse_label(cell: object) -> Label | None:
    """Return the label in `cell` as a Python value, or None if it is missing."""
    value = cell.tolist() if hasattr(cell, "tolist") else cell
    if isinstance(value, list | tuple | dict | set):
        raise DataError(f"Each row must have a single label, got {str(value)[:60]}. {MULTI_LABEL_HINT}")
    text = get_cell_text(value)
    if not text.replace("\0", " ").strip() or text in ERROR_VALUES:
        return None
    return value if isinstance(value, int | float) else validate_name(text, "label")


def _parse_number(text: str) -> Decimal | None:
    """Return the exact value of a label that is a plain number."""
    return Decimal(text.replace(",", ".")) if _NUMBER_PATTERN.fullmatch(text) else None


def parse_identifier(cell: object) -> str:
    """Return the text of a row identifier, which is the same for 7, "7" and 7.0, or "" if it is missing."""
    text = get_cell_text(cell).strip()
    if is_missing(text, has_words=True):
        return ""
    return text[:-2] if text.endswith(".0") and text[:-2].lstrip("-").isdecimal() else text


def normalize_label(label: Label) -> str:
    """Return a key that is equal for labels that differ only in case, whitespace or the spelling of a number.

    >>> normalize_label("1.0") == normalize_label(1), normalize_label("007") == normalize_label("7")
    (True, False)
    """
    text = normalize_name(_strip_label(str(label)))
    if (number := _parse_number(text)) is None:
        return text
    digits = f"{number or Decimal(0):f}"  # without the sign of -0
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


def simplify_label(label: Label) -> str:
    """Normalize as `normalize_label` does, and remove the punctuation that can end a sentence.

    >>> simplify_label("Refund."), simplify_label("C#"), simplify_label("?")
    ('refund', 'c#', '?')
    """
    text = normalize_label(label)
    return normalize_label(text.rstrip(_TRAILING_PUNCTUATION) or text)


def _strip_label(text: str) -> str:
    """Remove the differences that are invisible: surrounding whitespace and padding, and the Unicode form."""
    return unicodedata.normalize("NFC", text.replace("\0", " ").strip())


class LabelParser:
    """Parses a label column. Where it and `known_labels` hold only numbers, 1.0 takes the first spelling of 1."""

    def __init__(self, known_labels: Iterable[Label], iter_cells: Callable[[], Iterable[object]]) -> None:
        self._known_labels, self._iter_cells = {str(label): label for label in known_labels}, iter_cells
        self._spellings = dict(self._known_labels)

    @cached_property
    def _labels_by_number(self) -> dict[Decimal | None, Label]:
        return {_parse_number(text): label for text, label in reversed(self._known_labels.items())}

    @cached_property
    def _numbers(self) -> dict[str, Decimal] | None:
        """The value of each label in the column, or None if any label here or in the model is not a number."""
        if any(_parse_number(text) is None for text in self._known_labels):
            return None
        numbers = {}
        for label in map(parse_label, self._iter_cells()):
            if label is not None and str(label) not in numbers:
                if (number := _parse_number(_strip_label(str(label)))) is None:
                    return None
                numbers[str(label)] = number
        return numbers

    @cached_property
    def _is_respelled(self) -> bool:
        """Whether the column is known labels in another spelling. Otherwise, 1.10 beside 1.1 may be a version."""
        numbers, known_numbers = self._numbers or {}, set(map(_parse_number, self._known_labels))
        return 1 < len(numbers) == len(set(numbers.values()) & known_numbers)

    @cached_property
    def _labels_by_stripped_text(self) -> dict[str, Label]:
        return {_strip_label(text): label for text, label in reversed(self._known_labels.items())}

    def _respell_label(self, label: Label) -> Label:
        if isinstance(label, str):
            label = self._labels_by_stripped_text.get(_strip_label(label), _strip_label(label))
            if str(label) in self._known_labels:
                return label
        if (number := _parse_number(str(label))) is None:
            return label
        first_label = self._labels_by_number.setdefault(number, label)
        if str(first_label) == str(label) or self._numbers is None:
            return label
        return first_label if number == number.to_integral_value() or self._is_respelled else label

    def parse_cells(self, cells: Iterable[object]) -> list[Label | None]:
        """Return the label of each cell, or None where it is missing."""
        if isinstance(cells, np.ndarray) and cells.ndim == 1 and cells.dtype.kind in "iu":
            cells = cells.tolist()
        if isinstance(cells, list) and set(map(type, cells)) == {int}:  # each distinct value is parsed once
            distinct_cells = dict.fromkeys(cells)
            return list(map(dict(zip(distinct_cells, self._parse_each(distinct_cells), strict=True)).get, cells))
        return self._parse_each(cells)

    def _parse_each(self, cells: Iterable[object]) -> list[Label | None]:
        labels: list[Label | None] = []
        for cell in cells:
            if type(cell) is str and (label := self._spellings.get(cell)) is not None and type(label) is str:
                labels.append(label)
            elif (label := parse_label(cell)) is None:
                labels.append(None)
            else:
                if (text := str(label)) not in self._spellings:
                    self._spellings[text] = self._respell_label(label)
                labels.append(label if str(self._spellings[text]) == text else self._spellings[text])
        return labels
