"""Vector columns."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

from lifelong import DataError
from tests.data.support import parse_rows, write_text

VECTORS = np.arange(24, dtype=np.float32).reshape(3, 8) / 4
LABELS = ["a", "b", "c"]


@pytest.mark.parametrize("has_null", [False, True])
def test_vector_column_in_any_format_parses_to_arrays(tmp_path, has_null):
    expected, cells = VECTORS.copy(), VECTORS.tolist()
    if has_null:
        expected[0], cells[0] = 0, None
    columns = {"embedding": cells, "label": LABELS}
    frame = pd.DataFrame(columns | {"embedding": [cell and np.array(cell) for cell in cells]})
    frame.to_parquet(tmp_path / "a.parquet")
    sources = [
        *(columns, frame, pl.DataFrame(columns), tmp_path / "a.parquet"),
        columns | {"embedding": [cell and torch.tensor(cell, dtype=torch.bfloat16) for cell in cells]},
        write_text(tmp_path, frame.to_csv(index=False), "numpy.csv"),
        write_text(tmp_path, pd.DataFrame(columns).to_csv(index=False), "list.csv"),
        write_text(tmp_path, json.dumps(pl.DataFrame(columns).to_dicts()), "a.json"),
    ]
    for rows in map(parse_rows, sources):
        np.testing.assert_array_equal(rows.arrays, expected)
        assert rows.is_blank.tolist() == [has_null, False, False]


def test_vector_column_and_matrix_are_interchangeable():
    vector_data = {"embedding": list(VECTORS), "label": LABELS}
    table_data = {f"x{index}": column for index, column in enumerate(VECTORS.T)} | {"label": LABELS}
    np.testing.assert_array_equal(parse_rows(VECTORS, vector_data, is_labeled=False).arrays, VECTORS)
    np.testing.assert_array_equal(parse_rows(vector_data, table_data).numbers, VECTORS)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([[1, 2], [1]], r"got \(2,\) and \(1,\)"),
        ([[1], [1e300]], "must be finite"),
        ([["a"], ["b"]], "must be numeric"),
        ([str(np.arange(2000.0))] * 2, r"\.\.\."),
    ],
    ids=["ragged", "overflow", "words", "abbreviated"],
)
def test_vector_column_invalid_cells_raises_error_naming_column(cells, message):
    with pytest.raises(DataError, match=f'column "embedding": .*{message}'):
        parse_rows({"embedding": cells, "label": ["a", "b"]})
