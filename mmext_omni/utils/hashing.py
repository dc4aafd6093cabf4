"""Stateless randomness: every random choice is a hash of a key and a position.

Stored cursors rely on these values. Changing one changes what a resumed run sees.
"""

from __future__ import annotations

import hashlib

import numpy as np

_MASK = 2**64 - 1
# The constants of the SplitMix64 generator.
_STRIDE = 0x9E3779B97F4A7C15
_MULTIPLIER_1 = 0xBF58476D1CE4E5B9
_MULTIPLIER_2 = 0x94D049BB133111EB


def derive_key(*parts: int | str) -> int:
    """Hash ``parts`` to a 64-bit key, the same in every process and machine."""
    text = '\0'.join(map(str, parts))
    digest = hashlib.blake2b(text.encode(), digest_size=8).digest()
    return int.from_bytes(digest, 'little')


def hash_at(key: int, position: int) -> int:
    """Return the 64 random bits at ``position`` of the stream that ``key`` names."""
    bits = (key + position * _STRIDE) & _MASK
    bits = ((bits ^ (bits >> 30)) * _MULTIPLIER_1) & _MASK
    bits = ((bits ^ (bits >> 27)) * _MULTIPLIER_2) & _MASK
    return bits ^ (bits >> 31)


def hashes_at(key: int, positions: np.ndarray) -> np.ndarray:
    """Return ``hash_at`` for each of an array of positions."""
    bits = positions.astype(np.uint64) * np.uint64(_STRIDE) + np.uint64(key)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(_MULTIPLIER_1)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(_MULTIPLIER_2)
    return bits ^ (bits >> np.uint64(31))


def uniform_at(key: int, position: int) -> float:
    """Return a number in [0, 1), from the top 53 bits of ``hash_at``."""
    return (hash_at(key, position) >> 11) / 2**53


def uniforms_at(key: int, positions: np.ndarray) -> np.ndarray:
    """Return ``uniform_at`` for each of an array of positions."""
    return (hashes_at(key, positions) >> np.uint64(11)) / 2.0**53
