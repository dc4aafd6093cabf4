"""BatchNorm's running statistics follow one source, whatever trains beside it."""

import pytest
import torch
from torch import nn

from mmext_omni import ConfigError, Mix, current_source, eval_history
from mmext_omni.loops import norm_statistics as norms
from tests.support.processes import on_ranks
from tests.support.resuming import assert_resumes_exactly
from tests.support.toy_tasks import both_sets, headed, omni, two_sources
from tests.support.toys import (
    PLAIN_SGD,
    Net,
    by_iter,
    loader,
    net,
    source,
    train,
    weights,
)

MODEL = dict(type='Net', norm=True)
FAR = dict(web=source(8, 'web', shift=1000))
MIXES = dict(
    ratio=dict(type='RatioMix'),
    even=dict(type='WeightedMix', order='even'),
    sum=dict(type='JointMix', combine='sum'),
)


def run(model=MODEL, iterations=6, **loop):
    return train(by_iter(iterations, sources=FAR, **loop), loader(8), model=model)


def batches_counted(runner):
    return int(net(runner).trunk[1].num_batches_tracked)


def compare_with_separate_norm(mix):
    separate = dict(type='OmniModel', tasks=dict(main=MODEL), separate_norm=['web'])
    plain = weights(run(mix=MIXES[mix]))
    assert plain.items() <= weights(run(separate, mix=MIXES[mix])).items()
    assert plain != weights(run(mix=MIXES[mix], norm_statistics='all'))


@pytest.mark.parametrize('mix', MIXES)
def test_a_plain_model_has_the_bits_of_main_under_separate_norm(mix):
    compare_with_separate_norm(mix)


@pytest.mark.slow
def test_on_two_ranks():
    on_ranks(compare_with_separate_norm, 'ratio')


@pytest.mark.parametrize(('choice', 'count'), [(None, 6), ('web', 13), ('all', 18)])
def test_another_source_can_be_chosen_or_all(choice, count):
    mix = dict(type='RatioMix', ratio=[1, 2])
    assert batches_counted(run(mix=mix, norm_statistics=choice)) == count


def test_auto_mix_follows_its_target():
    runner = run(mix=dict(type='AutoMix', target='web', fixed=dict(main=1)))
    assert 3 <= batches_counted(runner) <= 4
    assert net(runner).trunk[1].running_mean.abs().max() > 5


class OwnHead(Net):
    def __init__(self):
        super().__init__(norm=True)
        self.own_norm = nn.BatchNorm1d(3)

    def forward(self, inputs, **rest):
        inputs = self.own_norm(inputs) if current_source() == 'web' else inputs
        return super().forward(inputs, **rest)


def test_a_layer_that_main_never_reaches_follows_the_source_that_does():
    runner = run(OwnHead())
    assert net(runner).own_norm.num_batches_tracked == batches_counted(runner) == 6


def test_a_main_that_is_switched_off_gives_up_its_layers_at_once():
    mix = dict(type='WeightedMix', schedule=dict(points=[(0, [1, 0]), (2, [0, 1])]))
    assert batches_counted(run(iterations=10, mix=mix)) == 10


class MainAtFirst(Mix):
    def choose(self, iteration, memory):
        return ['main' if iteration < 2 else 'web'], None


def test_so_does_one_that_a_mix_has_long_left_out(monkeypatch):
    monkeypatch.setattr(norms, 'OWNERSHIP_STEPS', 3)
    assert batches_counted(run(iterations=10, mix=MainAtFirst())) == 2 + (8 - 3)


def test_it_resumes_exactly():
    mix = dict(type='WeightedMix', order='even', weights=[1, 2])
    assert_resumes_exactly(by_iter(6, sources=FAR, mix=mix), model=MODEL)


@pytest.mark.parametrize('compiled', [False, True])
def test_each_task_has_its_own_statistics(compiled):
    def trained(**options):
        compiling = dict(compile=dict(backend='eager')) if compiled else {}
        model = omni(web=headed(3), **options)
        cfg = two_sources(val_interval=2)
        return train(
            cfg, model=model, cfg=compiling, optim_wrapper=PLAIN_SGD, **both_sets()
        )

    default, separate = trained(), trained(separate_norm=['web'])
    assert eval_history(default) == eval_history(separate)
    (own,) = net(default).task_norms.web.values()
    assert own.num_batches_tracked == net(default).backbone.norm.num_batches_tracked > 0
    assert not torch.equal(own.running_mean, net(default).backbone.norm.running_mean)


@pytest.mark.parametrize(
    ('loop', 'message'),
    [
        (dict(norm_statistics='wbe'), "Did you mean 'web'"),
        (dict(norm_statistics='web', mix=dict(type='JointMix')), 'gives it several'),
    ],
)
def test_a_choice_that_cannot_hold_is_refused(loop, message):
    with pytest.raises(ConfigError, match=message):
        train(by_iter(sources=FAR, **loop), loader(), model=MODEL)
