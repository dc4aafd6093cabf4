"""A watched key that validation will not report is refused before training."""

import pytest

from mmext_omni import ConfigError
from tests.support.processes import on_ranks
from tests.support.toys import (
    Do,
    MeanError,
    by_epoch,
    loader,
    make_runner,
    net,
    validation,
)


class LastRow(MeanError):
    """Has a key for the last row alone, as a metric may for a rare class."""

    def compute_metrics(self, results):
        return {f'error_{one["row"]}': one['error'] for one in results}


def watching(key, watcher='save_best', evaluator=None, **val_cfg):
    if val_cfg:
        val_cfg['type'] = 'OmniValLoop'
    options = validation(val_cfg=val_cfg)
    options['val_evaluator'] = evaluator or options['val_evaluator']
    options.update(
        dict(
            save_best=dict(
                checkpoint=dict(type='CheckpointHook', save_best=key, rule='less')
            ),
            stop=dict(hooks=[dict(type='EarlyStoppingHook', monitor=key, rule='less')]),
            plateau=dict(param_scheduler=dict(type='ReduceOnPlateauLR', monitor=key)),
        )[watcher]
    )
    return make_runner(by_epoch(1), **options)


WEB = dict(sources=dict(web=dict(dataloader=loader(4, 'web'))))
PREFIXED = dict(evaluator=dict(type='MeanError', prefix='own'))


@pytest.mark.parametrize(
    ('key', 'options', 'meant'),
    [
        ('eror', {}, 'error'),
        ('eror', dict(watcher='stop'), 'error'),
        ('eror', dict(watcher='plateau'), 'error'),
        ('own/eror', PREFIXED, 'own/error'),
        ('web/eror', WEB, 'web/error'),
        ('mean/eror', WEB, None),
        ('error', PREFIXED, None),
        ('loss', dict(watcher='plateau'), None),
        ('score', {}, None),
    ],
)
def test_it_is_refused(key, options, meant):
    runner = watching(key, **options)
    with pytest.raises(ConfigError, match=f'watches {key!r}') as caught:
        runner.train()
    assert net(runner).seen == []
    assert meant is None or f'Did you mean {meant!r}' in str(caught.value)


@pytest.mark.parametrize(
    ('key', 'options'),
    [
        ('auto', {}),
        ('own/error', PREFIXED),
        ('mean/error', WEB),
        ('loss', dict(compute_loss=True)),
        ('score', dict(score=dict(error=1))),
        ('error_4', dict(evaluator=dict(type=LastRow))),
    ],
)
def test_a_key_that_will_come_is_accepted(key, options):
    runner = watching(key, **options)
    if key == 'auto':
        runner.hooks[-1].rules = ['less']
    runner.train()
    assert runner.message_hub.get_info('best_score') > 0


class AddsRoot(MeanError):
    def evaluate(self, size):
        return dict(metrics := super().evaluate(size), root=metrics['error'] ** 0.5)


def test_a_key_that_a_metrics_evaluate_or_a_hook_adds_is_accepted():
    by_metric, by_hook = (
        watching('root', evaluator=dict(type=AddsRoot)),
        watching('fit'),
    )
    add = Do(with_args=True, after_val_epoch=lambda _, metrics: metrics.update(fit=1))
    by_hook.register_hook(add)
    for runner in (by_metric, by_hook):
        runner.train()
        assert runner.message_hub.get_info('best_score') > 0


def watch_a_key_of_one_rank_twice():
    runner = watching('error_0', evaluator=dict(type=LastRow))
    runner.register_hook(dict(type='EarlyStoppingHook', monitor='error_0', rule='less'))
    runner.train()
    return runner.iter


@pytest.mark.slow
def test_ranks_that_see_other_keys_do_not_part_ways():
    assert on_ranks(watch_a_key_of_one_rank_twice) == [3, 3]
