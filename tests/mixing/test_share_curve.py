import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmext_omni import ConfigError
from tests.support.mixes import bound, letters, weighted

A, B = [1, 0], [0, 1]


@pytest.mark.parametrize('order', ['random', 'even'])
@pytest.mark.parametrize(
    ('by', 'at'), [('iter', 7), ('epoch', 0.5), ('fraction', 0.07)]
)
def test_a_stage_begins_exactly_at_its_point(order, by, at):
    schedule = dict(by=by, points=[(0, B), (at, A)])
    mix = bound(weighted(order=order, schedule=schedule), epoch_length=14)
    assert letters(mix) == 'b' * 7 + 'a' * 93
    assert mix.count_batches(0, 100) == dict(a=93, b=7)


def test_weights_hold_until_the_first_point():
    mix = bound(weighted(weights=B, schedule=dict(points=[(2, A)])), max_iters=4)
    assert letters(mix) == 'bbaa'


@st.composite
def schedules(draw):
    places = sorted(draw(st.sets(st.integers(0, 240), min_size=1, max_size=4)))
    weights = st.lists(st.integers(0, 5), min_size=3, max_size=3).filter(any)
    mode = draw(st.sampled_from(['stage', 'linear']))
    return dict(mode=mode, points=[(at / 2, draw(weights)) for at in places])


@given(schedules())
def test_even_order_follows_any_schedule(schedule):
    mix = bound(weighted(order='even', schedule=schedule), (4, 4, 4))
    each = np.array([list(mix.count_batches(i, i + 1).values()) for i in range(100)])
    assert list(mix.count_batches(0, 100).values()) == pytest.approx(each.sum(axis=0))
    drawn = np.eye(3)[[ord(letter) - 97 for letter in letters(mix)]]
    assert (each[drawn == 1] > 0).all()
    assert np.abs((drawn - each).cumsum(axis=0)).max() < len(schedule['points']) + 1


def test_linear_moves_between_the_normalised_points():
    mix = bound(weighted(schedule=dict(mode='linear', points=[(0, [9, 0]), (100, B)])))
    assert mix.count_batches(25, 26) == pytest.approx(dict(a=0.75, b=0.25))


def test_max_passes_lowers_only_what_would_repeat_too_often():
    mix = bound(weighted(weights=[2, 1, 3], max_passes=2), rows=(40, 4000, 4000))
    assert mix.count_batches(0, 100) == pytest.approx(dict(a=20, b=20, c=60))
    mix = bound(weighted(max_passes=dict(b=0.5)))
    assert mix.count_batches(0, 100) == pytest.approx(dict(a=90, b=10))


@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(1, 60)), min_size=1, max_size=5),
    st.floats(0.1, 1),
)
def test_caps_hold_and_fill_the_run(sources, fullness):
    weights, lengths = zip(*sources)
    iterations = max(int(3 * sum(lengths) * fullness), 1)
    cfg = weighted(weights=weights, max_passes=3, order='even')
    drawn = letters(bound(cfg, [4 * length for length in lengths], iterations))
    assert all(
        drawn.count(chr(97 + n)) <= 3 * length for n, length in enumerate(lengths)
    )


@pytest.mark.parametrize(
    ('settings', 'message'),
    [
        (
            dict(max_passes=2),
            'allows 60 iterations, but the run has 100. Multiply it by at least 1.67',
        ),
        (dict(max_passes=dict(c=1)), "max_passes: unknown source 'c'"),
        (dict(max_passes=0), 'must be a number above 0'),
        (dict(max_passes=9, schedule=dict(points=[(0, A)])), 'Keep one of them'),
        (dict(schedule=[(0, A)]), 'schedule: give dict'),
        (dict(schedule=dict(points=[])), 'points must be a list of'),
        (dict(schedule=dict(points=[(5, A), (5, B)])), 'Give rising numbers'),
        (dict(schedule=dict(by='fraction', points=[(50, A)])), 'runs from 0 to 1'),
        (dict(schedule=dict(by='epochs', points=[(1, A)])), "Did you mean 'epoch'"),
        (
            dict(schedule=dict(by='epoch', points=[(1, A)])),
            "needs the loop's epoch_length",
        ),
        (dict(schedule=dict(point=[(1, A)])), "unknown key 'point'"),
        (dict(schedule=dict(points=[(1, [0, 0])])), 'is 0 for all'),
        (dict(weights=B, schedule=dict(points=[(0, A)])), 'leaves weights=.* unused'),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ConfigError, match=message):
        bound(weighted(**settings))
