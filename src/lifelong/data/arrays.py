"""Parsing of columns whose cells are vectors or arrays."""

import re

import numpy as np

from lifelong.data.cells import get_cell_text, is_missing
from lifelong.data.source import Column, convert_tensor
from lifelong.errors import DataError

_VECTOR_START_PATTERN = re.compile(r"\[\s*[-+]?(?:\d+\.\d*(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+|\d+)[,\s]")
_MIN_TEXT_VECTOR_SIZE = 8  # a shorter list in a text cell, such as "[0, 5]", is more likely a category


def _split_vector(text: str) -> list[str]:
    """Split a vector as JSON, Python or NumPy prints it."""
    return text.strip().removeprefix("[").removesuffix("]").replace(",", " ").split()


def is_array(cell: object) -> bool:
    """Return whether `cell` is a list, an array, or the text of a vector."""
    if isinstance(cell, str):
        is_list = bool(_VECTOR_START_PATTERN.match(cell)) and cell.rstrip().endswith("]")
        return is_list and (len(_split_vector(cell)) >= _MIN_TEXT_VECTOR_SIZE or " ... " in cell)
    return isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0


def _parse_array(cell: object) -> np.ndarray | None:
    if isinstance(cell, str):
        return None if is_missing(cell.strip()) else np.array(_split_vector(cell), np.float32)
    if not is_array(cell) and not get_cell_text(cell):
        return None
    array = np.asarray(convert_tensor(cell), np.float32)
    return array if array.size else None


def stack_arrays(cells: Column, location: str, shape: tuple[int, ...] | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the float32 arrays (rows, ...), with zeros for empty cells, and a mask of those cells.

    `shape` is that of the column's earlier cells, if any.
    """
    try:
        with np.errstate(over="ignore"):
            if isinstance(cells, np.ndarray) and cells.ndim > 1:
                stacked, is_empty = cells.astype(np.float32), np.zeros(len(cells), bool)
            else:
                arrays = list(map(_parse_array, cells))
                shapes = list(dict.fromkeys(array.shape for array in arrays if array is not None))
                shapes = shapes or ([shape] if shape else [])
                if len(shapes) != 1:
                    raise ValueError(f"got {shapes[0]} and {shapes[1]}" if shapes else "all cells are empty")
                stacked = np.stack([np.zeros(shapes[0], np.float32) if array is None else array for array in arrays])
                is_empty = np.array([array is None for array in arrays])
    except (ValueError, TypeError, OverflowError) as error:
        raise DataError(f"{location}: arrays must be numeric and have the same shape ({str(error)[:80]}).") from None
    if not np.isfinite(stacked).all():
        raise DataError(f"{location}: arrays must be finite, but they contain NaN or infinity.")
    return stacked, is_empty
