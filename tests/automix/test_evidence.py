import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmext_omni import AutoMix, WeightedMix
from mmext_omni.automix.evidence import OWN_HEAD_WEIGHT, Evidence, ProbeResult
from mmext_omni.mixing import RunShape, SourceShape

NAMES = ['main', 'a', 'b']
readings = st.builds(
    ProbeResult,
    st.dictionaries(st.sampled_from(NAMES), st.floats(-1, 1)),
    st.sets(st.sampled_from(NAMES[1:])),
)


def bound(mix, max_iters=200, **options):
    mix.bind(RunShape([SourceShape(n, 8, 4) for n in NAMES], max_iters, **options))
    return mix


def weights_after(rounds, noise=0.02, evidence=None, sizes=(0.01, 0.01), **means):
    random, evidence = np.random.default_rng(0), evidence or Evidence()
    for _ in range(rounds):
        values = {name: mean + noise * random.normal() for name, mean in means.items()}
        evidence = evidence.after(ProbeResult(values), 'main')
    return evidence, evidence.weights('main', dict(zip('ab', sizes)))


@given(st.lists(readings, max_size=20))
def test_whatever_is_read_the_shares_are_shares_and_the_target_keeps_one(all_readings):
    mix, memory = bound(AutoMix()), None
    for iteration, reading in enumerate(all_readings):
        _, memory = mix.choose(iteration, memory)
        before = repr(memory)
        learnt = mix.learn(memory, reading)
        assert repr(memory) == before
        shares = mix.shares(memory := learnt)
        assert math.isclose(sum(shares.values()), 1)
        assert min(shares.values()) >= 0
        assert shares['main'] >= 1 / (1 + 3.1 + max(1, OWN_HEAD_WEIGHT))


@given(st.integers(1, 12), st.integers(0, 60))
def test_rounds_are_counted_as_they_fall(interval, iteration):
    mix = bound(AutoMix(interval=interval))
    assert mix.rounds_before(iteration) == sum(map(mix.is_due, range(iteration)))


@given(st.lists(readings, min_size=1, max_size=40), st.integers(0, 50))
def test_the_found_schedule_gives_each_source_the_steps_that_it_had(rounds, start):
    mix, memory = bound(AutoMix(), start + 5 * len(rounds)), None
    for number in range(5 * len(rounds)):
        _, memory = mix.choose(start + number, memory)
        if number % 5 == 0:
            memory = mix.learn(memory, rounds[number // 5])
    schedule = dict(by='fraction', points=mix.found(memory, mix.run.max_iters))
    replay = bound(WeightedMix(schedule=schedule), 5 * len(rounds))
    counts = replay.count_batches(0, 5 * len(rounds))
    assert list(counts.values()) == pytest.approx(memory['counts'])


def test_a_source_comes_in_on_strong_evidence_and_leaves_once_it_disagrees():
    evidence, weights = weights_after(8, main=0.3, a=0.2, b=-0.1)
    assert weights == dict(a=pytest.approx(1, abs=0.05), b=0)
    evidence, weights = weights_after(40, 0.002, evidence, main=0.3, a=0.01, b=0.01)
    assert weights['a'] > 0.9 and weights['b'] == 0
    assert weights_after(8, 0.002, evidence, main=0.3, a=-0.1, b=0)[1] == dict(a=0, b=0)


def test_two_probes_prove_nothing():
    assert weights_after(2, main=0.3, a=0.3, b=0.3)[1] == dict(a=0, b=0)


def test_the_better_of_two_helpers_gets_most():
    weights = weights_after(20, 0.001, main=0.3, a=0.2, b=0.1)[1]
    assert weights['a'] == pytest.approx(4 * weights['b'], rel=0.05)


#: As a pretrained ResNet-18 starts on street scenes.
FAINT = dict(noise=0.001, main=0.024, a=0.02, b=0.005)


@pytest.mark.parametrize('size, weight', [(0.5, 0.5), (12, 3)])
def test_a_like_source_is_read_as_often_as_the_target(size, weight):
    evidence, weights = weights_after(8, sizes=(size, 12), **FAINT)
    assert weights['a'] == weight and weights['b'] < 0.02
    evidence, weights = weights_after(30, 0.007, evidence, (size, 12), main=0, a=0, b=0)
    assert weights['a'] == weight
    evidence, weights = weights_after(30, 0.007, evidence, main=0, a=-0.03, b=0)
    assert weights['a'] == 0
    assert weights_after(8, 0.001, evidence, (12, 12), main=0, a=0, b=0)[1]['a'] == 0


def test_like_sources_share_their_cap_by_size():
    weights = weights_after(8, sizes=(8, 4), **dict(FAINT, b=0.02))[1]
    assert weights == dict(a=2, b=1)


def test_evidence_that_was_stored_without_its_first_rounds_makes_no_source_like():
    stored = vars(weights_after(8, **FAINT)[0])
    del stored['first']
    weights = weights_after(8, evidence=Evidence(**stored), sizes=(12, 12), **FAINT)[1]
    assert weights['a'] < 0.2
