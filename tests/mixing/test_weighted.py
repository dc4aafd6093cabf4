import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmext_omni import ConfigError
from tests.support.mixes import bound, letters, weighted

WEIGHTS = st.lists(st.just(0.0) | st.floats(0.001, 100), min_size=1, max_size=8).filter(
    any
)


@pytest.mark.parametrize(
    ('settings', 'share'),
    [
        (dict(), 1 / 2),
        (dict(weights=[1, 3]), 1 / 4),
        (dict(weights=dict(b=1, a=0)), 0),
        (dict(weights='size'), 1 / 3),
        (dict(weights=[1, 9], temperature=2), 1 / 4),
        (dict(weights=[1e6, 1], temperature=0.001), 1),
    ],
)
def test_weights_are_shares_of_steps(settings, share):
    mix = bound(weighted(**settings), max_iters=8000)
    assert mix.count_batches(0, 8000)['a'] == pytest.approx(8000 * share)
    assert letters(mix).count('a') / 8000 == pytest.approx(share, abs=0.02)


def test_random_order_follows_the_seed_and_the_iteration_alone():
    first, again, other = (bound(weighted(), seed=seed) for seed in (1, 1, 2))
    assert letters(first)[37:] == letters(again, start=37)
    assert letters(first) != letters(other)


@given(WEIGHTS)
def test_even_order_stays_within_one_draw(weights):
    mix = bound(weighted(weights=weights, order='even'), [4] * len(weights), 200)
    shares = np.array(weights) / sum(weights)
    counts = np.zeros(len(weights))
    for draws, letter in enumerate(letters(mix), 1):
        counts[ord(letter) - 97] += 1
        assert np.abs(counts - draws * shares).max() < 1
    assert not counts[shares == 0].any()


@pytest.mark.parametrize('order', ['random', 'even'])
@pytest.mark.parametrize('how', [dict(hold=3), dict()])
def test_hold_defaults_to_the_accumulation_window(order, how):
    mix = bound(
        weighted(order=order, **how), max_iters=99, accumulation=5 if how else 3
    )
    assert all(len(list(run)) % 3 == 0 for _, run in itertools.groupby(letters(mix)))
    assert set(letters(mix)) == {'a', 'b'}


@pytest.mark.parametrize(
    ('settings', 'message'),
    [
        (dict(temperature=0), 'temperature must be a number above 0, but is 0'),
        (dict(order='evn'), "Did you mean 'even'"),
        (dict(hold=0), 'hold must be a whole number'),
        (dict(weights='sizes'), "Did you mean 'size'"),
        (dict(wieghts=[1, 1]), "unknown key 'wieghts'. Did you mean 'weights'"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ConfigError, match=message):
        bound(weighted(**settings))


def test_size_needs_every_size():
    with pytest.raises(ConfigError, match="rows of source 'b'"):
        bound(weighted(weights='size'), rows=(4, None))
