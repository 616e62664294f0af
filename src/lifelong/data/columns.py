"""Parsing of table columns into numbers and words, with one format per column and file."""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from lifelong.data.cells import get_cell_text, get_distinct_texts, has_numeric_type, is_missing, parse_value
from lifelong.data.dates import MINUTES_UNIT, Date, are_minutes
from lifelong.data.evidence import FileEvidence
from lifelong.data.quantities import MAGNITUDE_UNIT, MAGNITUDES, Quantity, get_conversion, normalize_unit
from lifelong.data.schema import ColumnFormat
from lifelong.data.source import Column, NumericString, normalize_name
from lifelong.errors import DataError

_MIN_GROUPED_COUNT = 8  # numbers like 2,065 beside integers that prove a thousands separator
_MIN_LETTER_UNIT_COUNT = 10  # distinct values like "21g" that make the letter a unit, unlike "3G" and "4G"
_MAX_UNIT_COUNT = 8


def create_default_format() -> ColumnFormat:
    """Return the format of a column about which nothing is known."""
    return ColumnFormat(decimal_mark=None, date_format=None, delimiter=None, unit=None, has_words=False)


@dataclass
class ColumnParser:
    """Parses one column of one file. The file's own evidence takes precedence over `first_format`."""

    column: str
    evidence: FileEvidence
    first_format: ColumnFormat = field(default_factory=create_default_format)
    _date_orders: dict[str, str | None] = field(default_factory=dict, init=False)  # by separator

    min_value_fraction = 0.5  # of a column's cells, for it to count as numeric

    @property
    def location(self) -> str:
        """The prefix of error messages."""
        return f'{self.evidence.source.name}, column "{self.column}"'

    @cached_property
    def decimal_mark(self) -> str | None:
        """The column's decimal mark, or None if it is ambiguous."""
        if self.evidence.decimal_mark:
            return self.evidence.decimal_mark
        scanner, first_mark = self.evidence.marks, self.first_format["decimal_mark"]
        evidence = scanner.scan_column(self.column)
        if evidence.value_fraction < self.min_value_fraction:
            return scanner.consensus or first_mark or "."
        if mark := evidence.winner or scanner.consensus:
            return mark
        if len(evidence.ambiguous_counts) != 1:
            return first_mark
        ((separator, count),), delimiter = evidence.ambiguous_counts.items(), self.evidence.source.delimiter
        is_grouped = evidence.has_integers and count >= _MIN_GROUPED_COUNT
        # Spreadsheets separate cells by semicolons where the decimal mark is a comma.
        if separator == ",":
            if is_grouped:
                return "."
            if delimiter == ";":
                return None if evidence.has_integers and first_mark != "," else ","
            return first_mark if delimiter != "," or first_mark != "," or self._has_first_delimiter else None
        if "delimiter" not in self.first_format:  # a model from format 1 learned such cells as decimals
            return first_mark or "."
        if delimiter == ";":
            if is_grouped or first_mark == ",":
                return ","
            return first_mark if self._has_first_delimiter else None
        if first_mark and (delimiter != "," or self._has_first_delimiter):
            return None if is_grouped and first_mark == "." else first_mark
        return None if is_grouped else "."

    @cached_property
    def _is_numeric(self) -> bool:
        has_words = self.first_format.get("has_words")
        return not has_words and self.evidence.marks.scan_column(self.column).value_fraction >= 0.9

    @property
    def _has_first_delimiter(self) -> bool:
        return self.first_format.get("delimiter", self.evidence.source.delimiter) == self.evidence.source.delimiter

    def _decide_date_order(self, separator: str) -> str | None:
        if self.evidence.date_order:
            return self.evidence.date_order
        first_format = self.first_format["date_format"] or ""
        first_order = first_format[1::3].lower() if first_format[2:3] == separator else None
        evidence = self.evidence.orders.scan_column(self.column)
        if order := evidence.winner:
            days, year_first_days = evidence.days_by_order[order], evidence.days_by_order.get("ymd", set())
            if len(year_first_days) < len(days) or order in ("ymd", first_order):
                return order
            # "24-01-31" is valid day first too, but then a few months of dates spread over decades.
            is_spread = len(days) > 2 and max(days) - min(days) > 10 * (max(year_first_days) - min(year_first_days))
            return first_order if first_order == "ymd" else None if is_spread else order
        if order := self.evidence.orders.consensus:
            return order
        if first_order in evidence.days_by_order:
            return first_order
        # Month-first dates have no points, and year-first locales do not separate cells by semicolons.
        is_year_last = "ymd" not in evidence.days_by_order or self.evidence.source.delimiter == ";"
        return "dmy" if separator == "." and is_year_last else None

    def _resolve_date(self, text: str, date: Date) -> float | None:
        if "" in date.values:
            is_minutes = date.duration_field_count == 2 and self.first_format.get("unit") == MINUTES_UNIT
            return date.values[""] / 60 if is_minutes else date.values[""]
        if date.separator not in self._date_orders:
            self._date_orders[date.separator] = self._decide_date_order(date.separator)
        if order := self._date_orders[date.separator]:
            return date.values.get(order)
        if len(values := {value for order, value in date.values.items() if order != "ymd"}) == 1 and (
            "ymd" not in date.values or not self.evidence.orders.scan_column(self.column).votes
        ):
            return values.pop()
        if self.evidence.orders.scan_column(self.column).value_fraction < self.min_value_fraction:
            return None
        raise DataError(
            f'{self.location}: the date "{text}" is ambiguous, because the day or the month could be first. Pass '
            '`date_order="dmy"`, "mdy" or "ymd" or, if these are not dates, list the column in `categories`.'
        )

    def _resolve_quantity(self, text: str, quantity: Quantity) -> float | None:
        unit = self.first_format.get("unit")
        conversion = get_conversion(quantity.unit, unit) if quantity.unit and unit and unit != MINUTES_UNIT else None
        if quantity.unit and not conversion:
            return None
        mark, value = next(iter(quantity.values.items()))
        if quantity.separator:
            if not self.decimal_mark:
                raise DataError(
                    f'{self.location}: the "{quantity.separator}" in "{text}" could be a thousands separator or a '
                    'decimal mark. Pass `decimal="."` or `decimal=","`.'
                )
            value = quantity.values[self.decimal_mark]
        elif len(quantity.values) == 1 and mark != self.decimal_mark and self._is_numeric:
            raise DataError(
                f'{self.location}: "{text}" does not have the decimal mark "{self.decimal_mark}" of the column. '
                "Use one decimal mark in a column or, if these are not numbers, list it in `categories`."
            )
        return value * conversion[0] + conversion[1] if conversion else value

    def _parse_text(self, text: str) -> float | str:
        """Return the number in the stripped `text`, NaN for a missing value, or else the normalized word."""
        has_words = self.first_format.get("has_words", False)
        if is_missing(text, has_words):
            return math.nan
        if "." not in text or self.decimal_mark == ".":
            with suppress(ValueError):
                if math.isfinite(number := float(text)) or not has_words:
                    return number
        match parse_value(text):
            case Quantity() as quantity:
                value = self._resolve_quantity(text, quantity)
            case Date() as date:
                value = self._resolve_date(text, date)
            case _:
                value = None
        return normalize_name(text) if value is None or (has_words and math.isinf(value)) else value

    def _parse_plain_numbers(self, cells: Column) -> np.ndarray | None:
        """Return the numbers if `float` reads every cell correctly, which is the common and fast case."""
        if isinstance(cells, np.ndarray):
            return cells.astype(np.float64) if cells.ndim == 1 else None
        cell_types = set(map(type, cells))
        if not all(issubclass(cell_type, str | int | float | np.number) for cell_type in cell_types - {type(None)}):
            return None
        try:
            numbers = np.array(cells, np.float64)
        except (ValueError, OverflowError):
            return None
        if bool in cell_types:
            return None
        if not any(issubclass(cell_type, str) for cell_type in cell_types - {NumericString}):
            return numbers
        has_points = cell_types != {str} or "." in "".join(cells)
        return numbers if np.isfinite(numbers).all() and not (has_points and self.decimal_mark != ".") else None

    def parse_cells(self, cells: Column) -> tuple[np.ndarray, np.ndarray | None]:
        """Split `cells` into numbers and words, a word being the normalized text of a non-numeric cell.

        Returns float64 numbers (NaN for a word or a missing value), and words ("" elsewhere) or None if there are none.
        """
        if (numbers := self._parse_plain_numbers(cells)) is not None:
            return numbers, None
        keys = cells if set(map(type, cells)) == {str} else list(map(_convert_typed_cell, cells))
        parsed = {key: self._parse_text(key.strip()) if isinstance(key, str) else key for key in dict.fromkeys(keys)}
        numbers_by_key = {key: math.nan if isinstance(value, str) else value for key, value in parsed.items()}
        numbers = np.array(list(map(numbers_by_key.__getitem__, keys)), np.float64)
        if not any(isinstance(value, str) for value in parsed.values()):
            return numbers, None
        words_by_key = {key: value if isinstance(value, str) else "" for key, value in parsed.items()}
        return numbers, np.array(list(map(words_by_key.__getitem__, keys)), object)

    def infer_format(self, sample: Column) -> tuple[np.ndarray, np.ndarray | None]:
        """Set `first_format` from the column of a model's first file. Returns the parsed `sample`."""
        self.first_format["delimiter"] = self.evidence.source.delimiter
        numbers, words = self._parse_plain_numbers(sample), None
        if numbers is None:
            values = list(map(_parse_any_value, get_distinct_texts(sample)))
            unit = self.first_format["unit"] = _infer_unit(values)
            has_other_units = not unit and any(isinstance(value, Quantity) and value.unit for value in values)
            self.first_format["has_words"] = not values or None in values or has_other_units
            numbers, words = self.parse_cells(sample)
        self.first_format["decimal_mark"] = self.__dict__.get("decimal_mark")
        for separator, order in self._date_orders.items():
            self.first_format["date_format"] = order and separator.join(f"%{letter}" for letter in order)
        return numbers, words


def _parse_any_value(text: str) -> Quantity | Date | None:
    try:
        return Quantity({".": float(text)}, "", "")
    except ValueError:
        return parse_value(text)


def _convert_typed_cell(cell: object) -> float | str:
    """Return a typed number as a float, and any other cell as text."""
    if not has_numeric_type(cell):
        return get_cell_text(cell)
    try:
        return float(cell)  # type: ignore[arg-type]
    except (OverflowError, TypeError, ValueError):
        return math.inf


def _infer_unit(values: list[Quantity | Date | None]) -> str | None:
    """Return the most frequent unit of the distinct `values` of a column, if all others can be converted to it."""
    if are_minutes([value for value in values if isinstance(value, Date)]):
        return MINUTES_UNIT
    quantities = [value for value in values if isinstance(value, Quantity)]
    units = Counter(quantity.unit for quantity in quantities if quantity.unit)
    if not 0 < len(units) <= _MAX_UNIT_COUNT or 2 * len(quantities) < len(values) or 10 * units.total() < len(values):
        return None
    has_bare_numbers = units.total() < len(quantities)
    are_letters = all(len(unit) == 1 and unit.isalpha() for unit in units)  # also codes, such as "3G" or "12A"
    if are_letters and units.total() < _MIN_LETTER_UNIT_COUNT:
        return None
    if {unit.strip() for unit in units} <= MAGNITUDES.keys() and (has_bare_numbers or len(units) > 1):
        return MAGNITUDE_UNIT
    if are_letters and has_bare_numbers:
        return None
    target_unit = normalize_unit(min(units, key=lambda unit: (-units[unit], unit)))
    return target_unit if all(get_conversion(unit, target_unit) for unit in units) else None
