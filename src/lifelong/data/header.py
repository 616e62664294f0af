"""The table in a grid of cells: its header row, and the records below it."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched, chain, islice
from statistics import median

from lifelong import progress
from lifelong.data import limits
from lifelong.data.cells import get_distinct_texts, parse_value
from lifelong.data.options import FileOptions
from lifelong.data.source import Chunk, Source, get_chunk_size, normalize_column_name, validate_column_count
from lifelong.data.streams import InputFile
from lifelong.errors import DataError, format_names

SAMPLE_ROW_COUNT = 200

_DEFAULT_NAMES = ("label", "labels", "text", "image", "question", "prompt", "answer", "target")
_YEAR_PATTERN = re.compile(r"(19|20)\d\d")
_MAX_TITLE_ROW_COUNT = 30
# Whitespace, a byte order mark, the DOS end-of-file mark, and padding.
_BLANK_CHARACTERS = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\ufeff\x1a\0"

type Row = list[str]


@dataclass(frozen=True)
class ReadRequest:
    """The user's options for a file, and the column names that its header is expected to contain."""

    options: FileOptions = field(default_factory=FileOptions)
    model_names: Sequence[str] = ()
    selected_names: Sequence[str] = ()  # which the user may have copied from a first row of data

    def find_header(self, sample: list[Row]) -> tuple[int, int]:
        """Return the highest number of expected names in a row near the top, and the index of the first such row."""
        names = set(map(normalize_column_name, (*_DEFAULT_NAMES, *self.model_names, *self.selected_names)))
        rows = [] if self.options.get("header") is False else sample[:_MAX_TITLE_ROW_COUNT]
        counts = [len(names & _normalize_cells(row)) for row in rows] or [0]
        return max(counts), counts.index(max(counts))

    def confirms_header(self, row: Row) -> bool:
        """Return whether `row` is certainly a header."""
        names = map(normalize_column_name, (*_DEFAULT_NAMES, *self.model_names))
        return bool(self.options.get("header")) or not _normalize_cells(row).isdisjoint(names)


def _normalize_cells(row: Row) -> set[str]:
    return {
        normalize_column_name(cell) for cell in islice(filter(None, row), limits.MAX_COLUMN_COUNT) if len(cell) < 500
    }


def is_blank(row: Row) -> bool:
    """Return whether all cells of `row` are empty."""
    return not "".join(row).strip(_BLANK_CHARACTERS)


def _find_full_row(sample: list[Row]) -> int:
    """Return the index of the first row that fills most of the used columns, unlike a title or a note."""
    filled_by_row = [{index for index, cell in enumerate(row) if cell.strip()} for row in sample]
    filled_counts = sorted(len(filled) for filled in filled_by_row if filled)
    typical_count, used = filled_counts[len(filled_counts) * 2 // 3], set().union(*filled_by_row)
    first_used, last_used = min(used), max(used)
    # A header may leave columns unnamed, such as a data frame's index, but a title does not reach the last column.
    return next(
        index
        for index, filled in enumerate(filled_by_row)
        if len(filled) >= typical_count or (last_used in filled and 2 * len(filled | {first_used}) > typical_count)
    )


def find_header_index(sample: list[Row], request: ReadRequest) -> int:
    """Return the index of the header in `sample`, or of the first record if there is no header."""
    full_index = _find_full_row(sample)
    # Below the first full row that has an expected name, such names are values.
    ends = (
        index + 1
        for index in range(full_index, _MAX_TITLE_ROW_COUNT)
        if request.find_header(sample[index : index + 1])[0]
    )
    match_count, index = request.find_header(sample[: next(ends, full_index)])
    if match_count == 1 and index > full_index and not request.confirms_header(sample[index]):
        return full_index
    return index if match_count else full_index


def _resembles_record(header: Row, records: list[Row]) -> bool:
    """Return whether some cell of `header` is like those below it, and none is unlike them."""
    names = [name.strip() for name in header]
    if len(names) > 2 and names == list(map(str, range(len(names)))):  # the default names of a data frame
        return False
    is_alike = False
    for index, name in enumerate(names):
        cells = [row[index].strip() for row in records if index < len(row) and row != header]
        if not (texts := get_distinct_texts(cells)) or not get_distinct_texts([name]):
            continue
        if all(map(parse_value, texts[:10])):
            if not parse_value(name) or (
                _YEAR_PATTERN.fullmatch(name) and not any(map(_YEAR_PATTERN.fullmatch, texts))
            ):
                return False
            is_alike = True
        elif name in texts:
            is_alike = True
        elif 5 * len(texts) <= len(cells) or (
            len(name.split()) == 1 and median(len(text.split()) for text in texts) > 3
        ):
            return False
    return is_alike


def _describe_truncation(last: Row, others: list[Row]) -> str | None:
    """Return why the `last` record, which no line break follows, seems to be incomplete, or None if it does not."""
    if others and len(last) < min(map(len, others)):
        return f"it has {len(last)} of {len(others[-1])} cells"
    cell, texts = last[-1], {row[len(last) - 1] for row in others if len(row) >= len(last)}
    completion = min((text for text in texts if text.startswith(cell)), default=cell)
    if completion == cell:
        return None
    is_categorical = (10 if parse_value(cell) else 2) * len(texts) <= len(others)
    if is_categorical or (len(last) > 1 and cell.isalpha() and completion.isalpha()):
        return f"it ends in {format_names([cell])}, where other rows have {format_names([completion])}"
    return None


def extract_table(
    file: InputFile,
    request: ReadRequest,
    iter_batches: Callable[[], Iterator[list[Row]]],
    is_terminated: Callable[[], bool] = lambda: True,
) -> Source:
    """Build a source from the rows below the header, skipping empty rows and repeated headers.

    `iter_batches` yields the rows of the grid. After the last, `is_terminated` tells whether a line break followed it.
    """
    sample = next(iter_batches(), [])[:SAMPLE_ROW_COUNT]
    for row in sample:
        validate_column_count(file.name, len(row) - row.count(""))
    if all(map(is_blank, sample)):
        raise DataError(f"{file.name} has no rows.")
    header_index, has_header = find_header_index(sample, request), request.options.get("header") is not False
    if has_header:
        header, start_index = sample[header_index], header_index + 1
    else:
        header_index = next(index for index, row in enumerate(sample) if not is_blank(row))
        header, start_index = [str(index + 1) for index in range(max(map(len, sample)))], header_index
    if has_header and not request.confirms_header(header) and _resembles_record(header, sample[start_index:]):
        raise DataError(
            f"{file.name} seems to have no header, because row {start_index} is like the next: "
            f"{format_names(header, 4)}. Pass `header=False` to name the columns 1, 2 and so on, "
            "or `header=True` if these are column names."
        )
    if skipped := [row for row in sample[:header_index] if not is_blank(row)]:
        title = " ".join(skipped[0]).strip()[:40]
        progress.logger.warning(f'{file.name}: the header is row {header_index + 1}; skipping "{title}" above it.')
    names = {index: name for index, cell in enumerate(header) if (name := cell.strip(_BLANK_CHARACTERS))}
    width, repeated_starts = len(header), {header[0], f"\ufeff{header[0]}"} if has_header else set()

    def clean_rows(rows: list[Row], first_row_number: int) -> Iterable[Row]:
        for row_number, row in enumerate(rows, first_row_number):
            # In a single-column file, a quoted empty cell is a record, but an empty line is not.
            if (is_blank(row) and not (row == [""] and width == 1)) or (
                row[0] in repeated_starts and row[1:] == header[1:]
            ):
                continue
            if not is_blank(row[width:]):
                raise DataError(
                    f"{file.name}, row {row_number}: expected {width} cells as in the header, got {len(row)}. "
                    "Put quotation marks around cells that contain the delimiter."
                )
            yield row

    def iter_chunks() -> Iterator[Chunk]:
        row_count, last_rows = 0, list[Row]()
        for batch in iter_batches():
            rows, row_count = batch[max(0, start_index - row_count) :], row_count + len(batch)
            first_cells = {row[0] for row in rows} if set(map(len, rows)) == {width} else {""}
            if not all(cell.strip(_BLANK_CHARACTERS) for cell in first_cells) or repeated_starts & first_cells:
                rows = list(clean_rows(rows, row_count - len(rows) + 1))
            last_rows = last_rows[-SAMPLE_ROW_COUNT:] + rows
            is_unterminated = not is_terminated() and rows and rows[-1] is batch[-1]
            if is_unterminated and (cause := _describe_truncation(rows[-1], last_rows[:-1])):
                raise DataError(
                    f"{file.name}, row {row_count}: the file seems to be truncated, because {cause}. "
                    "Copy the file again or, if the row is complete, add a line break after it."
                )
            for records in batched(rows, get_chunk_size(len(names))):
                if set(map(len, records)) == {width}:
                    cells = list(chain.from_iterable(records))
                    yield {name: cells[index::width] for index, name in names.items()}
                else:
                    yield {
                        name: [row[index] if index < len(row) else "" for row in records]
                        for index, name in names.items()
                    }

    return Source(
        name=file.name, columns=list(names.values()), iter_chunks=iter_chunks, has_header=has_header, is_text_file=True
    )
