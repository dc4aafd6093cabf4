import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mmext_omni.utils.hashing import (
    derive_key,
    hash_at,
    hashes_at,
    uniform_at,
    uniforms_at,
)


@given(st.integers(0, 2**64 - 1), st.lists(st.integers(0, 2**62), min_size=1))
def test_arrays_agree_with_scalars(key, positions):
    array = np.array(positions)
    assert hashes_at(key, array).tolist() == [hash_at(key, p) for p in positions]
    assert uniforms_at(key, array).tolist() == [uniform_at(key, p) for p in positions]


def test_it_is_splitmix64():
    assert hash_at(0, 1) == 0xE220A8397B1DCDAF


def test_parts_do_not_run_together():
    assert derive_key(1, 23) != derive_key(12, 3)
