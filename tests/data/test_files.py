"""Equivalence of the file formats and data frame libraries."""

import bz2
import gzip
import io
import json
import lzma
import zipfile
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xlsxwriter
from PIL import Image

from lifelong import DataError
from tests.data.support import REFERENCE_COLUMNS, compute_digest, parse_rows, write_text

REFERENCE_FRAME = pd.DataFrame(REFERENCE_COLUMNS).astype({"day": str})


def test_every_format_and_frame_parses_to_reference_rows(tmp_path):
    records = [dict(zip(REFERENCE_COLUMNS, row, strict=True)) for row in zip(*REFERENCE_COLUMNS.values(), strict=True)]
    with xlsxwriter.Workbook(tmp_path / "a.xlsx", {"default_date_format": "dd/mm/yy"}) as workbook:
        sheet = workbook.add_worksheet()
        sheet.write(0, 1, "A title")
        for row_index, row in enumerate([list(REFERENCE_COLUMNS), *(record.values() for record in records)], 2):
            sheet.write_row(row_index, 1, row)
    pl.DataFrame(REFERENCE_COLUMNS).write_parquet(tmp_path / "a.parquet")
    jsonl_path = write_text(tmp_path, "\n".join(json.dumps(record, default=str) for record in records), "a.JSONL")
    paths = [tmp_path / "a.xlsx", tmp_path / "a.parquet", jsonl_path]
    frames = [pd.DataFrame(REFERENCE_COLUMNS), pl.DataFrame(REFERENCE_COLUMNS), pa.table(REFERENCE_COLUMNS), records]
    assert {compute_digest(data) for data in [*paths, *frames]} == {compute_digest(REFERENCE_COLUMNS)}


@pytest.mark.parametrize("orient", ["records", "columns", "index", "split", "table"])
@pytest.mark.parametrize("indent", [0, 2])
def test_read_json_any_pandas_layout_parses_to_reference_rows(tmp_path, orient, indent):
    text = REFERENCE_FRAME.to_json(orient=orient, indent=indent, index=False if orient == "table" else None)
    assert compute_digest(write_text(tmp_path, text, "a.json")) == compute_digest(REFERENCE_COLUMNS)


def test_read_json_invalid_line_raises_error_naming_it(tmp_path):
    with pytest.raises(DataError, match="line 2: invalid JSON"):
        parse_rows(write_text(tmp_path, '{"a": 1, "label": "x"}\n{"a": 1, "lab', "a.json"))


def compress_zip(content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("data/a.csv", content)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "compress"),
    [("a.csv.gz", gzip.compress), ("a.CSV.BZ2", bz2.compress), ("a.csv.xz", lzma.compress), ("a.zip", compress_zip)],
)
def test_compressed_file_parses_to_reference_rows_unless_truncated(tmp_path, name, compress):
    content = compress(REFERENCE_FRAME.to_csv().encode())
    (tmp_path / name).write_bytes(content)
    assert compute_digest(tmp_path / name) == compute_digest(REFERENCE_COLUMNS)
    (tmp_path / name).write_bytes(content[:-12])
    with pytest.raises(DataError, match="cannot be decompressed"):
        compute_digest(tmp_path / name)


def test_standard_input_in_any_format_parses_to_reference_rows(monkeypatch):
    lines = REFERENCE_FRAME.to_json(orient="records", lines=True).encode()
    for content in (REFERENCE_FRAME.to_csv().encode(), lines, gzip.compress(lines), REFERENCE_FRAME.to_parquet()):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
        assert compute_digest("-") == compute_digest(io.BytesIO(content)) == compute_digest(REFERENCE_COLUMNS)


@pytest.mark.parametrize("stray_row", [9, 1_048_575], ids=["dense", "sparse"])
def test_read_workbook_selects_sheet_and_counts_errors(tmp_path, log_messages, stray_row):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx", {"default_date_format": "dd/mm/yy"}) as workbook:
        workbook.add_worksheet("notes").write_column(0, 0, ["note"] * 300)
        sheet = workbook.add_worksheet("rows")
        for index, (name, cells) in enumerate(REFERENCE_COLUMNS.items()):
            sheet.write_column(0, index, [name, *cells])
        sheet.write_formula(3, 0, "=1/0", value="#DIV/0!")
        sheet.write(stray_row, 25, " ")
    assert compute_digest(tmp_path / "a.xlsx") == compute_digest(REFERENCE_COLUMNS)
    assert "read 1 spreadsheet error" in log_messages.text
    with pytest.raises(DataError, match='`sheet` must be one of "notes" and "rows"'):
        parse_rows(tmp_path / "a.xlsx", sheet="other")


def test_read_workbook_xls_parses_to_reference_rows():
    assert compute_digest(Path(__file__).with_name("reference.xls")) == compute_digest(REFERENCE_COLUMNS)


@pytest.mark.parametrize("length", [4, 600, 3000])
def test_read_workbook_truncated_xls_raises_data_error(tmp_path, length):
    (tmp_path / "a.xls").write_bytes(Path(__file__).with_name("reference.xls").read_bytes()[:length])
    with pytest.raises(DataError, match="cannot be read as a workbook"):
        parse_rows(tmp_path / "a.xls")


def test_image_directory_without_subdirectories_raises_error_describing_layout(tmp_path):
    Image.new("RGB", (2, 2)).save(tmp_path / "a.png")
    with pytest.raises(DataError, match="one subdirectory per label"):
        parse_rows(tmp_path)
