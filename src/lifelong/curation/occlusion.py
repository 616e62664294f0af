"""Copies of a row from which one word, image region or table column has been removed."""

import math
from dataclasses import replace
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lifelong.curation.descriptions import WORD_PATTERN, format_cells
from lifelong.data.images import ImageInput, decode_image
from lifelong.data.rows import Rows, concatenate_rows
from lifelong.encoders.encoder import Encoder

_MAX_PART_COUNT = 48  # of a text; a longer one is divided into runs of words
_MAX_NAME_LENGTH = 80
_GRID_SIZE = 6  # regions per side of an image
_MAX_IMAGE_SIZE = 512  # pixels per side; a backbone reads fewer


class Occlusions(NamedTuple):
    """A row, followed by one copy for each of its parts."""

    part_names: list[str]
    rows: Rows
    removed_columns: list[int]  # for each row, the index of the table column to remove after encoding, or -1


def occlude_words(text: str) -> list[tuple[str, str]]:
    """Return each distinct word of `text`, with the text that lacks all of its occurrences.

    >>> occlude_words("My card, my PIN")
    [('My', 'card, PIN'), ('card', 'My , my PIN'), ('PIN', 'My card, my')]
    """
    matches, spans_by_word = list(WORD_PATTERN.finditer(text)), dict[str, list[tuple[int, int]]]()
    for match in matches:
        spans_by_word.setdefault(match[0].casefold(), []).append(match.span())
    parts = list(spans_by_word.values())
    if len(parts) > _MAX_PART_COUNT:
        step = math.ceil(len(matches) / _MAX_PART_COUNT)
        runs = (matches[start : start + step] for start in range(0, len(matches), step))
        parts = [[(run[0].start(), run[-1].end())] for run in runs]

    def remove_spans(spans: list[tuple[int, int]]) -> str:
        kept = (text[end:start] for (_, end), (start, _) in pairwise([(0, 0), *spans, (len(text), len(text))]))
        return "".join(kept).replace("  ", " ").strip()

    return [(" ".join(text[slice(*spans[0])].split())[:_MAX_NAME_LENGTH], remove_spans(spans)) for spans in parts]


def occlude_regions(image: ImageInput) -> tuple[np.ndarray, list[tuple[str, np.ndarray]]]:
    """Return the pixels of `image`, and each region's name with a copy in which it has the image's mean color."""
    decoded = decode_image(image)
    width, height = decoded.size
    decoded.thumbnail((_MAX_IMAGE_SIZE, _MAX_IMAGE_SIZE))
    pixels, occlusions = np.asarray(decoded), []
    color = pixels.mean((0, 1)).round()

    def get_span(index: int, size: int) -> tuple[int, int]:
        return index * size // _GRID_SIZE, (index + 1) * size // _GRID_SIZE

    for row, column in product(range(_GRID_SIZE), repeat=2):
        occluded = pixels.copy()
        occluded[slice(*get_span(row, decoded.height)), slice(*get_span(column, decoded.width))] = color
        occlusions.append(("x={}-{} y={}-{}".format(*get_span(column, width), *get_span(row, height)), occluded))
    return pixels, occlusions


def has_named_columns(encoder: Encoder) -> bool:
    return bool(encoder.layout.feature_columns)


def occlude_row(encoder: Encoder, row: Rows) -> Occlusions:
    """Return the occlusions of the single `row`: its words or regions, and then its columns."""
    names: list[str] = []
    copies: list[Rows] = []
    if row.texts:
        for name, text in occlude_words(row.texts[0]):
            names.append(name)
            copies.append(replace(row, texts=[text]))
    elif row.images:
        pixels, regions = occlude_regions(row.images[0])
        row, names = replace(row, images=[pixels]), [name for name, _ in regions]
        copies = [replace(row, images=[occluded]) for _, occluded in regions]
    cells = format_cells(row, encoder.schema.table_columns, 0) if has_named_columns(encoder) else []
    rows = concatenate_rows([row, *copies, *[row] * len(cells)])
    return Occlusions(names + cells, rows, [-1] * (1 + len(copies)) + list(range(len(cells))))


def remove_columns(encoder: Encoder, x: Tensor, removed_columns: list[int]) -> Tensor:
    """Zero the features of one table column in each encoded row, which is an average number and no category.

    An empty cell would not do: a model that has learned no empty cells extrapolates for them.
    """
    if not has_named_columns(encoder):
        return x
    table, layout = encoder.table, encoder.layout
    base_columns = [column for column in table.column_order if column < table.base_column_count]
    columns = torch.tensor([*base_columns, *range(table.base_column_count, len(table.column_order))])
    feature_columns = torch.cat([torch.full((layout.embedding_size,), -2), columns[list(layout.feature_columns)]])
    return x.masked_fill(feature_columns == torch.tensor(removed_columns)[:, None], 0)
