import pytest

from lifelong.linear import relevance


@pytest.fixture
def untuned_penalties(monkeypatch):
    """Solve with the initial penalties, for tests that learn often and compare only the sums."""
    monkeypatch.setattr(relevance, "_MAX_ITERATION_COUNT", 0)
