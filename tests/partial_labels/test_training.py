"""With each other feature, the rule gives the weights of a loss written by hand."""

import pytest
import torch
from mmengine.dist import barrier
from mmengine.runner import CheckpointLoader

from mmext_omni import ConfigError, eval_history
from tests.support.processes import on_ranks
from tests.support.sharded_runs import DDP, needs_fsdp
from tests.support.toy_classes import classifier, letters
from tests.support.toy_detector import Spotter
from tests.support.toys import (
    PLAIN_SGD,
    CpuAmp,
    by_iter,
    needs_cpu_scaler,
    net,
    sgd,
    train,
)

SOURCES = dict(main='ab', web='cd')


def run(way, loop=(), wrap=None, **options):
    """`way` is 'rule', 'by hand' or 'plain'."""
    keys = {} if way == 'rule' else dict(absent='all')
    main, web = (letters(names, **keys) for names in SOURCES.values())
    model = dict(
        type=Spotter.__name__, head=dict(num_classes=4), by_hand=way == 'by hand'
    )
    cfg = by_iter(8, sources=dict(web=web), classes='union', val_interval=4) | dict(
        loop
    )
    saver = dict(type='OmniCheckpointHook', by_epoch=False, interval=1)
    settings = dict(
        model=wrap(model) if wrap else model, work_dir=way, checkpoint=saver
    )
    return train(cfg, main, **settings | options)


def weights_in(work_dir):
    checkpoint = CheckpointLoader.load_checkpoint(f'{work_dir}/iter_8.pth', 'cpu')
    return checkpoint['state_dict']


def check(**options):
    for way in ('rule', 'by hand', 'plain'):
        run(way, **options)
    barrier()  # rank 0 may still be saving
    torch.testing.assert_close(
        weights_in('rule'), weights_in('by hand'), rtol=0, atol=1e-6
    )
    with pytest.raises(AssertionError):
        torch.testing.assert_close(
            weights_in('rule'), weights_in('plain'), rtol=0, atol=1e-4
        )


def two_tasks(model):
    tasks = dict(main=model, web=dict(model))
    return dict(type='OmniModel', tasks=tasks, shared=['backbone', 'head'])


FEATURES = dict(
    alone={},
    accumulation=dict(optim_wrapper=sgd(accumulative_counts=3)),
    ema=dict(hooks=[dict(type='EMAHook', momentum=0.5)]),
    summed=dict(loop=dict(mix=dict(type='JointMix', combine='sum'))),
    mixed=dict(loop=dict(mix=dict(type='JointMix', combine='concat'))),
    tasks=dict(wrap=two_tasks),
    compiled=dict(cfg=dict(compile=dict(backend='eager')), optim_wrapper=PLAIN_SGD),
)


@pytest.mark.parametrize('feature', FEATURES)
def test_the_weights_are_those_of_a_loss_written_by_hand(feature):
    check(**FEATURES[feature])


@needs_cpu_scaler
def test_under_amp():
    check(optim_wrapper=sgd(type=CpuAmp))


def check_under(wrapper):
    check(cfg=dict(model_wrapper_cfg=wrapper))


@pytest.mark.parametrize(
    'wrapper',
    [DDP, pytest.param(dict(type='OmniFSDP', shard=['SpotHead']), marks=needs_fsdp)],
    ids=['DDP', 'FSDP'],
)
def test_on_two_ranks(wrapper):
    on_ranks(check_under, wrapper)


def test_auto_mix_probes_with_the_rule():
    def agreements(way):
        mix = dict(type='AutoMix', interval=2)
        scalars = run(way, dict(mix=mix)).message_hub.log_scalars
        return {k: v.data[0].tolist() for k, v in scalars.items() if 'agree' in k}

    assert agreements('rule') == agreements('by hand') != agreements('plain')


def test_a_resume_is_exact():
    run('rule', **FEATURES['accumulation'])
    resume = dict(resume=True, load_from='rule/iter_4.pth', work_dir='resumed')
    run('rule', **FEATURES['accumulation'], **resume)
    torch.testing.assert_close(
        weights_in('resumed'), weights_in('rule'), rtol=0, atol=0
    )


def test_a_set_has_its_own_unknown_classes_whatever_its_name():
    def losses(way):
        keys = {} if way == 'rule' else dict(absent='all')
        web = dict(dataloader=letters('ab'), **keys)  # the source of that name has 'cd'
        runner = run(
            way,
            val_cfg=dict(type='OmniValLoop', compute_loss=True, sources=dict(web=web)),
            val_dataloader=letters('cd', **keys),
            val_evaluator=dict(type='Hits'),
        )
        metrics = eval_history(runner)[-1]['metrics']
        return metrics['loss'], metrics['web/loss']

    assert losses('rule') == pytest.approx(losses('by hand'))


def test_a_class_that_no_source_labels_stays_a_negative():
    def bias(**keys):
        cfg = by_iter(4, classes=list('abcd'))
        return net(
            train(cfg, letters('ab', **keys), model=dict(type=Spotter.__name__))
        ).head.fc.bias

    assert bias().equal(bias(absent='all'))


def test_it_is_a_negative_in_the_loss_of_a_set_too():
    def loss(**keys):
        sets = dict(
            val_cfg=dict(type='OmniValLoop', compute_loss=True),
            val_dataloader=letters('ab', **keys),
            val_evaluator=dict(type='Hits'),
        )
        cfg, model = by_iter(1, classes=list('abcd')), dict(type=Spotter.__name__)
        return eval_history(train(cfg, letters('ab'), model=model, **sets))[-1][
            'metrics'
        ]['loss']

    assert loss() == loss(absent='all')


def test_a_coarse_label_is_refused_by_a_model_without_a_rule():
    web = letters('e', labels=dict(e=('a', 'b')))
    with pytest.raises(
        ConfigError, match="'web' uses 'e' for several classes, and the model"
    ):
        train(by_iter(1, sources=dict(web=web)), letters('ab'), model=classifier(2))


@pytest.mark.parametrize(
    ('keys', 'message'),
    [
        (dict(absent=3), "absent is 3. Give a list of classes, or 'all'"),
        (dict(background=['c']), "Give one class's name, or False"),
        (dict(labels='own', absent=['a']), "which labels='own' does not use"),
        (dict(labels=dict(c=())), 'a tuple of the names that it may mean'),
    ],
)
def test_bad_keys_are_refused(keys, message):
    with pytest.raises(ConfigError, match=f"source 'web': .*{message}"):
        run('rule', dict(sources=dict(web=letters('cd', **keys))))
