import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmext_omni import ConfigError, Mix
from tests.support.mixes import bound, letters


def test_default_is_all_ones():
    assert letters(bound(dict(type='RatioMix'), (4, 4, 4), max_iters=2)) == 'abcabc'


def test_a_dict_follows_config_order_and_zero_skips_a_source():
    cfg = dict(type='RatioMix', ratio=dict(c=2, b=0, a=3))
    assert letters(bound(cfg, (4, 4, 4), max_iters=4)) == 'accaaacc'


@given(
    st.integers(1, 5),
    st.lists(st.integers(0, 3), max_size=3),
    st.integers(0, 20),
    st.integers(0, 20),
)
def test_counts_equal_a_replay(main, others, start, length):
    ratio = [main, *others]
    mix = bound(dict(type='RatioMix', ratio=ratio), [4] * len(ratio))
    span = start, start + length
    assert mix.count_batches(*span) == dict(Mix.count_batches(mix, *span))
    assert mix.count_steps(*span) == Mix.count_steps(mix, *span)


@pytest.mark.parametrize('ratio', [[0, 1], [1, 0.5]])
def test_a_ratio_counts_whole_steps(ratio):
    with pytest.raises(ConfigError, match='whole numbers.*WeightedMix'):
        bound(dict(type='RatioMix', ratio=ratio))
