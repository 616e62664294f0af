"""Properties of the cell parser that hold for any input. The property-based tests and the fuzzer both check them."""

import csv
import io
from contextlib import suppress

import numpy as np

from lifelong.data.columns import ColumnParser
from lifelong.data.dataset import Dataset
from lifelong.data.evidence import FileEvidence
from lifelong.data.format1 import Format1ColumnParser
from lifelong.data.inference import infer_schema
from lifelong.data.labels import LabelParser, normalize_label
from lifelong.data.opening import open_labeled
from lifelong.data.output import write_file
from lifelong.data.schema import ColumnSelection
from lifelong.data.source import Source
from lifelong.errors import DataError

FRAGMENTS = [
    *"0123456789 .,-+/:()%$€₹'_eE\u00a0\u2212٣²",
    *("000", "12", "31", "2024", "1,234", "1.234", "01/02/", "kg", " g", "°C", "EUR ", "k", "M", "Q1", "W05", "T", "Z"),
    *("Jan", "März", "Mon, ", " PM", " days ", "+01:00", "st", "NA", "nan", "inf", "#REF!", "年", "月"),
]


def create_parser(cells, parser_type=ColumnParser, **options):
    return parser_type("x", FileEvidence(Source.from_columns("test", {"x": cells}), ["x"], ColumnSelection(**options)))


def check_column(cells):
    """Each cell is a number, a word or missing, whichever other cells share its chunk; or the error is a DataError."""
    for parser_type in (ColumnParser, Format1ColumnParser):
        with suppress(DataError):
            parser = create_parser(cells, parser_type)
            numbers, words = parser.infer_format(cells) if parser_type is ColumnParser else parser.parse_cells(cells)
            assert numbers.shape == (len(cells),) and numbers.dtype == np.float64
            assert words is None or np.isnan(numbers[words != ""]).all()
            if parser_type is Format1ColumnParser:  # format 1 read "1_0" as a number only among other numbers
                continue
            for index, cell in enumerate(cells):
                number, word = parser.parse_cells([cell])
                assert np.array_equal(number, numbers[index : index + 1], equal_nan=True), (cell, number, numbers)
                assert ("" if word is None else word[0]) == ("" if words is None else words[index])


def check_labels(cells):
    """Respelling never merges labels that differ in more than the spelling of a number."""
    with suppress(DataError):
        for cell, label in zip(cells, LabelParser([], lambda: cells).parse_cells(cells), strict=True):
            assert label is None or normalize_label(label) == normalize_label(cell), (cell, label)


def check_file(content):
    """Any bytes parse to rows, or raise a DataError."""
    with suppress(DataError):
        source, selection = open_labeled(io.BytesIO(content), None, {})
        for rows in Dataset(source, infer_schema(source, selection), selection, is_labeled=True):
            rows.compute_hashes()


def check_output_round_trip(cells, path):
    """No cell of a written file starts like a formula, and each reads back unchanged."""
    write_file([{"label": ["a"] * len(cells), "unknown": [False] * len(cells), "note": cells}], path)
    with path.open(encoding="utf-8", newline="") as stream:
        for *_, cell in csv.reader(stream, delimiter="\t" if path.suffix == ".tsv" else ","):
            if cell.startswith(("=", "@", "+", "-", "\t", "\r")):
                float(cell)
    source, _ = open_labeled(path, None, {})
    assert next(source.iter_chunks())["note"] == cells
