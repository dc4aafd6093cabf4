"""Input past a stated limit gets a quick refusal, which names the way out."""

import pytest

from mmext_omni import ConfigError, preview_schedule
from tests.support.previews import config
from tests.support.toys import by_iter, loader, source, train


def test_the_steps_of_an_iteration():
    mix = dict(type='RatioMix', ratio=[1, 10**9])
    with pytest.raises(ConfigError, match=r'ratio=\[1, 1000000000\].*WeightedMix'):
        train(by_iter(1, sources=dict(web=source(4, 'web')), mix=mix))


def test_the_iterations_of_a_preview():
    with pytest.raises(ConfigError, match=r'up to 100,000,000. Check max_iters'):
        preview_schedule(config(train_cfg=by_iter(10**12)))


@pytest.mark.parametrize('kind', ['DefaultSampler', 'InfiniteSampler'])
def test_the_rows_of_a_sampler_that_lists_them(kind):
    with pytest.raises(
        ConfigError, match=r"'main' has 1,000,000,000 rows.*OmniSampler"
    ):
        train(by_iter(1), loader(10**9, sampler=dict(type=kind)))


def test_the_way_out_for_that_many_rows():
    assert train(by_iter(2), loader(10**9, sampler=dict(type='OmniSampler'))).iter == 2


@pytest.mark.parametrize('key', ['batch_size', 'num_workers', 'prefetch_factor'])
def test_the_sizes_of_a_loader(key):
    with pytest.raises(ConfigError, match=f"'main': {key} is 1,000,000,000, but may"):
        train(by_iter(1), loader(**{key: 10**9}))


def test_the_gpus_of_a_preview():
    with pytest.raises(ConfigError, match='ngpus is 1,000,000,000'):
        preview_schedule(config(), ngpus=10**9)
