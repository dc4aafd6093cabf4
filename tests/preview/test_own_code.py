"""The preview equals a run with its own schedulers, hooks, mixes and scalars."""

import itertools
from pathlib import Path

import pytest
from mmengine.hooks import Hook
from mmengine.optim import ExponentialLR
from mmengine.registry import (
    HOOKS,
    PARAM_SCHEDULERS,
)

from mmext_omni import Mix, WeightedMix, preview_schedule
from tests.support.previews import (
    MIXES,
    WEB,
    assert_dry_equals_real,
    config,
    curves_of,
    real_run,
)
from tests.support.toys import MeanError, by_epoch, by_iter, sgd, validation


@PARAM_SCHEDULERS.register_module()
class DecayTheFirst(ExponentialLR):
    def _get_value(self):
        rates = [group['lr'] for group in self.optimizer.param_groups]
        return [super()._get_value()[0], *rates[1:]]


@HOOKS.register_module()
class StepTheFirst(Hook):
    def after_train_epoch(self, runner):
        runner.optim_wrapper.param_groups[0]['lr'] /= 2


@pytest.mark.parametrize(
    'groups',
    [dict(bypass_duplicate=True), dict(custom_keys=dict(trunk=dict(lr_mult=1)))],
)
@pytest.mark.parametrize(
    ('settings', 'hooks'),
    [
        (dict(param_scheduler=dict(type='DecayTheFirst', gamma=0.5)), []),
        (dict(custom_hooks=[dict(type='StepTheFirst')]), ['StepTheFirst']),
        (dict(default_hooks=dict(param_scheduler=dict(type='StepTheFirst'))), []),
    ],
)
def test_equal_groups_that_are_treated_differently(settings, hooks, groups):
    cfg = config(optim_wrapper=sgd(paramwise_cfg=groups), **settings)
    assert len(assert_dry_equals_real(cfg, hooks=hooks).curves) == 2


@HOOKS.register_module()
class DecayBySteps(Hook):
    def before_train_iter(self, runner, batch_idx, data_batch=None):
        runner.optim_wrapper.param_groups[0]['lr'] *= 0.99**runner.train_loop.steps

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.before_train_iter(runner, batch_idx)


@pytest.mark.parametrize('mix', ['ratio', 'joint'])
def test_hooks_can_count_steps(mix):
    cfg = config(
        train_cfg=by_epoch(2, sources=WEB, mix=MIXES[mix]),
        custom_hooks=[dict(type='DecayBySteps')],
    )
    assert_dry_equals_real(cfg, hooks=['DecayBySteps'])


class WebLast(Mix):
    def choose(self, iteration, memory):
        count = memory or 0
        return ['main' if count < 600 else 'web'], count + 1


class WeightedWebLast(WeightedMix):
    choose = WebLast.choose


@pytest.mark.parametrize('kind', [WebLast, WeightedWebLast])
def test_the_shares_of_a_mix_that_remembers(kind):
    cfg = config(train_cfg=by_iter(800, sources=WEB, mix=dict(type=kind)))
    schedule = preview_schedule(cfg)
    assert schedule.shares.by_source['web'].tolist() == [0] * 300 + [1] * 100
    assert schedule.sources[1].share == 0.25


class Scripted(MeanError):
    """Rises once, which a mean over the results so far would hide."""

    def __init__(self, key):
        super().__init__()
        self.key, self.values = key, itertools.cycle([9.0, 4.0, 5.0, 3.0, 3.5, 2.0])

    def compute_metrics(self, results):
        return {self.key: next(self.values)}


@pytest.mark.parametrize('key', ['loss', 'error'])
@pytest.mark.parametrize('loop', [by_epoch(7), by_iter(14, val_interval=2)])
@pytest.mark.parametrize(
    ('val_cfg', 'logger', 'processor'),
    [
        (None, dict(), dict()),
        (None, dict(log_metric_by_epoch=False), dict(window_size=2)),
        (dict(type='OmniValLoop'), dict(), dict(log_with_hierarchy=True)),
    ],
)
def test_a_plateau_follows_a_runs_scalars(key, loop, val_cfg, logger, processor):
    observer = dict(type='OmniEvalHook', initial=True, evaluator=dict(type='MeanError'))
    cfg = config(
        train_cfg=loop,
        param_scheduler=dict(type='ReduceOnPlateauLR', monitor=key, patience=0),
        default_hooks=dict(logger=dict(type='LoggerHook', interval=1, **logger)),
        custom_hooks=[observer],
        log_processor=processor,
        **validation(val_cfg=val_cfg),
    )
    cfg.val_evaluator = dict(type=f'{__name__}.Scripted', key=key)
    runner, curves, _ = real_run(cfg)
    assert len(set(curves[0])) == 3
    scalars = Path(runner.log_dir, 'vis_data/scalars.json')
    assert curves_of(preview_schedule(cfg, metrics=scalars)) == curves


def test_a_hooks_results_inside_an_epoch_are_not_that_epochs():
    plateau = dict(type='ReduceOnPlateauLR', monitor='loss', patience=0)
    history = [
        dict(epoch=epoch, iter=iteration, metrics=dict(loss=loss))
        for epoch, iteration, loss in [(1, 5, 3), (1, 7, 1), (2, 10, 2), (3, 15, 1)]
    ]
    cfg = config(param_scheduler=plateau, **validation())
    assert set(curves_of(preview_schedule(cfg, metrics=history))[0]) == {0.05}
