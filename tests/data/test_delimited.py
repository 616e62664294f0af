"""CSV dialects and encodings parse to the reference rows, or raise an error that names the cause."""

import pytest

from lifelong import DataError, Learner
from lifelong.data import limits
from lifelong.data.delimited import escape_formula
from lifelong.data.objects import open_source
from tests.data.support import REFERENCE_COLUMNS, compute_digest, parse_numbers, parse_rows, write_text

CSV = "size,day,color,label\n1234.5,2024-01-31,red,café\n-0.25,2024-02-01,,007\n,2023-12-25,dark blue,NA\n"
CSV_VARIANTS = {
    "utf-8": (CSV, "utf-8"),
    "byte-order-mark": (CSV, "utf-8-sig"),
    "utf-16-without-byte-order-mark": (CSV, "utf-16-le"),
    "utf-32": (CSV, "utf-32"),
    "carriage-returns": (CSV.replace("\n", "\r"), "utf-8"),
    "no-final-line-break": (CSV.rstrip(), "utf-8"),
    "concatenated": (CSV.replace("\n-0", f"\n\ufeff{CSV.split()[0]}\n-0") + "\x1a", "utf-8"),
    "full-width-preamble": ("By,Ann,on,Monday\n" + CSV, "utf-8"),
    "spreadsheet-error": (CSV.replace("\n,", "\n#DIV/0!,"), "utf-8"),
    "serial-date-and-fullwidth-digits": (CSV.replace("2024-01-31", "45322").replace("1234.5", "１２３４.５"), "utf-8"),
    "utf-16-tabs": (CSV.replace(",", "\t"), "utf-16"),
    "crlf": (CSV.replace("\n", "\r\n"), "utf-8"),
    "space-after-delimiter": (CSV.replace(",", ", "), "utf-8"),
    "decimal-comma": (CSV.replace(",", ";").replace(".", ","), "utf-8"),
    "declared-delimiter": ("sep=|\n" + CSV.replace(",", "|"), "utf-8"),
    "title-in-several-cells": ("Exported,on,Monday,\n" + CSV, "utf-8"),
    "padded-title": ("Weekly export,,,\n,,,\n" + CSV, "utf-8"),
    "blank-lines": ("Weekly export\n\n" + CSV.replace("\n", "\n\n") + ",,,\n", "utf-8"),
    "case-and-whitespace": (CSV.replace("size,day", " SIZE ,Day").replace("red", "Red "), "utf-8"),
    "units": (CSV.replace("1234.5", '"$1,234.50"').replace("-0.25", "-25%").replace("\n,", "\nN/A,"), "utf-8"),
    "day-first": (
        CSV.replace("2024-01-31", "31/01/2024").replace("2024-02-01", "1/2/2024").replace("2023-12-25", "25/12/2023"),
        "utf-8",
    ),
    "reordered-columns": ("\n".join(",".join(["x", *reversed(line.split(","))]) for line in CSV.splitlines()), "utf-8"),
}


@pytest.mark.parametrize(("text", "encoding"), CSV_VARIANTS.values(), ids=CSV_VARIANTS)
def test_csv_variant_parses_to_reference_rows(tmp_path, text, encoding):
    path = write_text(tmp_path, text, encoding=encoding)
    assert compute_digest(path, schema_data=REFERENCE_COLUMNS) == compute_digest(REFERENCE_COLUMNS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no rows"),
        ("a,label\n", "has no rows"),
        ("a,label\n1,\n", "no row with both"),
        ('text,label\nfine,x\n"unclosed,y\nmore,z\n', "line 3"),
        ("text,label\nfine,x\nalso fine,x\nand so is this,x\none, two,y\n", "row 5: expected 2 cells .* got 3"),
        ("a,a,label\n1,2,x\n", '2 columns named "a"'),
        ("day,label\n01/02/2024,x\n03/04/2024,y\n", "the day or the month could be first"),
        ("a,label\n" + "1,high\n2,low\n" * 9 + "3,hi", 'row 20: the file seems to be truncated.*"hi".*"high"'),
        ("a,label\n" + "1,high\n2,low\n" * 9 + "3,", "row 20: the file seems to be truncated"),
        ('text,label\n"Great,pos\nbad,neg\nit is 15",neg\n', "row 2: a quoted cell contains several whole rows"),
        ('label;text\npos;ok\nneg;"bad\npos;15"\n', "row 3: a quoted cell contains several whole rows"),
        ("a,label\n1,high\n2,low\n3,hi", "row 4: the file seems to be truncated"),
        ("label,a,b\nx,1,2\ny,3,4\nx,5", "row 4: .* truncated, because it has 2 of 3 cells"),
        ("5.1,3.5,setosa\n4.9,3.0,setosa\n", "no header.*`header=False`"),
        ("my card is lost,card\nwhere is my new card,card\n", "no header.*`header=False`"),
        ("my card is lost,card\nit is cold,weather\n", "no header.*`header=False`"),
        ('a,label\n"1,234",x\n', "thousands separator or a decimal mark"),
        ("a,label\n1,x\ninf,y\n", "infinity"),
        ("a,b,label\n" + "1,2,x\n" * 30 + "1o,2,x\n", 'mostly numeric, but also contains "1o"'),
        ("a,label\n" + "".join(f"{row % 7},row {row}\n" for row in range(300)), "selects the correct column"),
        ("text,label\n" + "x" * (limits.MAX_CELL_LENGTH + 1) + ",y\n", "1,000,000 characters"),
    ],
    ids=lambda value: value[:30],
)
def test_csv_with_invalid_or_ambiguous_content_raises_data_error(tmp_path, text, message):
    with pytest.raises(DataError, match=message):
        Learner(features=32).learn(write_text(tmp_path, text))


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "a.tsv",
            'text\tlabel\n"Great product\tpos\nbad\tneg\nit is 15"\tneg\n',
            ['"Great product', "bad", 'it is 15"'],
        ),
        ("a.tsv", 'text\tlabel\n"Great" product\tpos\n"a\tneg\n', ['"Great" product', '"a']),
        ("a.csv", 'text|label\n"Great" product|pos\n', ['"Great" product']),
        ("a.tsv", 'text\tlabel\n"one\n""two"""\tpos\n"a\tb"\tneg\n', ['one\n"two"', "a\tb"]),
        ("a.csv", "text\nhello, there\nyes, sir\nno, sir\n", ["hello, there", "yes, sir", "no, sir"]),
        ("a.csv", 'text\n"a, b"\n""\nc; d, e\n', ["a, b", "", "c; d, e"]),
        ("a.csv", 'text;label\n"' + "a, b\n" * 300 + 'c";pos\nd;neg\n', ["a, b\n" * 300 + "c", "d"]),
        ("a.csv", "text;label\n" + "a;b\n" * 198 + '"c,\nd,\ne";pos\n', ["a"] * 198 + ["c,\nd,\ne"]),
        ("a.csv", 'text,label\n"Hi, Ann\nyes, do\nBob",pos\n', ["Hi, Ann\nyes, do\nBob"]),
        ("a.csv", 'label, text\npos, "a, b"\n', ["a, b"]),
    ],
    ids=lambda value: str(value)[:25],
)
def test_read_delimited_quotation_marks_and_delimiters_in_cells_keeps_every_row(tmp_path, name, text, expected):
    schema_data = {"text": ["a"], "label": ["b"]}
    assert parse_rows(write_text(tmp_path, text, name), schema_data, is_labeled=False).texts == expected


def test_read_delimited_single_column_named_by_model_keeps_commas(tmp_path):
    schema_data = {"review": ["so good"], "label": ["b"]}
    assert parse_rows(write_text(tmp_path, "review\na, b\nc, d\n"), schema_data, is_labeled=False).texts == [
        "a, b",
        "c, d",
    ]


def test_read_delimited_without_header_names_columns_by_position(tmp_path):
    path = write_text(tmp_path, "5.1,3.5,setosa\n4.9,3.0,setosa\n")
    with pytest.raises(DataError, match="seems to have no header"):
        parse_rows(path, label="setosa")
    assert parse_numbers(path, header=False, label="3") == [[5.1, 3.5], [4.9, 3]]
    named = {"a": [1], "b": [2], "label": ["x"]}
    assert parse_numbers(write_text(tmp_path, "7,8\n"), named, header=False) == [[7, 8]]


@pytest.mark.parametrize(
    "text",
    ["0,1,2\n5,6,2\n7,8,1\n", "2019,2020,kind\n" + "5,6,x\n" * 9, "message,2\n" + "please call me right now,2\n" * 3],
)
def test_read_delimited_unusual_column_names_are_a_header(tmp_path, text):
    assert open_source(write_text(tmp_path, text)).columns == text.split()[0].split(",")


@pytest.mark.parametrize("text", ["=1+1", "'=1+1", "''@a", "-", "+49 30 1", " =a", "\tx", "-5", "'-5", "'a", "it's"])
def test_escape_formula_reads_back_unchanged(tmp_path, text):
    escaped = escape_formula(text)
    assert escaped == "-5" or not escaped.lstrip().startswith(("=", "+", "-", "@"))
    assert next(open_source(write_text(tmp_path, f'text,label\na,"{escaped}"\n')).iter_chunks())["label"] == [text]


def test_read_delimited_rare_number_in_unterminated_last_row_is_accepted(tmp_path):
    text = "label,x\n" + "".join(f"a,{index % 30}.25\n" for index in range(100)) + "a,7.2"
    assert parse_numbers(write_text(tmp_path, text))[-1] == [7.2]


def test_csv_column_without_header_is_dropped(tmp_path):
    assert open_source(write_text(tmp_path, "a,,c,label\n1,2,3,x\n4,5,6,y\n")).columns == ["a", "c", "label"]
