"""The scaling of table columns across datasets."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lifelong.data.rows import Rows
from lifelong.encoders.table import TableScaler

DATASETS = st.lists(st.lists(st.integers(-(10**6), 10**6), min_size=1, max_size=30), min_size=2, max_size=5)


@given(DATASETS, st.booleans())
def test_update_with_later_dataset_preserves_earlier_scaled_values(datasets, use_linear):
    scaler, scaled_by_value = TableScaler(is_categorical=[False], column_order=[0], use_linear=use_linear), {}
    for sample in (np.array(dataset)[:, None] / 7 for dataset in datasets):
        scaler.update(sample, len(sample))
        values = np.array(sorted({*scaled_by_value, *sample[:, 0]}))
        scaled_values = scaler.transform(Rows(numbers=values[:, None], is_blank=np.zeros(len(values), bool)))[:, 0]
        assert (scaled_values.diff() >= 0).all()
        for value, scaled in zip(values, scaled_values.tolist(), strict=True):
            assert scaled_by_value.setdefault(value, scaled) == pytest.approx(scaled, abs=1e-6)


@given(DATASETS, st.booleans())
def test_update_stores_no_exact_cell_value(datasets, use_linear):
    scaler = TableScaler(is_categorical=[False], column_order=[0], use_linear=use_linear)
    for dataset in datasets:
        scaler.update(np.array(dataset)[:, None] / 100, len(dataset))
    inputs = scaler.knots[0][0]
    assert (np.diff(inputs) > 0).all()
    assert not set(inputs) & {value / 100 for dataset in datasets for value in dataset}
