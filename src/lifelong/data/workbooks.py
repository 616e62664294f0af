"""The reader for Excel workbooks."""

import io
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import batched, islice
from typing import IO, NamedTuple

from lifelong import progress
from lifelong.data import limits
from lifelong.data.header import SAMPLE_ROW_COUNT, ReadRequest, Row, extract_table
from lifelong.data.source import NumericString, Source, get_chunk_size, validate_column_count, validate_source
from lifelong.data.streams import InputFile
from lifelong.errors import DataError, format_names

_BLOCK_BYTE_COUNT = 1 << 20
_MAX_DENSE_CELL_COUNT = 1 << 21  # above it, a sheet's area must be proportional to the number of its cells
_FIRST_DATE_SERIAL = 61  # 1900-03-01; a smaller value is a duration in days
_REFERENCE_PATTERN = re.compile(rb""" r=["']([A-Z]{1,3})(\d{1,7})["']""")


class _Sheet(NamedTuple):
    name: str
    cell_count: int
    iter_values: Callable[[], Iterable[Iterable[object]]]


def _is_sparse(content: IO[bytes], name: str) -> bool:
    """Return whether a sheet's cells span a much larger area than they fill, and enforce the cell length limit."""
    with zipfile.ZipFile(content) as archive:
        for member in (member for member in archive.namelist() if member.endswith(".xml")):
            cell_count = row_count = column_count = text_byte_count = 0
            with archive.open(member) as stream:
                while block := stream.read(_BLOCK_BYTE_COUNT):
                    text_byte_count = 0 if b"<" in block else text_byte_count + len(block)
                    if text_byte_count > 10 * limits.MAX_CELL_LENGTH:  # an escaped character takes up to 10 bytes
                        raise DataError(f"{name} has a cell over the limit of {limits.MAX_CELL_LENGTH:,} characters.")
                    if references := _REFERENCE_PATTERN.findall(block):
                        columns, rows = map(set, zip(*references, strict=True))
                        cell_count, row_count = cell_count + len(references), max(row_count, *map(int, rows))
                        column_count = max(column_count, *map(_parse_column_letters, columns))
            if row_count * column_count > max(_MAX_DENSE_CELL_COUNT, 4 * cell_count):
                return True
    return False


def _parse_column_letters(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**position for position, letter in enumerate(reversed(letters)))


def _load_dense_sheets(content: IO[bytes]) -> Iterator[_Sheet]:
    """Load the visible sheets with calamine, which is fast but allocates every cell of a sheet's area."""
    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    book = CalamineWorkbook.from_filelike(content)
    for metadata in book.sheets_metadata:
        if metadata.visible == SheetVisibleEnum.Visible and metadata.typ == SheetTypeEnum.WorkSheet:
            sheet = book.get_sheet_by_name(metadata.name, load_merged_cells=False)
            yield _Sheet(sheet.name, sheet.height * sheet.width, partial(sheet.iter_rows, preserve_errors=True))


def _create_sparse_sheet(title: str, rows: Iterable[Iterable[object]], name: str) -> _Sheet:
    """Keep only the rows and columns that have values."""
    cells = [
        {index: value for index, value in enumerate(row) if value is not None and str(value).strip()} for row in rows
    ]
    columns = sorted(set().union(*cells))
    validate_column_count(name, len(columns))
    return _Sheet(title, sum(map(len, cells)), partial(_iter_sparse_values, cells, columns))


def _load_sparse_sheets(content: IO[bytes], name: str) -> Iterator[_Sheet]:
    """Load the visible sheets of an xlsx file with openpyxl, which is slow but streams them."""
    from openpyxl import load_workbook

    with warnings.catch_warnings(action="ignore"):  # about features that it would drop on saving
        for sheet in load_workbook(content, read_only=True, data_only=True).worksheets:
            if sheet.sheet_state == "visible":
                sheet.reset_dimensions()
                rows = (row for row in sheet.iter_rows(values_only=True) if row.count(None) < len(row))
                yield _create_sparse_sheet(sheet.title, rows, name)


def _load_xls_sheets(content: IO[bytes], name: str) -> Iterator[_Sheet]:
    """Load the visible sheets of an xls file with xlrd, which does not pad their rows."""
    import xlrd

    def get_value(cell: xlrd.sheet.Cell) -> object:
        match cell.ctype:
            case xlrd.XL_CELL_DATE if cell.value >= 0:
                value = xlrd.xldate_as_datetime(cell.value, book.datemode)
                return value.time() if cell.value < 1 else value if cell.value >= _FIRST_DATE_SERIAL else cell.value
            case xlrd.XL_CELL_BOOLEAN:
                return bool(cell.value)
            case xlrd.XL_CELL_ERROR:
                return xlrd.error_text_from_code[cell.value]
        return cell.value

    try:
        book = xlrd.open_workbook(file_contents=content.read(), ragged_rows=True, logfile=io.StringIO())
        for sheet in book.sheets():
            if not sheet.visibility:
                yield _create_sparse_sheet(sheet.name, (map(get_value, row) for row in sheet.get_rows() if row), name)
    except Exception as error:  # xlrd reports a corrupt file with any type, such as IndexError
        raise _create_workbook_error(name, error) from None


def _create_workbook_error(name: str, error: Exception) -> DataError:
    return DataError(f"{name} cannot be read as a workbook ({error}). Save it again as xlsx or CSV.")


def _iter_sparse_values(rows: list[dict[int, object]], columns: list[int]) -> Iterator[Iterable[object]]:
    return ([row.get(column, "") for column in columns] for row in rows)


def _convert_cell(cell: object) -> str:
    if type(cell) in (int, float):
        return NumericString(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
    return cell if isinstance(cell, str) else str(getattr(cell, "value", cell)).removesuffix(" 00:00:00")


def _iter_rows(sheet: _Sheet) -> Iterator[Row]:
    return (list(map(_convert_cell, values)) for values in sheet.iter_values())


def read_workbook(file: InputFile, request: ReadRequest) -> Source:
    """Open the requested sheet, or else the largest visible sheet of those with the most expected column names."""
    from python_calamine import CalamineError

    with file.open_bytes() as stream:
        content = io.BytesIO(stream.read())
    if not content.getvalue():
        raise DataError(f"{file.name} has no rows.")
    try:
        is_xlsx = content.getvalue().startswith(b"PK")
        is_sparse = is_xlsx and _is_sparse(content, file.name)
        content.seek(0)
        if not is_xlsx:
            sheets = _load_xls_sheets(content, file.name)
        else:
            sheets = _load_sparse_sheets(content, file.name) if is_sparse else _load_dense_sheets(content)
        sheets_by_name = {sheet.name: sheet for sheet in sheets if sheet.cell_count}
    except (CalamineError, zipfile.BadZipFile, zlib.error, EOFError, KeyError, SyntaxError) as error:
        raise _create_workbook_error(file.name, error) from None
    if not sheets_by_name:
        raise DataError(f"{file.name} has no rows.")

    def rank_sheet(sheet: _Sheet) -> tuple[int, int]:
        return request.find_header(list(islice(_iter_rows(sheet), SAMPLE_ROW_COUNT)))[0], sheet.cell_count

    if (name := request.options.get("sheet")) and name not in sheets_by_name:
        raise DataError(f'`sheet` must be one of {format_names(sheets_by_name)} in {file.name}, got "{name}".')
    sheet = sheets_by_name[name] if name else max(sheets_by_name.values(), key=rank_sheet)
    if len(sheets_by_name) > 1 and not name:
        progress.logger.warning(
            f'{file.name} has {len(sheets_by_name)} sheets; reading "{sheet.name}". Select another with `sheet`.'
        )
    batch_size = get_chunk_size(len(next(_iter_rows(sheet))))
    return validate_source(extract_table(file, request, lambda: map(list, batched(_iter_rows(sheet), batch_size))))
