"""The reader for CSV and TSV files, which detects the delimiter and whether cells are quoted."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING

from lifelong.data import limits
from lifelong.data.annotations import find_annotation_columns
from lifelong.data.header import SAMPLE_ROW_COUNT, ReadRequest, Row, extract_table, find_header_index, is_blank
from lifelong.data.source import CHUNK_SIZE, MAX_CHUNK_LENGTH, Source, validate_source
from lifelong.data.streams import InputFile
from lifelong.errors import ConfigError, DataError

if TYPE_CHECKING:
    from _csv import Reader

_DELIMITERS = "\t;|,"  # by priority in a tie, because a comma is the most likely to occur inside cells
_NO_DELIMITER = "\uffff"  # a noncharacter, for a file with one column
_FORMULA_PATTERN = re.compile(r"'*(?:[\t\r]|\s*[-+=@－＋＝＠])")
_PLAIN_NUMBER_PATTERN = re.compile(r"[-+](?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?")


def _is_formula(text: str) -> bool:
    return bool(_FORMULA_PATTERN.match(text)) and not _PLAIN_NUMBER_PATTERN.fullmatch(text.lstrip("'"))


def escape_formula(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `text`, or if the reader would remove one from it."""
    return f"'{text}" if _is_formula(text) else text


def _unescape_formula(text: str) -> str:
    return text[1:] if text.startswith("'") and _is_formula(text) else text


@dataclass
class _GridReader:
    """Reads the rows of a delimited file."""

    file: InputFile
    delimiter: str
    is_quoted: bool = True
    is_well_formed: bool = False  # whether the file is known to have no stray quotation marks
    skips_spaces: bool = False  # as in "a, b, c"
    skipped_line_count: int = 0
    ends_in_cell: bool = False  # whether the batch that was yielded last ends the file, with no line break

    def _create_reader(self, lines: Iterator[str], is_strict: bool = True) -> "Reader":
        csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_CELL_LENGTH))  # process-wide
        return csv.reader(
            islice(lines, self.skipped_line_count, None),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.is_quoted else csv.QUOTE_NONE,
            skipinitialspace=self.skips_spaces,
            strict=is_strict,
        )

    def read_sample(self, lines: list[str]) -> list[Row]:
        """Return the first rows of `lines`, tolerating errors because the delimiter may be wrong."""
        rows: list[Row] = []
        with suppress(csv.Error):
            for row in islice(self._create_reader(iter(lines), is_strict=False), SAMPLE_ROW_COUNT):
                rows.append(row[: limits.MAX_COLUMN_COUNT + 1])
        return rows

    def detect_quoting(self) -> bool:
        """Return whether quotation marks enclose cells, according to the first record for which that matters."""
        if not any('"' in line for line in self.file.iter_lines()):
            return True
        try:
            for row in self._create_reader(self.file.iter_lines()):
                if len(lines := re.split("[\r\n]+", self.delimiter.join(row))) > 1:
                    # A stray quotation mark joins complete records, whereas the lines of a real cell are incomplete.
                    widths = {line.count(self.delimiter) for line in lines}
                    return widths != {len(row) - 1} or len(row) == 1
                if any(self.delimiter in cell for cell in row):
                    return True
        except csv.Error:
            return False
        return True

    def _find_merged_record(self, batch: list[Row]) -> int | None:
        """Return the index of a row that consists of several records, which two stray quotation marks have joined."""
        values_by_column: dict[int, set[str]] = {}
        for index, row in enumerate(batch):
            text = self.delimiter.join(row)
            records = [line.split(self.delimiter) for line in re.split("[\r\n]+", text)] if "\n" in text else []
            if len(row) < 2 or {len(record) for record in records} != {len(row)}:
                continue
            for column in (column for column, cell in enumerate(row) if "\n" not in cell):
                if column not in values_by_column:
                    values_by_column[column] = {other[column] for other in batch if len(other) == len(row)} - {""}
                if 2 * sum(record[column] in values_by_column[column] for record in records) > len(records):
                    return index
        return None

    def iter_batches(self) -> Iterator[list[Row]]:
        """Yield the rows in batches whose row count and total length are bounded."""
        length, last_line, has_apostrophe = 0, "", False

        def track_lines() -> Iterator[str]:
            nonlocal length, last_line, has_apostrophe
            for last_line in self.file.iter_lines():
                length += len(last_line)
                has_apostrophe = has_apostrophe or "'" in last_line
                if length > MAX_CHUNK_LENGTH + 2 * limits.MAX_LINE_LENGTH:
                    raise csv.Error(f"the row exceeds the limit of {limits.MAX_LINE_LENGTH:,} characters")
                yield last_line

        reader, line_count, row_count = self._create_reader(track_lines()), 0, 0
        while True:
            batch, length, has_apostrophe, start_line_count = [], 0, False, line_count
            try:
                for row in islice(reader, CHUNK_SIZE):
                    batch.append(row)
                    line_count = reader.line_num
                    if length > MAX_CHUNK_LENGTH:
                        break
            except csv.Error as error:
                hint = "A quotation mark may be unclosed, or not doubled inside a quoted cell."
                if "field limit" in str(error):
                    hint = f"The limit is {limits.MAX_CELL_LENGTH:,} characters per cell. {hint}"
                line_number = self.skipped_line_count + line_count + 1
                raise DataError(f"{self.file.name}, line {line_number}: {error}. {hint}") from None
            if not batch:
                return
            has_multiline_cells = line_count - start_line_count > len(batch)
            if (
                has_multiline_cells
                and not self.is_well_formed
                and (index := self._find_merged_record(batch)) is not None
            ):
                raise DataError(
                    f"{self.file.name}, row {row_count + index + 1}: a quoted cell contains several whole rows. "
                    "Put quotation marks around each cell that has one, and double those inside it."
                )
            row_count += len(batch)
            self.ends_in_cell = not last_line.endswith(("\n", "\r", '"'))
            if has_apostrophe:
                batch = [list(map(_unescape_formula, row)) if "'" in "".join(row) else row for row in batch]
            yield batch


def _read_first_lines(file: InputFile) -> list[str]:
    """Return enough lines to hold the sample rows, even if cells span many lines."""
    lines, length = [], 0
    for line in islice(file.iter_lines(), 50 * SAMPLE_ROW_COUNT):
        lines.append(line)
        if (length := length + len(line)) > limits.MAX_CELL_LENGTH and len(lines) > 2:
            break
    return lines


def _detect_delimiter(file: InputFile, lines: list[str], request: ReadRequest) -> str:
    """Return the delimiter that reveals the most expected column names, and then gives the most regular table."""

    def score_delimiter(delimiter: str) -> tuple[int, float, int]:
        rows = _GridReader(file, delimiter).read_sample(lines)
        widths = Counter(len(row) for row in rows if not is_blank(row))
        match_count, header_index = request.find_header(rows)
        width = len(rows[header_index]) if match_count else max(widths, key=lambda n: (widths[n], n), default=1)
        return match_count, widths[width] / widths.total() if width > 1 else 0, width

    scores = {delimiter: score_delimiter(delimiter) for delimiter in _DELIMITERS}
    delimiter = max(scores, key=lambda delimiter: scores[delimiter][:2])
    if scores[delimiter][2] > 1:
        return delimiter
    return _NO_DELIMITER


def read_delimited(file: InputFile, request: ReadRequest) -> Source:
    """Open a delimited text file."""
    lines, delimiter = _read_first_lines(file), request.options.get("delimiter")
    delimiter = "\t" if delimiter in ("\\t", "tab") else delimiter
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise ConfigError(f'`delimiter` must be one character or "tab", got "{delimiter}".')
    hint = re.fullmatch(r'"?sep=([^"\r\n])"?[\r\n]*', "".join(lines[:1]), re.IGNORECASE)  # as Excel reads it
    delimiter = delimiter or (hint[1] if hint else _detect_delimiter(file, lines, request))
    reader = _GridReader(file, delimiter, skipped_line_count=int(bool(hint)))
    sample = reader.read_sample(lines)
    header = [] if all(map(is_blank, sample)) else sample[find_header_index(sample, request)]
    reader.skips_spaces = delimiter == " " or (len(header) > 1 and all(name[:1] == " " for name in header[1:]))
    reader.is_well_formed = "unknown" in header[1:3] or bool(find_annotation_columns(header))  # from `write_csv`
    is_often_unquoted = delimiter in ("\t", "|") or (delimiter == _NO_DELIMITER and file.suffix != ".csv")
    if is_often_unquoted and not reader.is_well_formed:
        reader.is_quoted = reader.detect_quoting()
    source = extract_table(file, request, reader.iter_batches, lambda: not reader.ends_in_cell)
    if csv.field_size_limit() > limits.MAX_CELL_LENGTH:  # another library has raised it
        source = validate_source(source)
    return replace(source, delimiter=None if delimiter == _NO_DELIMITER else delimiter)
