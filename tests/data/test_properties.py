"""Seeded property-based tests of the parser. `scripts/fuzz_parser.py` checks the same properties for longer."""

from datetime import datetime

import pytest
from babel.dates import format_date
from babel.numbers import format_currency, format_decimal
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.data import properties
from tests.data.properties import FRAGMENTS, create_parser

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
cells = st.lists(st.sampled_from(FRAGMENTS), max_size=7).map("".join) | st.text(max_size=8)
columns = st.lists(cells, min_size=1, max_size=5)


@seeded
@given(columns)
def test_parse_cells_any_column_is_independent_of_chunking(column):
    properties.check_column(column)
    properties.check_labels(column)


@seeded
@given(st.lists(st.sampled_from([*FRAGMENTS, *'\n\n\n\t;,,"\r']), max_size=40), st.sampled_from(",;\t"))
def test_open_file_any_content_parses_or_raises_data_error(fragments, delimiter):
    properties.check_file(f"x{delimiter}label\n{''.join(fragments)}".encode())


@seeded
@example(["+\n\tx\t"], "a.tsv")
@given(st.lists(st.text("=+-@'\"\t\r\n ,;a1", max_size=5), min_size=1, max_size=4), st.sampled_from(["a.csv", "a.tsv"]))
def test_write_file_any_text_is_inert_and_reads_back(tmp_path_factory, column, name):
    properties.check_output_round_trip(column, tmp_path_factory.getbasetemp() / name)


@seeded
@given(
    st.lists(st.integers(-(10**9), 10**9), min_size=1, max_size=5),
    st.sampled_from(["en_US", "de_DE", "fr_FR", "de_CH", "en_IN", "pt_BR", "sv_SE", "nl_NL", "pl_PL"]),
    st.sampled_from([None, "EUR", "USD", "INR", "BRL", "CHF"]),
)
def test_parse_cells_amounts_in_any_locale_returns_their_values(cents, locale, currency):
    values = [value / 100 for value in cents]
    column = [
        format_currency(value, currency, locale=locale) if currency else format_decimal(value, "#,##0.00", locale)
        for value in values
    ]
    numbers, words = create_parser(column).infer_format(column)
    assert (numbers.tolist(), words) == (values, None)


@seeded
@given(
    st.dates(datetime(1970, 1, 1).date(), datetime(2060, 1, 1).date()),
    st.sampled_from(["en_US", "en_GB", "de_DE", "fr_FR", "es_ES", "it_IT", "nl_NL", "ja_JP", "ko_KR", "pl_PL"]),
    st.sampled_from(["medium", "long"]),
)
def test_parse_cells_date_in_any_locale_returns_its_serial_number(day, locale, width):
    column = [format_date(day, width, locale)]
    numbers, _ = create_parser(column, date_order="dmy").infer_format(column)
    assert numbers[0] == pytest.approx((day - datetime(1899, 12, 30).date()).days), column
