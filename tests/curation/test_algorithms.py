import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lifelong.curation import clustering, selection
from lifelong.curation.auditing import compute_held_out_distances
from lifelong.curation.occlusion import occlude_words


def test_compute_held_out_distances_matches_recomputed_means():
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(7, 3, generator=generator), torch.tensor([0, 0, 0, 1, 1, 1, 2])
    weights = torch.rand(7, generator=generator).double() + 0.5
    membership = torch.eye(3)[y] * weights[:, None]
    distances = compute_held_out_distances(x, y, weights, membership.sum(0), membership.T @ x.double())
    for row in range(7):
        others = membership.index_fill(0, torch.tensor(row), 0)
        expected = (x[row] - others.T @ x.double() / others.sum(0)[:, None]).square().sum(1).nan_to_num(torch.inf)
        assert distances[row].tolist() == pytest.approx(expected.tolist(), rel=1e-4)


def test_find_clusters_beyond_sample_size_assigns_remaining_rows(monkeypatch):
    monkeypatch.setattr(clustering, "MAX_SAMPLE_SIZE", 60)
    groups = np.repeat(np.arange(4), [100, 120, 80, 20])  # known, two new labels, and outliers
    x = torch.randn(320, 64, generator=torch.Generator().manual_seed(0))
    x = x * torch.tensor([1, 0.8, 0.8, 9])[groups, None] + 30 * torch.eye(64)[groups]
    thresholds = clustering.estimate_thresholds(x.__getitem__, 0 * groups, groups == 0, None)
    clusters = clustering.find_clusters(x.__getitem__, np.where(groups, 0.0, 0.5), thresholds, 0.05, 6)
    assert [set(groups[rows]) for rows in clusters] == [{1}, {2}]
    assert sum(map(len, clusters)) > 190


def test_select_diverse_rows_passes_over_uncertain_near_duplicates():
    x = torch.randn(300, 16, generator=torch.Generator().manual_seed(0))
    x[:100] = 0.01 * x[:100]
    indices = selection.select_diverse_rows(x.__getitem__, np.linspace(0, 1, 300), 5)
    assert (indices < 100).sum() == 1 and indices.max() < 160


@given(st.lists(st.integers(0, 5), min_size=1, max_size=30), st.integers(1, 40))
def test_select_diverse_rows_returns_count_distinct_indices(values, count):
    x = torch.tensor(values).float()[:, None]
    indices = selection.select_diverse_rows(x.__getitem__, np.array(values) / 5, count)
    assert len(set(indices)) == len(indices) == min(count, len(values))


@pytest.mark.parametrize(
    ("text", "expected"),
    [("don't 丢卡 👍", ["don't", "丢", "卡", "👍"]), ("मेरा कार्ड।", ["मेरा", "कार्ड"]), ("?!", [])],
)
def test_occlude_words_splits_each_script(text, expected):
    assert [word for word, _ in occlude_words(text)] == expected


def test_occlude_words_long_text_removes_each_word_in_one_of_few_runs():
    words = [f"w{index}" for index in range(500)]
    occlusions = occlude_words(" ".join(words))
    removed = [word for _, text in occlusions for word in set(words) - set(text.split())]
    assert len(occlusions) <= 48 and sorted(removed) == sorted(words)
