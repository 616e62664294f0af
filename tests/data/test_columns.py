"""Parsing of numbers, dates and words, and the choice of a column's format."""

from datetime import date, datetime, time, timedelta

import numpy as np
import pytest

from lifelong import DataError
from lifelong.data.dataset import Dataset
from lifelong.data.opening import open_labeled
from tests.data.support import create_schema, create_table, parse_numbers, parse_rows, write_text

JANUARY_31, MARCH_2007 = 45_322, 39_142  # serial numbers, as a spreadsheet shows them


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["₹21", "₹1,23,456.50", "Rs. 7", "R$ 8", "-$5", "$-6", "($7)"], [21, 123_456.5, 7, 8, -5, -6, -7]),
        (["EUR 21.50", "21.5 CHF", "USD3", "4₩", "CHF 1'200.-"], [21.5, 21.5, 3, 4, 1200]),
        (["1.234,5", "21,- €", "1\u202f000", "12,5 %", "5-", "−3"], [1234.5, 21, 1000, 0.125, -5, -3]),
        (["21 kg", "3.5kg", "4 KG", "5", "2 kg", "500 g"], [21, 3.5, 4, 5, 2, 0.5]),
        (["1 year", "2 years", "3 years", "6 months"], [1, 2, 3, 0.5]),
        (["20 °C", "21 °C", "212 °F"], [20, 21, 100]),
        (["85 m²", "90 m2"], [85, 90]),
        (["1 star", "5 stars"], [1, 5]),
        ([*(f"{index}k" for index in range(1, 10)), "1.5M", "7"], [*range(1000, 10_000, 1000), 1.5e6, 7]),
        (["6:00", "18:00:00", "6:00 PM", "12:00 a.m.", "6pm", "36:00"], [0.25, 0.75, 0.75, 0, 0.75, 1.5]),
        (["45:00", "7:30", "1:30:00"], [1 / 32, 1 / 192, 1 / 16]),
        (["7:30", "18:00:00"], [5 / 16, 0.75]),
        ([time(6), timedelta(hours=36), "0 days 06:00:00"], [0.25, 1.5, 0.25]),
        (["2007-03", "03/2007", "2007M03", "Mar 2007", "Mar-07", "2007年3月", date(2007, 3, 1)], [MARCH_2007] * 7),
        (["2007-Q1", "Q1 2007", "2007-W01"], [MARCH_2007 - 59] * 3),
        (
            [
                "2024/1/31",
                "31 Jan 24",
                "January 31st, 2024",
                "Wed, 31 Jan 2024",
                "31 janv. 2024",
                "31 de enero de 2024",
            ],
            [JANUARY_31] * 6,
        ),
        (
            ["1/31/2024 6:00 PM", "2024-01-31 18:00 UTC", "Wed Jan 31 19:00:00 +0100 2024", datetime(2024, 1, 31, 18)],
            [JANUARY_31 + 0.75] * 4,
        ),
        (["01.02.2024"], [JANUARY_31 + 1]),
        (["99-01-31", "01-02-03"], [36_191, 36_925]),
    ],
    ids=lambda value: ascii(value[0]),
)
def test_parse_cells_formatted_values_returns_numbers(cells, expected):
    assert [row[0] for row in parse_numbers(create_table(cells))] == pytest.approx(expected)


@pytest.mark.parametrize("template", ["₹{}", "{} kg", "EUR {}.50", "7:{}", "20{}-03"])
def test_infer_schema_formatted_values_gives_number_column(template):
    assert (
        create_schema(create_table([template.format(10 + index % 25) for index in range(60)])).inputs["x"] == "number"
    )


@pytest.mark.parametrize(
    "cells",
    [["3G", "4G", "5G"], ["1st", "2nd", "4th"], ["12A", "12B"], ["A12", "B7"], ["10-20", "30-40"], ["1 kg", "1 ml"]],
    ids=lambda cells: cells[0],
)
def test_parse_cells_codes_returns_words(cells):
    assert list(parse_rows(create_table(cells)).words[0]) == [cell.casefold() for cell in cells]


def test_parse_cells_later_file_converts_unit_or_raises_data_error():
    first = create_table([f"{index % 25} kg" for index in range(50)])
    assert parse_numbers(create_table(["500 g", "3"]), first) == [[0.5, 0], [3, 0]]
    with pytest.raises(DataError, match='expected numbers, got "3 km"'):
        parse_numbers(create_table(["3 km"]), first)


def test_parse_cells_na_and_none_are_words_only_among_words():
    cells = ["NA", "None", "EU", "-", "Nan", "", "null"]
    assert list(parse_rows(create_table(cells)).words[0]) == ["na", "none", "eu", "-", "nan", "", ""]
    rows = parse_rows(create_table(["NA", "None", "7"]))
    assert (rows.words, np.isnan(rows.numbers[:, 0]).tolist()) == ({}, [True, True, False])


def test_parse_cells_with_booleans_after_missing_values_returns_words():
    assert list(parse_rows(create_table([None] * 70 + [True, False])).words[0][-2:]) == ["true", "false"]


@pytest.mark.parametrize(
    ("first_text", "text", "expected"),
    [
        ("x,label\n2.5,a\n", "amount;x\n900;2,125\n", 2.125),
        ("x;label\n2.5;a\n", "amount;x\n900;2,125\n", 2.125),
        ("x,label\n2.5,a\n", 'amount,x\n900,"2,125"\n', 2125),
        ("x;label\n2.5;a\n", "amount;x\n900;2.125\n", 2.125),
        ("x;label\n2,5;a\n", "amount;x\n900;2.125\n", 2125),
        ("x;label\n2,5;a\n", "amount,x\n900,2.125\n", 2.125),
        ("x\tlabel\n2,5\ta\n", "x\tlabel\n2.125\ta\n0.5\ta\n", 2.125),
        ("x,y,label\n2.5,1,a\n", "x\ty\n2,125\t0,5\n", 2.125),
        (None, "x;label\n" + "".join(f"{index}.065;a\n" for index in range(2, 12)) + "237;a\n", 2065),
        (None, "x,label\n" + "".join(f'"{index},065",a\n' for index in range(2, 12)) + "237,a\n", 2065),
        (None, "x;label\n" + "2.065;a\n" * 5000 + "5,5;a\n", 2065),
        (None, "x;label\n" + "7;a\n" * 5000 + "5,5;a\n", 7),
        (None, "x,label\n" + "01/02/2024,a\n" * 5000 + "13/02/2024,a\n", JANUARY_31 + 1),
        (None, "x,y,label\n01/02/2024,13/02/2024,a\n", JANUARY_31 + 1),
        ("x,label\n12/31/2023,a\n", "x\n01/02/2024\n", JANUARY_31 - 29),
        ("x,label\n12/31/2023,a\n", "x\n01/02/2024\n13/02/2024\n", JANUARY_31 + 1),
    ],
    ids=lambda value: str(value)[:28],
)
def test_parse_cells_ambiguous_cell_follows_file_and_then_model(tmp_path, first_text, text, expected):
    first_path = first_text and write_text(tmp_path, first_text, "first.csv")
    assert parse_numbers(write_text(tmp_path, text), first_path)[0][0] == expected


@pytest.mark.parametrize(
    ("text", "message", "options", "expected"),
    [
        ("x;label\n2.065;a\n237;b\n4.782;a\n", "thousands separator or a decimal mark", {"decimal": ","}, 2065),
        ('x,label\n"1,234",a\n', "thousands separator or a decimal mark", {"decimal": "."}, 1234),
        ("x,label\n01/02/2024,a\n", "the day or the month could be first", {"date_order": "dmy"}, JANUARY_31 + 1),
        ("x,label\n24-01-31,a\n24-02-01,a\n24-02-15,a\n", "is ambiguous", {"date_order": "ymd"}, JANUARY_31),
    ],
)
def test_parse_cells_without_evidence_raises_error_that_option_resolves(tmp_path, text, message, options, expected):
    with pytest.raises(DataError, match=f"{message}.*`{next(iter(options))}="):
        parse_numbers(write_text(tmp_path, text))
    assert parse_numbers(write_text(tmp_path, text), **options)[0][0] == expected


def test_parse_cells_both_decimal_marks_raises_data_error(tmp_path):
    with pytest.raises(DataError, match=r'"2,5" does not have the decimal mark "\."'):
        parse_numbers(write_text(tmp_path, "x;label\n" + "0.5;a\n" * 5000 + "2.065;a\n2,5;a\n"))


def test_parse_cells_typed_number_ignores_decimal_comma(tmp_path):
    first_path = write_text(tmp_path, "km;day;label\n1.000,5;12/31/2023;x\n")
    assert parse_numbers(write_text(tmp_path, '{"km": 1.234, "day": "1,5"}', "c.jsonl"), first_path) == [[1.234, 1.5]]


def test_parse_cells_shards_each_use_their_own_format(tmp_path):
    write_text(tmp_path, "x,label\n2.125,a\n0.5,a\n", "a.csv")
    write_text(tmp_path, "X;label\n2.125;a\n0,5;a\n", "b.csv")
    assert parse_numbers(tmp_path) == [[2.125], [0.5], [2125], [0.5]]


def test_date_column_with_invalid_date_raises_error_naming_it():
    days = [f"{month}/{day}/2024" for month in (1, 2) for day in range(10, 28)]
    with pytest.raises(DataError, match="2/30/2024"):
        parse_numbers(create_table([*days, "1/13/2024 10:30", "2/30/2024"]))


def test_category_column_of_format1_model_keeps_its_grammar():
    cells = ["21 kg", "₹21", "7:07", "2007-03", "#DIV/0!", "NA", "None", "$5", "31/01/2024", "31.01.2024"]
    schema = create_schema(create_table(["word"]))
    schema.column_formats["x"] = {"decimal_mark": None, "date_format": "%d/%m/%Y"}
    source, selection = open_labeled(create_table(cells), None, {})
    (rows,) = Dataset(source, schema, selection, is_labeled=False)
    assert list(rows.words[0]) == ["21 kg", "₹21", "7:07", "2007-03", "#div/0!", "", "", "", "", "31.01.2024"]
    np.testing.assert_array_equal(rows.numbers[5:9, 0], [np.nan, np.nan, 5, JANUARY_31])
