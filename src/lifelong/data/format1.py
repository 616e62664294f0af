"""The cell grammar of format 1, for the category columns of models that were saved in it.

Such a model learned "21 kg" or "7:07" as a word, and "NA" as a missing value, so its features depend on this grammar.
"""

import math
import re
from contextlib import suppress
from datetime import datetime
from functools import cached_property

from lifelong.data.cells import get_distinct_texts
from lifelong.data.columns import ColumnParser
from lifelong.data.dates import convert_datetime
from lifelong.data.source import normalize_name
from lifelong.errors import DataError

_MAX_VALUE_LENGTH = 400
_MISSING_VALUES = {"", "na", "n/a", "#n/a", "nan", "null", "none", "nat", "<na>", "?", "-", "–", "—", "."}
_UNIT_PATTERN = re.compile(r"^(-?) ?[$€£¥] ?| ?[$€£¥%]$")
_NUMBER_PATTERNS = {
    mark: re.compile(rf"[-+]?([1-9]\d{{0,2}}([{thousands} '’]\d{{3}})+|\d*)([{mark}]\d*)?([eE][-+]?\d+)?")
    for mark, thousands in ((".", ","), (",", "."))
}
_DATE_PATTERN = re.compile(r"\w+[-/. ]\w+[-/., ]+\d{2}")
_DATE_FORMATS = [
    separator.join([*day_and_month, year])
    for separator in "/.-"
    for year in ("%Y", "%y")
    for day_and_month in (("%d", "%m"), ("%m", "%d"))
]
_DATE_FORMATS += ["%Y/%m/%d", "%Y.%m.%d", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%d-%b-%Y", "%d-%b-%y"]
_TIME_FORMATS = ("%H:%M", "%H:%M:%S", "%I:%M %p", "%I:%M:%S %p")


def _parse_number(text: str, decimal_mark: str) -> float | None:
    is_negative = text.startswith("(") and text.endswith(")")
    stripped = _UNIT_PATTERN.sub(r"\1", (text[1:-1] if is_negative else text).replace("−", "-"))
    if len(stripped) <= _MAX_VALUE_LENGTH and _NUMBER_PATTERNS[decimal_mark].fullmatch(stripped):
        with suppress(ValueError):
            value = float(re.sub(rf"[^-+\deE{decimal_mark}]", "", stripped).replace(",", "."))
            return value * (-1 if is_negative else 1) / (100 if text.endswith("%") else 1)
    return None


def _parse_date(text: str, date_format: str | None) -> float | None:
    """Parse `text` to a serial number of days. If `date_format` is None, expect ISO 8601."""
    if len(text) <= _MAX_VALUE_LENGTH and _DATE_PATTERN.match(text):
        formats = [f"{date_format} {time}" for time in _TIME_FORMATS] if ":" in text else [date_format]
        for full_format in formats if date_format else [None]:
            with suppress(ValueError):
                parsed = datetime.strptime(text, full_format) if full_format else datetime.fromisoformat(text)
                return convert_datetime(parsed)
    return None


class Format1ColumnParser(ColumnParser):
    """Parses a category column as format 1 did."""

    min_value_fraction = 0.9

    @cached_property
    def _date_format(self) -> str | None:
        """The format that parses the most cells of the first chunk, preferring the model's in a tie."""
        texts = get_distinct_texts(next(self.evidence.source.iter_chunks())[self.column])
        dates = [text for text in texts if _DATE_PATTERN.match(text) and _parse_date(text, None) is None]
        candidates = [name for name in _DATE_FORMATS if any(_parse_date(text, name) for text in dates[:10])]
        if order := self.evidence.date_order:
            candidates = [name for name in candidates if name[1::3].lower() == order] or candidates
        parsed = {name: tuple(_parse_date(text, name) for text in dates) for name in candidates}
        min_failure_count = min((days.count(None) for days in parsed.values()), default=0)
        best_formats = [name for name in candidates if parsed[name].count(None) == min_failure_count]
        if self.first_format["date_format"] in best_formats or not best_formats:
            return self.first_format["date_format"]
        if len({parsed[name] for name in best_formats}) > 1:
            raise DataError(f"{self.location}: the day or the month could be first in its dates. Pass `date_order`.")
        return best_formats[0]

    def _parse_text(self, text: str) -> float | str:
        if text.casefold() in _MISSING_VALUES:
            return math.nan
        word = normalize_name(text)
        mark = self.decimal_mark if "." in word or "," in word else "."
        value = _parse_number(word, mark or ".")
        if value is not None and mark is None:
            return super()._parse_text(text)  # raises if the number is ambiguous
        if value is None and _DATE_PATTERN.match(text):
            value = _parse_date(text, None) or _parse_date(text, self._date_format)
        if value is None and word.removeprefix("-" if word.startswith("-") else "+") in ("inf", "infinity"):
            return float(word)
        return word if value is None else value
