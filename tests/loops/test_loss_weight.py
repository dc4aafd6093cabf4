import pytest
from mmengine.registry import MODELS

from mmext_omni import ConfigError, build_dataloader
from tests.support.processes import on_ranks
from tests.support.toy_tasks import MIXES, Headed, headed, omni, two_sources
from tests.support.toys import Rows, by_iter, loader, logged, sgd, train, weights


def both_ways(mix, tasks):
    """With `loss_weight`, and with models that scale their losses themselves."""
    outcomes = []
    for factors, weight in [(None, 0.5), (dict(web=0.5, main=2), 1)]:
        model = headed(factors=factors)
        runner = train(
            two_sources(6, dict(loss_weight=weight), mix=MIXES[mix]),
            loader(8, loss_weight=1 / weight),
            model=omni(model, web=model) if tasks == 2 else model,
            optim_wrapper=sgd(accumulative_counts=2, clip_grad=dict(max_norm=1)),
        )
        outcomes.append((weights(runner), logged(runner, 'loss/web')))
    return outcomes


def assert_equal_but_for_the_log(weighted, halved):
    assert weighted[0] == halved[0]
    assert [loss / 2 for loss in weighted[1]] == halved[1]


@pytest.mark.parametrize('tasks', [1, 2])
@pytest.mark.parametrize('mix', MIXES)
def test_it_equals_a_model_that_scales_that_loss_and_is_not_logged(mix, tasks):
    assert_equal_but_for_the_log(*both_ways(mix, tasks))


@pytest.mark.slow
def test_on_two_ranks():
    for outcomes in on_ranks(both_ways, 'sum', 2):
        assert_equal_but_for_the_log(*outcomes)


def ready(**options):
    collate = dict(type='default_collate')
    return build_dataloader(Rows(6), 2, seed=0, collate_fn=collate, **options)


def takes_it(loss_weight):
    return ready()


def test_a_ready_loader_has_it_too_unless_its_function_takes_that_argument():
    def run(web, factor=1):
        model = headed(factors=dict(web=factor))
        return weights(train(by_iter(3, sources=dict(web=web)), model=model))

    assert run(dict(type=ready, loss_weight=0.5)) == run(ready, 0.5)
    assert run(dict(type=takes_it, loss_weight=0.5)) == run(ready)


@pytest.mark.parametrize('combine', ['concat', 'tuple', 'dict'])
def test_a_mix_that_joins_sources_in_a_forward_pass_is_refused(combine):
    mix = dict(type='JointMix', combine=combine)
    with pytest.raises(ConfigError, match=r"of source 'web'.*Use .*combine='sum'"):
        train(two_sources(web=dict(loss_weight=0.5), mix=mix))


@pytest.mark.parametrize('weight', [-1, '0.5', float('inf'), None])
def test_a_bad_weight_is_refused(weight):
    with pytest.raises(ConfigError, match=r"source 'web': loss_weight must be 0 or"):
        train(two_sources(web=dict(loss_weight=weight)))


@MODELS.register_module()
class OwnBackward(Headed):
    def train_step(self, data, optim_wrapper):
        self(**data, mode='loss')['loss'].backward()
        return {}


def test_a_model_that_it_cannot_reach_is_refused():
    model = dict(headed(), type='OwnBackward')
    with pytest.raises(ConfigError, match="of source 'web' has no effect"):
        train(two_sources(web=dict(loss_weight=0.5)), model=model)
