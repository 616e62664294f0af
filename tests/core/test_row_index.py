import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lifelong.core import row_index
from lifelong.core.fingerprints import pair_equal_values
from lifelong.core.row_index import ENTRY_TYPE, RowIndex
from lifelong.storage.archive import serialize_tree

KEY_LISTS = st.lists(st.integers(-5, 5), max_size=12)


@given(st.lists(KEY_LISTS, max_size=6), KEY_LISTS)
def test_find_and_remove_entries_match_list_of_entries(batches, keys):
    index, expected = RowIndex(), []
    for dataset_id, batch in enumerate(batches):
        added = [(key, 0, 0, 300 * dataset_id, dataset_id, -dataset_id) for key in batch]
        index.segments += [row_index.pack_entries(np.array(added, ENTRY_TYPE))] if dataset_id % 2 else []
        index.add_entries(np.array([] if dataset_id % 2 else added, ENTRY_TYPE))
        expected += added
    entries, positions = index.find_entries(np.array(keys, np.int64))
    assert sorted(entries.tolist()) == sorted(entry for entry in expected if entry[0] in keys)
    index.remove_entries(positions)
    assert sorted(index.read_entries().tolist()) == sorted(entry for entry in expected if entry[0] not in keys)


@given(KEY_LISTS, KEY_LISTS)
def test_pair_equal_values_finds_multiset_intersection(left, right):
    hashes = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 11)
    left_indices, right_indices = pair_equal_values(hashes[left], hashes[right])
    assert [left[index] for index in left_indices] == [right[index] for index in right_indices]
    expected_count = sum(min(left.count(value), right.count(value)) for value in set(left))
    assert len(set(left_indices)) == len(set(right_indices)) == expected_count


def test_million_entries_take_under_20_megabytes_and_one_row_rewrites_few():
    index, entries, rng = RowIndex(), np.zeros(10**6 + 1, ENTRY_TYPE), np.random.default_rng(0)
    for name, limit in {"key": 2**63, "identifier": 2**31, "class_index": 20_000, "dataset_id": 30_000}.items():
        entries[name] = rng.integers(0, limit, len(entries))
    index.add_entries(entries[1:])
    assert len(serialize_tree(index.state_dict())) < 16_100_000
    previous_ids = set(map(id, segments := index.segments))
    index.add_entries(entries[:1])
    assert [len(segment["key"]) for segment in index.segments if id(segment) not in previous_ids] == [1]
    assert len(index.segments) == len(segments) + 1
