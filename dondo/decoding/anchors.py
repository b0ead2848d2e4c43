"""Coarse alignment of a hypothesis to a long text, by k-gram seeds and their longest monotonic chain."""

from bisect import bisect_left

import numpy as np

SEED_LENGTH = 7
MAX_SEED_OCCURRENCES = 4  # More frequent k-grams are ignored, which keeps the seed count linear.
# A seed needs support from another, at least MIN_SUPPORT_DISTANCE tokens away, in the same bucket of hypothesis indices
# and diagonals. A common word that occurs in both sequences has none.
BUCKET_LENGTH, BUCKET_DIAGONALS, MIN_SUPPORT_DISTANCE = 256, 32, 24
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def find_anchors(hypothesis: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return [anchors, 2] indices at which two token sequences match. Neither column decreases."""
    seeds = _find_seeds(_hash_kgrams(hypothesis), _hash_kgrams(reference))
    seeds = seeds[_has_support(seeds)]
    seeds = seeds[np.lexsort((-seeds[:, 1], seeds[:, 0]))]  # So that the chain has one seed per hypothesis index.
    return seeds[_find_longest_increasing_subsequence(seeds[:, 1].tolist())]


def estimate_error_rate(hypothesis: np.ndarray, reference: np.ndarray, anchors: np.ndarray) -> float:
    """Estimate the token error rate from how often the token after a seed differs. It is 0.4 without anchors."""
    following = anchors + SEED_LENGTH
    following = following[(following < (len(hypothesis), len(reference))).all(axis=1)]
    error_count = np.count_nonzero(hypothesis[following[:, 0]] != reference[following[:, 1]])
    return float((error_count + 4) / (len(following) + 10))


def _hash_kgrams(tokens: np.ndarray) -> np.ndarray:
    hashes = np.zeros(max(len(tokens) - SEED_LENGTH + 1, 0), np.uint64)
    for offset in range(SEED_LENGTH):
        hashes = hashes * _HASH_MULTIPLIER + tokens[offset : offset + len(hashes)].astype(np.uint64)
    return hashes


def _find_seeds(hypothesis_hashes: np.ndarray, reference_hashes: np.ndarray) -> np.ndarray:
    order = reference_hashes.argsort(kind="stable")
    sorted_hashes = reference_hashes[order]
    starts = sorted_hashes.searchsorted(hypothesis_hashes)
    counts = sorted_hashes.searchsorted(hypothesis_hashes, "right") - starts
    counts[counts > MAX_SEED_OCCURRENCES] = 0
    indices, occurrences = np.nonzero(counts[:, None] > np.arange(MAX_SEED_OCCURRENCES))
    return np.stack([indices, order[starts[indices] + occurrences]], axis=1)


def _has_support(seeds: np.ndarray) -> np.ndarray:
    indices, diagonals = seeds[:, 0], seeds[:, 1] - seeds[:, 0]
    keys = (indices // BUCKET_LENGTH << 32) + diagonals // BUCKET_DIAGONALS
    _, first_seeds, buckets = np.unique(keys, return_index=True, return_inverse=True)
    last_indices = np.zeros(len(first_seeds), np.int64)
    np.maximum.at(last_indices, buckets, indices)
    return (last_indices - indices[first_seeds] >= MIN_SUPPORT_DISTANCE)[buckets]


def _find_longest_increasing_subsequence(values: list[int]) -> list[int]:
    """Return the indices of the subsequence."""
    tails: list[int] = []  # For each length, the index of the smallest value that ends a subsequence.
    predecessors = []
    for index, value in enumerate(values):
        length = bisect_left(tails, value, key=values.__getitem__)
        predecessors.append(tails[length - 1] if length else -1)
        tails[length : length + 1] = [index]
    chain, index = [], tails[-1] if tails else -1
    while index >= 0:
        chain.append(index)
        index = predecessors[index]
    return chain[::-1]
