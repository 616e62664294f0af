"""The meaning of a single cell: a missing value, a number, a date or a word."""

import unicodedata
from collections.abc import Iterable
from decimal import Decimal

import numpy as np

from lifelong.data.dates import Date, parse_date
from lifelong.data.quantities import Quantity, parse_quantity
from lifelong.data.source import Column, NumericString, normalize_name

ERROR_VALUES = frozenset(
    [
        *("#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!", "#SPILL!", "#CALC!", "#ERROR!"),
        *("#FIELD!", "#BLOCKED!", "#CONNECT!", "#BUSY!", "#UNKNOWN!", "#PYTHON!", "#GETTING_DATA"),
        *("#NV", "#WERT!", "#BEZUG!", "#ZAHL!", "#VALEUR!", "#NOM?", "#NOMBRE!", "#N/D", "#VALOR!", "#VALORE!"),
        *("#¡DIV/0!", "#¡VALOR!", "#¡REF!", "#¡NUM!", "#¿NOMBRE?", "#NOME?", "#RIF!", "#N/B", "#WAARDE!", "#DEEL/0!"),
        *("#ДЕЛ/0!", "#Н/Д", "#ЗНАЧ!", "#ИМЯ?", "#ССЫЛКА!", "#ЧИСЛО!"),
        *(f"Err:{code}" for code in range(501, 541)),
        *("#" * length for length in range(5, 31)),
    ]
)
"""What a spreadsheet writes for a formula that failed, or for a number that is wider than its column."""

_NULL_VALUES = ERROR_VALUES | {"", "N/A", "n/a", "#n/a", "NaN", "nan", "NULL", "null", "NaT", "<NA>", "\\N"}
_MISSING_NUMBERS = {
    "unknown",
    "missing",
    "na",
    "n/a",
    "n.a.",
    "nan",
    "null",
    "none",
    "nat",
    "<na>",
    "?",
    "-",
    "--",
    "–",
    "—",
    ".",
    "..",
}
_MAX_VALUE_LENGTH = 80  # bounds the time of every pattern for numbers and dates


def get_cell_text(cell: object) -> str:
    """Return `cell` as text, or "" for None and NaN."""
    if isinstance(cell, str | np.ndarray):
        return str(cell)
    return "" if cell is None or cell != cell else str(cell)


def is_missing(text: str, has_words: bool = False) -> bool:
    """Return whether the stripped `text` marks a missing value. Among words, "NA", "None" and "-" are words too."""
    return text in _NULL_VALUES or (not has_words and text.casefold() in _MISSING_NUMBERS)


def get_distinct_texts(cells: Iterable[object]) -> list[str]:
    """Return the distinct stripped texts of `cells` in order of appearance, excluding missing values."""
    return [text for text in dict.fromkeys(get_cell_text(cell).strip() for cell in cells) if not is_missing(text)]


def has_numeric_type(cell: object) -> bool:
    """Return whether `cell` comes from a typed source, so that no locale applies to it."""
    return isinstance(cell, NumericString | int | float | np.number | Decimal) and not isinstance(cell, bool)


def parse_value(text: str) -> Quantity | Date | None:
    """Return all readings of `text` as a number or a date, or None if it is a word."""
    if len(text) > _MAX_VALUE_LENGTH:
        return None
    text = " ".join(unicodedata.normalize("NFKC", text).split())
    quantity = parse_quantity(text)
    if (quantity and not quantity.unit) or not any(map(str.isdecimal, text)):
        return quantity
    return parse_date(text) or quantity


def parse_words(cells: Column) -> np.ndarray:
    """Return the normalized text of every cell, including cells that look like numbers or dates."""
    values = (int(cell) if isinstance(cell, float) and cell.is_integer() else cell for cell in cells)
    return np.array([normalize_name(get_cell_text(value)) for value in values], object)
