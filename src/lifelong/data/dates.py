"""Dates, times and durations, parsed to spreadsheet serial numbers, which count days."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cache, lru_cache
from typing import NamedTuple

DATE_ORDERS = ("dmy", "mdy", "ymd")
MINUTES_UNIT = "m:ss"
"""The unit of a column of durations in which two fields are minutes and seconds."""

_UNIX_EPOCH_SERIAL = 25569  # 1970-01-01, so that a date cell has the same value with or without its formatting
_SECONDS_PER_DAY = 86400
_MONTH_LOCALES = ("tr", "ru", "cs", "pl", "sv", "da", "nl", "pt", "it", "es", "fr", "de", "en")  # the last one wins

_YEAR = r"(?P<year>(?:1[5-9]|2[01])\d\d)"
_ISO_PATTERN = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]|$)")
_NUMERIC_PATTERN = re.compile(r"(\d{4}|\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d?)\.?")
_YEAR_FIRST_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"{_YEAR}[-/M](?P<month>\d\d?)",
        rf"(?P<month>\d\d?)[-/]{_YEAR}",
        rf"{_YEAR}[-/ ]?Q(?P<quarter>[1-4])",
        rf"Q(?P<quarter>[1-4])[-/ ]?{_YEAR}",
        rf"{_YEAR}-?W(?P<week>\d\d)",
        rf"{_YEAR} ?[年년] ?(?P<month>\d\d?) ?[月월](?: ?(?P<day>\d\d?) ?[日일])?",
    )
]
_DURATION_PATTERN = re.compile(r"(?:(-?\d{1,6}) days?,? \+?)?(-?)(\d{1,5}):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?")
_TIME_PATTERN = re.compile(
    r"(?:,? at |,? |T|^)(?P<time>\d\d?(?::\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[ap]\.?m\b\.?)?| ?[ap]\.?m\b\.?))"
    r"(?: ?(?:Z|UTC|GMT))?(?P<offset> ?[-+]\d\d(?::?\d\d)?)?(?: (?-i:[A-Z]{1,3}T)\b)?",
    re.IGNORECASE,
)
_WEEKDAY_PATTERN = re.compile(r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6}\.?,? ", re.IGNORECASE)
_TOKEN_PATTERN = re.compile(r"(\d+)(?:st|nd|rd|th|er)?|([^\W\d_]+)|[^-/., ]")


class Date(NamedTuple):
    """A date whose field order is not decided yet."""

    values: dict[str, float]  # by each order that gives a valid date, or by "" if the text determines the date
    separator: str = ""
    duration_field_count: int = 0  # 2 for "7:07", and 3 for "1:07:07"


def convert_datetime(value: datetime) -> float:
    """Return the serial number of `value`, which is in UTC if it has no time zone."""
    return value.replace(tzinfo=value.tzinfo or UTC).timestamp() / _SECONDS_PER_DAY + _UNIX_EPOCH_SERIAL


@cache
def _load_months(locales: tuple[str, ...]) -> dict[str, int]:
    from babel.dates import get_month_names

    return {
        name.casefold().rstrip("."): number
        for locale in locales
        for context in ("format", "stand-alone")
        for width in ("abbreviated", "wide")
        for number, name in get_month_names(width, context, locale).items()
    } | {"sept": 9, "mär": 3, "mrz": 3}


def _create_day(year: str, month: str | int, day: str | int) -> datetime:
    """Raise `ValueError` for an invalid date. Two-digit years are 1969 to 2068, as for `strptime`."""
    if len(year) not in (2, 4):
        raise ValueError(year)
    century = 0 if len(year) == 4 else 1900 if int(year) >= 69 else 2000
    return datetime(century + int(year), int(month), int(day))


def _parse_named_month(text: str) -> datetime:
    """Parse a date with a month name, such as "31 Jan 24", "January 31st, 2024" or "Mar-07"."""
    tokens = [token for token in _TOKEN_PATTERN.findall(text.casefold()) if token[1] not in ("of", "de")]
    numbers, words = ([token[index] for token in tokens if token[index]] for index in (0, 1))
    # "Mar 07" is a day, but "Mar-07" is how a spreadsheet displays a month.
    has_year = len(numbers) == 2 or (len(numbers) == 1 and (len(numbers[0]) == 4 or text[-3:-2] == "-"))
    if len(words) != 1 or len(words[0]) < 3 or len(tokens) != len(numbers) + 1 or not has_year:
        raise ValueError(text)
    month = _load_months(("en",)).get(words[0]) or _load_months(_MONTH_LOCALES).get(words[0], 0)
    year, *day = numbers if len(numbers[0]) == 4 else numbers[::-1]
    return _create_day(year, month, day[0] if day else 1)


@lru_cache(1 << 14)
def _parse_day(text: str) -> tuple[dict[str, datetime], str]:
    """Return the readings of a date without a time by field order, and the separator of its numeric fields."""
    days = {}
    if weekday := _WEEKDAY_PATTERN.match(text):
        text = text[weekday.end() :]
    if match := _NUMERIC_PATTERN.fullmatch(text):
        first, separator, second, third = match.groups()
        fields = {"dmy": (third, second, first), "mdy": (third, first, second), "ymd": (first, second, third)}
        for order, (year, month, day) in ({"": fields["ymd"]} if len(first) == 4 else fields).items():
            with suppress(ValueError):
                days[order] = _create_day(year, month, day)
        return days, separator
    with suppress(ValueError):
        if match := next(filter(None, (pattern.fullmatch(text) for pattern in _YEAR_FIRST_PATTERNS)), None):
            parts = {name: int(value) for name, value in match.groupdict().items() if value}
            if "week" in parts:
                days[""] = datetime.fromisocalendar(parts["year"], parts["week"], 1)
            else:
                month_number = parts["month"] if "month" in parts else 3 * parts["quarter"] - 2
                days[""] = datetime(parts["year"], month_number, parts.get("day", 1))
        else:
            days[""] = _parse_named_month(text)
    return days, ""


@lru_cache(1 << 14)
def _parse_time(time: str, offset: str) -> timedelta:
    """Return the time since midnight in UTC. Raises `ValueError` for an invalid time."""
    midnight = datetime(2000, 1, 1, tzinfo=UTC)
    try:
        parsed = datetime.fromisoformat(f"2000-01-01 {time.zfill(8) if time.count(':') == 2 else time}{offset}")
    except ValueError:
        from dateutil.parser import parse

        parsed = parse(f"{time} {offset}", default=midnight)
    return parsed.replace(tzinfo=parsed.tzinfo or UTC) - midnight


def are_minutes(dates: list[Date]) -> bool:
    """Return whether `dates` are durations that omit zero hours, as "59:10" does beside "1:02:03"."""
    if {date.duration_field_count for date in dates} != {2, 3}:
        return False
    short, long = ([24 * abs(date.values[""]) for date in dates if date.duration_field_count == n] for n in (2, 3))
    return 24 <= max(short) < 60 and min(long) >= 1


def parse_date(text: str) -> Date | None:
    """Parse `text`, which must be short and single-spaced. Returns None if it is not a date, time or duration.

    >>> parse_date("Jan 31, 2024 6:00 PM").values, parse_date("01/02/2024").values
    ({'': 45322.75}, {'dmy': 45323.0, 'mdy': 45293.0})
    """
    if _ISO_PATTERN.match(text):
        with suppress(ValueError):
            return Date({"": convert_datetime(datetime.fromisoformat(text))})
    if match := _DURATION_PATTERN.fullmatch(text):
        day_count, sign, hours, minutes, seconds = match.groups("0")
        total_seconds = int(hours) * 3600 + int(minutes) * 60 + float(seconds.replace(",", "."))
        value = int(day_count) + (-1 if sign else 1) * total_seconds / _SECONDS_PER_DAY
        return Date({"": value}, duration_field_count=0 if match[1] else text.count(":") + 1)
    try:
        time = timedelta()
        if match := _TIME_PATTERN.search(text):
            time = _parse_time(match["time"], (match["offset"] or "").strip())
            if not (text := f"{text[: match.start()]}{text[match.end() :]}".strip()):
                return Date({"": time.total_seconds() / _SECONDS_PER_DAY})
        days, separator = _parse_day(text)
        values = {order: convert_datetime(day + time) for order, day in days.items()}
    except (ValueError, OverflowError):
        return None
    return Date(values, separator) if values else None
