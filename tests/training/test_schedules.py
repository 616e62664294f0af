"""Learning rate schedules."""

import pytest

from lifelong.training.schedules import SCHEDULES


def test_cyclic_schedule_is_triangular():
    assert [SCHEDULES["cyclic"](cycles) for cycles in (0, 0.25, 0.5, 1)] == pytest.approx([0.001, 0.5005, 1, 0.001])
