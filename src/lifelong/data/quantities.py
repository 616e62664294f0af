"""Numbers as people write them: with separators, a currency, a percent sign or a unit."""

import re
import unicodedata
from contextlib import suppress
from functools import cache, lru_cache
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from pint import UnitRegistry

MAGNITUDES = {"k": 1e3, "K": 1e3, "M": 1e6, "B": 1e9, "bn": 1e9}
MAGNITUDE_UNIT = "1"
"""The unit of a column of abbreviated counts, such as "1.2k" and "3M"."""

_QUANTITY_PATTERN = re.compile(
    r"(?P<sign>[-+]?) ?(?P<prefix>[A-Za-z]{2}\.|[^-+\d .,]{1,4})? ?(?P<inner_sign>[-+]?)"
    r"(?P<digits>[.,]?\d(?:[\d.,'’ ]*\d)?[.,]?(?:[eE][-+]?\d+)?)(?:(?<=[.,])-)?(?P<suffix>.*)"
)
_DIGITS_PATTERNS = {
    mark: re.compile(
        rf"(?:[1-9]\d{{0,2}}(?:[{separator} '’]\d{{3}})+|[1-9]\d?(?:{indian_group})+,\d{{3}}|\d*)"
        rf"(?:[{mark}]\d*)?(?:[eE][-+]?\d+)?"
    )
    for mark, separator, indian_group in ((".", ",", r",\d\d"), (",", ".", "(?!)"))
}
_DIGIT_TRANSLATIONS = {".": str.maketrans("", "", ", '’"), ",": str.maketrans(",", ".", ". '’")}
_UNIT_PATTERN = re.compile(r"""(?:[^\W\d_]|[°/"'$€£¥])[^\d,;:]{0,15}[23]?""")
_CURRENCY_ABBREVIATIONS = {"Rs", "Rs.", "Rp", "Rp.", "RM", "kr", "kr.", "Fr.", "zł", "Kč", "Ft"}


class Quantity(NamedTuple):
    """A number whose decimal mark is not decided yet."""

    values: dict[str, float]  # by each decimal mark that the digits are valid with
    unit: str  # with its leading space, if any; "" for a plain number, a percentage or an amount of money
    separator: str  # the only point or comma, if it could be a decimal mark or a thousands separator; otherwise ""


@cache
def _load_currency_codes() -> set[str]:
    from babel.numbers import list_currencies

    return list_currencies()


def _is_currency(text: str) -> bool:
    if not text or text in _CURRENCY_ABBREVIATIONS:
        return bool(text)
    if unicodedata.category(text[-1]) == "Sc":  # also "R$" and "US$"
        return len(text) == 1 or (len(text) <= 4 and text[:-1].isalpha())
    return len(text) == 3 and text.isupper() and text in _load_currency_codes()


def parse_quantity(text: str) -> Quantity | None:
    """Parse `text`, which must be short, in NFKC form and single-spaced. Returns None if it is not a number.

    >>> parse_quantity("(EUR 1.234,5)").values, parse_quantity("2,125 kg")
    ({',': -1234.5}, Quantity(values={'.': 2125.0, ',': 2.125}, unit=' kg', separator=','))
    """
    is_parenthesized = text.startswith("(") and text.endswith(")")  # accounting notation
    match = _QUANTITY_PATTERN.fullmatch((text[1:-1] if is_parenthesized else text).replace("−", "-"))
    if not match or (match["sign"] and match["inner_sign"]):
        return None
    prefix, digits, unit, sign = match["prefix"], match["digits"], match["suffix"], match["sign"] + match["inner_sign"]
    if prefix and prefix != "%" and not _is_currency(prefix):
        return None
    divisor = 100 if "%" in (prefix, unit.strip()) else 1
    if unit == "-" and not sign:  # accounting software writes the sign last
        sign, unit = "-", ""
    elif unit.strip() == "%" or _is_currency(unit.strip()):
        unit = ""
    elif unit and not _UNIT_PATTERN.fullmatch(unit.strip()):
        return None
    factor = -1 if (sign == "-") != is_parenthesized else 1
    values = {
        mark: factor * float(digits.translate(_DIGIT_TRANSLATIONS[mark])) / divisor
        for mark, pattern in _DIGITS_PATTERNS.items()
        if pattern.fullmatch(digits)
    }
    separator = "" if len(set(values.values())) < 2 else "," if "," in digits else "."
    return Quantity(values, unit, separator) if values else None


def normalize_unit(unit: str) -> str:
    """Remove the spaces, full stop and plural ending of `unit`."""
    unit = unit.strip().rstrip(".")
    return unit.removesuffix("s") if len(unit) > 2 and unit.isalpha() else unit


@cache
def _load_unit_registry() -> "UnitRegistry":
    from pint import UnitRegistry

    return UnitRegistry()


@lru_cache(256)
def get_conversion(unit: str, target_unit: str) -> tuple[float, float] | None:
    """Return the scale and offset that convert `unit` to the normalized `target_unit`, or None if there are none."""
    if target_unit == MAGNITUDE_UNIT:
        return (MAGNITUDES[unit.strip()], 0.0) if unit.strip() in MAGNITUDES else None
    unit = normalize_unit(unit)
    if unit.casefold() == target_unit.casefold():
        return 1.0, 0.0
    from pint import PintError

    registry = _load_unit_registry()
    for spellings in ((unit, target_unit), (unit.lower(), target_unit.lower())):
        # Only names are looked up, because Pint evaluates any other text as an expression.
        with suppress(PintError):
            source, target = (registry.Unit(registry.get_name(spelling)) for spelling in spellings)
            zero, one = (registry.convert(value, source, target) for value in (0.0, 1.0))
            if not source.dimensionless or "byte" in f"{source}":
                return float(one - zero), float(zero)
    return None
