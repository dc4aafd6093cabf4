"""Shuffles that can be read at any place without being built."""

from __future__ import annotations

import numpy as np

from ..utils.hashing import hash_at, hashes_at

# A Feistel network mixes a few bits poorly, and small sizes are cheap to sort.
_SORT_UP_TO = 4096
_ROUNDS = 8


def shuffled(size: int, key: int) -> np.ndarray:
    """Return a whole permutation of ``range(size)``, chosen by ``key``."""
    return hashes_at(key, np.arange(size)).argsort()


def permute(places: np.ndarray, size: int, key: int) -> np.ndarray:
    """Return the values at ``places`` of a permutation of ``range(size)``.

    >>> sorted(permute(np.arange(5000), 5000, key=1)) == list(range(5000))
    True
    """
    if size <= _SORT_UP_TO:
        return shuffled(size, key)[places]
    bit_count = (size - 1).bit_length()
    values = _feistel(places.astype(np.uint64), bit_count, key)
    # The network permutes a power of two. Following its cycles until they come back
    # below `size` gives a permutation of the smaller range.
    outside = np.flatnonzero(values >= size)
    while len(outside):
        values[outside] = _feistel(values[outside], bit_count, key)
        outside = outside[values[outside] >= size]
    return values.astype(np.int64)


def _feistel(values: np.ndarray, bit_count: int, key: int) -> np.ndarray:
    high_bits, low_bits = bit_count - bit_count // 2, bit_count // 2
    high, low = values >> np.uint64(low_bits), values & _ones(low_bits)
    for number in range(_ROUNDS):
        noise = hashes_at(hash_at(key, number), low) & _ones(high_bits)
        high, low = low, high ^ noise
        high_bits, low_bits = low_bits, high_bits
    return (high << np.uint64(low_bits)) | low


def _ones(bit_count: int) -> np.uint64:
    return np.uint64(2**bit_count - 1)
