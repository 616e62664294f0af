"""Whether table rows without IDs that equal learned rows are the same observations, or coincide by chance."""

import math

import numpy as np
import torch

from lifelong.core.fingerprints import combine_columns

_MAX_CHANCE = 0.01  # of the overlap, if all rows were separate observations
_MIN_EXCESS_RATIO = 3  # of the overlap to its expectation, which a shift in the distribution can raise
_MAX_BLOCK_CHANCE = 1e-4  # lower, because several blocks are tested
_MIN_DISTINCTIVE_SIZE = 10  # a smaller dataset can recur by chance, so only an immediate repetition counts


def has_precise_numbers(sample: np.ndarray) -> bool:
    """Return whether `sample` has a number of three or more significant digits, as a measurement does."""
    return any(float(f"{value:.2g}") != value for value in np.unique(sample[np.isfinite(sample)])[:1000].tolist())


def _is_overlap_significant(learned_keys: np.ndarray, keys: np.ndarray, is_precise: bool) -> bool:
    """Test whether the dataset repeats more of the inputs that were learned exactly once than chance explains."""
    distinct_keys, learned_counts = np.unique(learned_keys, return_counts=True)
    counts, unique_keys = np.unique(keys, return_counts=True)[1], distinct_keys[learned_counts == 1]
    hit_count = int(np.isin(unique_keys, keys).sum())
    if not hit_count:
        return False
    # An upper bound on the Good-Turing probability of an input that was seen once. Coarse inputs may collide even if
    # none has yet.
    collision_count = 2 * int((learned_counts > 1).sum() + (counts > 1).sum()) + (0 if is_precise else 1)
    probability = collision_count / (len(unique_keys) * len(learned_keys) + int((counts == 1).sum()) * len(keys))
    expected_count = -len(unique_keys) * math.expm1(-probability * len(keys))
    chance = torch.special.gammainc(torch.tensor(float(hit_count)), torch.tensor(expected_count))  # the Poisson tail
    return hit_count >= _MIN_EXCESS_RATIO * expected_count and float(chance) < _MAX_CHANCE


def _compute_multiset_chance(keys: np.ndarray) -> float:
    """Return the probability that as many draws from the distribution of `keys` give exactly their counts."""
    counts, total = torch.from_numpy(np.unique(keys, return_counts=True)[1]).double(), len(keys)
    return math.exp(math.lgamma(total + 1) + float((counts * (counts / total).log() - (counts + 1).lgamma()).sum()))


def summarize_datasets(entries: np.ndarray, hashes: np.ndarray) -> list[tuple[int, int]]:
    """Return the row count of each dataset in `entries`, and the sum of its `hashes` modulo 2⁶⁴."""
    _, inverse_indices, counts = np.unique(entries["dataset_id"], return_inverse=True, return_counts=True)
    sums = np.zeros(len(counts), np.int64)
    np.add.at(sums, inverse_indices, hashes)
    return list(zip(counts.tolist(), sums.tolist(), strict=True))


def find_reexported_rows(
    learned: np.ndarray, learned_labels: np.ndarray, keys: np.ndarray, labels: np.ndarray, is_precise: bool
) -> np.ndarray:
    """Return which rows of a dataset evidently come from an export that the model has learned.

    `learned` has all entries of the model, and `keys` one per row of the dataset. Labels are integer codes.
    """
    is_reexported = np.ones(len(keys), bool)
    if _is_overlap_significant(learned["key"], keys, is_precise):
        return is_reexported
    signature = len(keys), int(combine_columns(keys, labels, keys).sum())
    signatures = summarize_datasets(learned, combine_columns(learned["key"], learned_labels, learned["key"]))
    if signature in (signatures if len(keys) >= _MIN_DISTINCTIVE_SIZE else signatures[-1:]):
        return is_reexported
    # Where rows often coincide, a growing export still starts or ends with all learned rows, or with one dataset's.
    is_reexported[:] = False
    for row_count, key_sum in [(len(learned), int(learned["key"].sum())), *summarize_datasets(learned, learned["key"])]:
        for block in (slice(row_count), slice(-row_count, None)) if row_count <= len(keys) else ():
            if keys[block].sum() == key_sum and _compute_multiset_chance(keys[block]) < _MAX_BLOCK_CHANCE:
                is_reexported[block] = True
    return is_reexported
