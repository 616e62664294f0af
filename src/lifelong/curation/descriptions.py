"""Short descriptions of rows, and the keywords that distinguish a group of rows from the others."""

import math
import re
from collections import Counter
from pathlib import Path

import numpy as np

from lifelong.data.dataset import Dataset
from lifelong.data.rows import Rows, concatenate_rows

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # kana and Han characters, which are written without spaces
_LETTER = f"(?:[^\\W{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963\u0966-\u0eff])"  # \w lacks the marks of many scripts
WORD_PATTERN = re.compile(f"{_LETTER}+(?:['’]{_LETTER}+)*|[{_UNSPACED}\u2600-\u27bf\U0001f300-\U0001faff]")
_MAX_TEXT_LENGTH = 2000  # characters that keywords are taken from
_MAX_DESCRIPTION_LENGTH = 200
_EXTREME_QUANTILE = 0.2  # a number beyond it is "low" or "high"
_KEYWORD_COUNT = 5
_MIN_FREQUENCY_RATIO = 2.0


def read_rows(dataset: Dataset, row_indices: np.ndarray) -> Rows:
    """Return the parsed rows at the sorted, distinct and non-empty `row_indices`."""
    parts, start = [], 0
    for rows in dataset:
        first, end = row_indices.searchsorted([start, start + len(rows)])
        parts.append(rows.select((row_indices[first:end] - start).tolist()))
        start += len(rows)
    return concatenate_rows(parts)


def format_cells(rows: Rows, column_names: list[str], index: int) -> list[str]:
    """Return "NAME=VALUE" for each table column of one row."""
    numbers = [] if rows.numbers is None else rows.numbers[index].tolist()
    words = [rows.words[column][index] if column in rows.words else "" for column in range(len(numbers))]
    cells = zip(column_names, numbers, words, strict=True)
    return [f"{name}={word if math.isnan(number) else format(number, 'g')}" for name, number, word in cells]


def describe_row(rows: Rows, column_names: list[str], index: int) -> str:
    """Return the start of a row's text, its image's path or its cells, or "" if it has none of those."""
    if rows.texts:
        return " ".join(rows.texts[index][:_MAX_DESCRIPTION_LENGTH].split())
    if rows.images and isinstance(image := rows.images[index], Path):
        return str(image)
    return ", ".join(format_cells(rows, column_names, index))[:_MAX_DESCRIPTION_LENGTH]


def extract_terms(rows: Rows, column_names: list[str], reference_indices: np.ndarray) -> list[set[str]]:
    """Return each row's words, categories, and numbers that are extreme among the rows at `reference_indices`."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    texts = rows.texts or [""] * len(rows)
    terms = [set(WORD_PATTERN.findall(text[:_MAX_TEXT_LENGTH].lower())) - ENGLISH_STOP_WORDS for text in texts]
    for column, name in enumerate(column_names):
        assert rows.numbers is not None
        numbers = rows.numbers[:, column]
        cells = np.full(len(rows), "", object)
        if len(reference := numbers[reference_indices][~np.isnan(numbers[reference_indices])]):
            low, high = np.quantile(reference, [_EXTREME_QUANTILE, 1 - _EXTREME_QUANTILE])
            cells[numbers < low], cells[numbers > high] = "low", "high"
        for row_terms, cell in zip(terms, cells + rows.words.get(column, ""), strict=True):
            if cell:
                row_terms.add(f"{name}={cell}")
    return terms


def rank_keywords(counts: Counter[str], row_count: int, reference: Counter[str], reference_count: int) -> list[str]:
    """Return the terms that add most to the Kullback-Leibler divergence of a group's rows from the reference rows."""
    ratios = {
        term: n / row_count * (reference_count + 1) / (reference[term] + 1) for term, n in counts.items() if n > 1
    }
    keywords = [term for term, ratio in ratios.items() if ratio >= _MIN_FREQUENCY_RATIO]
    return sorted(keywords, key=lambda term: (-counts[term] * math.log(ratios[term]), term))[:_KEYWORD_COUNT]
