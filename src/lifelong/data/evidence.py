"""What a file reveals about its decimal marks and date orders.

A column's first unambiguous cells decide, wherever in the file they are. The file is read only as far as that takes,
once for all columns, and not at all for columns that have no separators or dates.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

import numpy as np

from lifelong.data.cells import get_distinct_texts, has_numeric_type, parse_value
from lifelong.data.dates import Date
from lifelong.data.quantities import Quantity
from lifelong.data.schema import ColumnSelection
from lifelong.data.source import Chunk, Column, Source

_MAX_VOTE_COUNT = 20  # unambiguous cells that are read before the majority decides
_MAX_WORD_COUNT = 300  # words that are read before a column counts as not numeric
_MAX_INTEGER_COUNT = 20  # cells that are read from a chunk without separators


@dataclass
class ColumnEvidence:
    """Counts of the distinct cells of one column that have been read."""

    votes: Counter[str] = field(default_factory=Counter)  # unambiguous cells, by decimal mark or date order
    ambiguous_counts: Counter[str] = field(default_factory=Counter)  # by separator
    value_count: int = 0
    word_count: int = 0
    has_integers: bool = False  # from 1 to 999, which would need no thousands separator
    days_by_order: dict[str, set[float]] = field(default_factory=dict)

    @property
    def winner(self) -> str | None:
        """The decimal mark or date order with the most votes."""
        return self.votes.most_common(1)[0][0] if self.votes else None

    @property
    def value_fraction(self) -> float:
        """The fraction of the cells that are numbers or dates, as opposed to words."""
        return self.value_count / max(1, self.value_count + self.word_count)

    def iter_values(self, texts: Iterable[str]) -> Iterator[Quantity | Date]:
        """Parse and count `texts` until the column is decided."""
        for text in texts:
            if self.votes.total() >= _MAX_VOTE_COUNT or self.word_count > self.value_count + _MAX_WORD_COUNT:
                return
            if value := parse_value(text):
                self.value_count += 1
                yield value
            else:
                self.word_count += 1


def _get_texts(cells: Column) -> list[str]:
    return get_distinct_texts(cell for cell in cells if not has_numeric_type(cell))


def _collect_marks(evidence: ColumnEvidence, cells: Column, delimiter: str | None) -> None:
    try:
        joined = "".join(cells)
    except TypeError:
        joined = "".join(_get_texts(cells))
    if "." not in joined and "," not in joined:
        cells = cells[:_MAX_INTEGER_COUNT]
    for value in evidence.iter_values(map(str.strip, _iter_distinct_texts(cells))):
        if isinstance(value, Date):
            continue
        if value.separator:
            evidence.ambiguous_counts[value.separator] += 1
        elif len(value.values) == 1:
            evidence.votes.update(value.values.keys())
        else:
            evidence.has_integers |= 0 < abs(value.values["."]) < 1000
        # Thousands separators leave small numbers bare, and are rare in a comma-separated file.
        if delimiter == "," and not evidence.has_integers and evidence.ambiguous_counts["."] > _MAX_WORD_COUNT:
            evidence.votes["."] += 1


def _iter_distinct_texts(cells: Column) -> Iterator[str]:
    """Yield the texts of `cells` in blocks, because the first few usually decide."""
    remaining = iter(cells)
    while block := list(islice(remaining, 64)):
        yield from _get_texts(block)


def _collect_orders(evidence: ColumnEvidence, cells: Column, delimiter: str | None) -> None:
    for value in evidence.iter_values(_get_texts(cells)):
        if isinstance(value, Date) and value.separator and "" not in value.values:
            orders = [order for order in value.values if order != "ymd"] or ["ymd"]
            if len(orders) == 1:
                evidence.votes[orders[0]] += 1
            for order, day in value.values.items():
                evidence.days_by_order.setdefault(order, set()).add(day // 1)


class EvidenceScanner:
    """Collects one kind of evidence for `columns`, reading further into `source` on demand."""

    def __init__(
        self, source: Source, columns: Iterable[str], collect: Callable[[ColumnEvidence, Column, str | None], None]
    ) -> None:
        self._source, self._collect = source, collect
        self._evidence = {column: ColumnEvidence() for column in columns}
        self._undecided = set(self._evidence)

    @cached_property
    def _chunks(self) -> Iterator[Chunk]:
        return self._source.iter_chunks()

    def scan_column(self, column: str) -> ColumnEvidence:
        """Read until `column` is decided or the file ends."""
        while column in self._undecided and (chunk := next(self._chunks, None)):
            for name in list(self._undecided):
                evidence = self._evidence[name]
                if not isinstance(chunk[name], np.ndarray):
                    self._collect(evidence, chunk[name], self._source.delimiter)
                if evidence.votes or evidence.word_count > evidence.value_count + _MAX_WORD_COUNT:
                    self._undecided.remove(name)
        return self._evidence[column]

    @cached_property
    def consensus(self) -> str | None:
        """The decimal mark or date order of all numeric columns that determine one, if they agree."""
        columns = map(self.scan_column, self._evidence)
        winners = {evidence.winner for evidence in columns if evidence.votes and evidence.value_fraction >= 0.9}
        return winners.pop() if len(winners) == 1 else None


class FileEvidence:
    """The evidence of the table columns of one file, and the formats that the user declared for it."""

    def __init__(self, source: Source, columns: list[str], selection: ColumnSelection) -> None:
        self.source, self.decimal_mark, self.date_order = source, selection.decimal_mark, selection.date_order
        self.marks = EvidenceScanner(source, columns, _collect_marks)
        self.orders = EvidenceScanner(source, columns, _collect_orders)
