import random
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import stats

from mmext_omni import ConfigError, OmniSampler
from mmext_omni.samplers.permutation import permute
from tests.support.ranks import on_each_rank

SEEDS = st.integers(0, 2**31)
KINDS = st.sampled_from([dict(), dict(shuffle=False), dict(replace=True)])


@given(st.integers(1, 20) | st.integers(4000, 20000), SEEDS)
@example(4097, 0)
@example(65536, 0)
@example(65537, 0)
def test_a_pass_is_a_permutation(size, seed):
    assert sorted(OmniSampler(range(size), seed=seed)) == list(range(size))


@pytest.mark.parametrize('size', [2, 3, 4])
def test_tiny_shuffles_are_uniform(size):
    sampler, counts = OmniSampler(range(size), seed=0), Counter()
    for epoch in range(2400):
        sampler.set_epoch(epoch)
        counts[tuple(sampler)] += 1
    assert len(counts) == np.prod(range(1, size + 1))
    assert stats.chisquare(list(counts.values())).pvalue > 0.001


@pytest.mark.parametrize('size', [4097, 65537, 10**9])
def test_large_shuffles_are_well_mixed(size):
    places = np.arange(4096)
    first, second = (permute(places, size, key) * 8 // size for key in (1, 2))
    for left, right in [
        (places // 512, first),
        (first[:-1], first[1:]),
        (first, second),
    ]:
        assert (
            stats.chisquare(np.bincount(left * 8 + right, minlength=64)).pvalue > 0.001
        )
    low_bits = permute(places, size, 3) % 8
    assert stats.chisquare(np.bincount(places % 8 * 8 + low_bits)).pvalue > 0.001


def test_a_billion_rows_need_little_memory():
    tracemalloc.start()
    next(iter(OmniSampler(range(10**9), seed=0)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


@given(st.integers(1, 40), st.integers(1, 7), st.booleans(), KINDS, SEEDS)
def test_ranks_stride_through_one_global_order(size, world_size, round_up, kind, seed):
    def make():
        return OmniSampler(range(size), round_up=round_up, seed=seed, **kind)

    samplers = on_each_rank(make, world_size)
    parts = [list(sampler) for sampler in samplers]
    assert [len(part) for part in parts] == [len(sampler) for sampler in samplers]
    assert [parts[n % world_size][n // world_size] for n in range(size)] == list(make())
    if round_up:
        assert {len(part) for part in parts} == {-(-size // world_size)}
    else:
        assert sum(map(len, parts)) == size


@given(
    st.integers(1, 30000), st.integers(1, 3), st.floats(0, 1), KINDS, st.integers(0, 9)
)
def test_seeking_equals_skipping(size, world_size, fraction, kind, epoch):
    sampler = on_each_rank(
        lambda: OmniSampler(range(size), seed=1, **kind), world_size
    )[-1]
    sampler.set_epoch(epoch)
    start = int(fraction * len(sampler))
    assert list(sampler.iter_from(start)) == list(sampler)[start:]


def test_order_follows_seed_and_epoch_and_no_global_generator():
    def order(seed, epoch):
        sampler = OmniSampler(range(50), seed=seed)
        sampler.set_epoch(epoch)
        return list(sampler)

    def states():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
        )

    before, first = states(), order(0, 1)
    assert states() == before
    random.seed(5), np.random.seed(5), torch.manual_seed(5)
    assert order(0, 1) == first
    assert first not in (order(0, 0), order(1, 0), order(1, 1))


def test_replacement_repeats_about_a_third():
    assert len(
        set(OmniSampler(range(9000), replace=True, seed=0))
    ) / 9000 == pytest.approx(0.632, abs=0.02)


class Labelled(list):
    @property
    def labels(self):
        return self


def test_weights():
    counts = Counter(
        row % 3 for row in OmniSampler(range(9000), weights=[0, 1, 3] * 3000, seed=0)
    )
    assert (counts[0], counts[1] / 9000) == (0, pytest.approx(0.25, abs=0.02))
    data = Labelled(['rare'] * 90 + ['common'] * 8910)
    rare = sum(row < 90 for row in OmniSampler(data, weights='class_balanced', seed=0))
    assert rare / 9000 == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(
    ('size', 'settings', 'message'),
    [
        (0, dict(), 'empty dataset'),
        (3, dict(weights=[1, 2]), r"shape \(2,\).*dataset's 3 rows"),
        (2, dict(weights=[1, -2]), 'is -2.0 at row 1'),
        (2, dict(weights=[float('nan'), 1]), 'is nan at row 0'),
        (2, dict(weights=[0, 0]), '0 for every row'),
        (2, dict(weights='balanced'), "Did you mean 'class_balanced'"),
        (2, dict(weights='class_balanced'), 'found no labels on range'),
        (2, dict(weights=[1, 1], replace=False), 'Remove replace=False'),
        (2, dict(replace=True, shuffle=False), 'draw at random'),
    ],
)
def test_bad_settings(size, settings, message):
    with pytest.raises(ConfigError, match=message):
        OmniSampler(range(size), seed=0, **settings)
