"""The dry run equals real training, float for float."""

from pathlib import Path

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.optim import OptimWrapper, OptimWrapperDict
from mmengine.registry import (
    HOOKS,
    MODELS,
    OPTIM_WRAPPER_CONSTRUCTORS,
    PARAM_SCHEDULERS,
)
from mmengine.runner import Runner

from mmext_omni import eval_history, preview_schedule
from tests.support.previews import (
    COSINE,
    EPOCHS,
    GROUPS,
    MIXES,
    WEB,
    assert_dry_equals_real,
    config,
    curves_of,
    real_run,
)
from tests.support.processes import on_ranks
from tests.support.toys import Net, by_epoch, by_iter, loader, order, sgd, validation

ARGUMENTS = dict(
    Constant=dict(factor=0.5, end=3),
    CosineAnnealing=dict(eta_min_ratio=0.1),
    CosineRestart=dict(periods=[2, 30], restart_weights=[1, 0.5], eta_min=0),
    Exponential=dict(gamma=0.9),
    Linear=dict(start_factor=0.1, begin=1),
    MultiStep=dict(milestones=[1, 3]),
    OneCycle=dict(eta_max=0.1, total_steps=40),
    Poly=dict(power=0.9),
    ReduceOnPlateau=dict(monitor='error', patience=0, threshold=0.3, factor=0.5),
    Step=dict(step_size=2),
)
SCHEDULERS = [
    n
    for n, kind in PARAM_SCHEDULERS.module_dict.items()
    if kind.__module__.startswith('mmengine')
]
ITERS = dict(by_epoch=False, max_iters=13, val_interval=3)


@pytest.mark.parametrize('name', SCHEDULERS)
@pytest.mark.slow
def test_every_scheduler_that_mmengine_registers(name):
    (family,) = (family for family in ARGUMENTS if name.startswith(family))
    scheduler, parameter = dict(type=name, **ARGUMENTS[family]), 'lr'
    if name.endswith('Momentum'):
        parameter = 'momentum'
    elif name.endswith('ParamScheduler'):
        parameter = 'lr' if family == 'OneCycle' else 'wd'
        scheduler['param_name'] = dict(lr='lr', wd='weight_decay')[parameter]
    groups = dict(custom_keys=dict(trunk=dict(lr_mult=0.1)), bias_decay_mult=0.5)
    optim = dict(
        optimizer=dict(type='AdamW', lr=0.01, weight_decay=0.1), paramwise_cfg=groups
    )
    plateau = family == 'ReduceOnPlateau'
    for variant in (
        [{}]
        if plateau
        else [{}, dict(by_epoch=False), dict(convert_to_iter_based=True)]
    ):
        cfg = config(
            param_scheduler=dict(scheduler, **variant),
            optim_wrapper=optim,
            train_cfg=by_epoch(4),
            **validation(),
        )
        runner, curves, _ = real_run(cfg, parameter)
        metrics = [record['metrics']['error'] for record in eval_history(runner)]
        assert (
            curves_of(preview_schedule(cfg, parameter=parameter, metrics=metrics))
            == curves
        )
        assert len(set(curves[0])) > 1


LOADERS = dict(
    ragged=dict(batch_size=4),
    dropped=dict(batch_size=4, drop_last=True),
    sliced=dict(num_batch_per_epoch=2),
    omni=dict(sampler=dict(type='OmniSampler')),
    by_class=dict(
        sampler=dict(type='MPerClassSampler', m_per_class=2, labels=[0, 1, 2] * 3)
    ),
    batched=dict(
        batch_sampler=dict(type='tests.support.datasets.Buckets', drop_last=False)
    ),
)


@pytest.mark.parametrize('size', [None, 9])
@pytest.mark.parametrize('kind', LOADERS)
def test_loaders(kind, size):
    assert_dry_equals_real(
        config(train_dataloader=loader(9, **LOADERS[kind])), dataset_size=size
    )


def scaled_configs():
    scaling = dict(auto_scale_lr=dict(enable=True, base_batch_size=16))
    endless = loader(9, sampler=dict(type='InfiniteSampler'))
    short = dict(COSINE, end=2)
    return [
        *(
            config(train_dataloader=loader(9, **options), **scaling)
            for options in LOADERS.values()
        ),
        config(train_cfg=ITERS, train_dataloader=endless, param_scheduler=short),
        config(train_cfg=by_iter(13), train_dataloader=endless, param_scheduler=short),
        config(
            train_cfg=by_epoch(2, sources=WEB, mix=dict(type='WeightedMix')), **scaling
        ),
    ]


def real_curves_on_a_rank():
    return [real_run(cfg)[1] for cfg in scaled_configs()]


@pytest.mark.slow
def test_gpu_count_and_auto_scale_lr():
    real, _ = on_ranks(real_curves_on_a_rank)
    schedules = [preview_schedule(cfg, ngpus=2) for cfg in scaled_configs()]
    assert list(map(curves_of, schedules)) == real
    assert schedules[0].lr_scale == 0.5
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize('mix', MIXES)
def test_every_mix_with_accumulation(mix):
    cfg = config(
        train_cfg=by_epoch(4, sources=WEB, mix=MIXES[mix]),
        optim_wrapper=sgd(accumulative_counts=2),
    )
    schedule = assert_dry_equals_real(cfg, dataset_size=dict(main=9, web=14))
    runner = real_run(cfg)[0]
    web = schedule.sources[1]
    assert web.passes == pytest.approx(order(runner).count('web') / 4, abs=2 / 4)
    shares = schedule.shares
    if mix == 'scheduled':
        assert shares.by_source['web'].tolist() == [1] * 18 + [0] * 18
    elif mix == 'joint':
        assert (shares.of, shares.by_source['web'][0]) == (
            'samples',
            pytest.approx(4 / 6),
        )
    else:
        assert shares.by_source['web'].mean() == pytest.approx(web.share)


def test_groups_are_labelled_and_lists_per_group_are_kept():
    schedule = assert_dry_equals_real(config(optim_wrapper=sgd(**GROUPS)))
    assert list(schedule.curves) == ['trunk', 'heads']
    one_cycle = dict(
        type='OneCycleLR', eta_max=[0.1, 0.2, 0.3, 0.4, 0.5], by_epoch=False
    )
    assert (
        len(
            assert_dry_equals_real(
                config(optim_wrapper=sgd(**GROUPS), param_scheduler=one_cycle)
            ).curves
        )
        == 4
    )


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class PerPart:
    def __init__(self, optim_wrapper_cfg, paramwise_cfg):
        self.rates = {
            part: cfg['optimizer']['lr'] for part, cfg in optim_wrapper_cfg.items()
        }

    def __call__(self, model):
        parts = {
            part: torch.optim.SGD(getattr(model, part).parameters(), lr)
            for part, lr in self.rates.items()
        }
        return OptimWrapperDict(
            **{part: OptimWrapper(one) for part, one in parts.items()}
        )


@MODELS.register_module()
class TwoOptimizerNet(Net):
    def train_step(self, data, optim_wrapper):
        for wrapper in optim_wrapper.values():
            wrapper.update_params(self(**data, mode='loss')['loss'])


def test_several_optimizers_even_without_their_constructor():
    parts = dict(trunk=sgd(), heads=dict(optimizer=dict(type='SGD', lr=0.2)))
    cfg = config(
        model=dict(type='TwoOptimizerNet'),
        optim_wrapper=dict(constructor='PerPart', **parts),
        param_scheduler=dict(trunk=COSINE, heads=[dict(type='StepLR', step_size=2)]),
    )
    schedule = assert_dry_equals_real(cfg)
    bare = preview_schedule(cfg, cfg_options={'optim_wrapper.constructor': 'Missing'})
    assert curves_of(bare) == curves_of(schedule)
    assert list(bare.curves) == list(schedule.curves) == ['trunk', 'heads']


@pytest.mark.parametrize(
    'loop',
    [by_epoch(7, val_begin=2, dynamic_intervals=[(4, 2)]), by_iter(13, val_interval=3)],
)
def test_a_plateau_follows_a_history_file(loop):
    plateau = dict(type='ReduceOnPlateauLR', **ARGUMENTS['ReduceOnPlateau'])
    extra = dict(type='OmniEvalHook', initial=True, interval=1)
    cfg = config(
        train_cfg=loop, param_scheduler=plateau, custom_hooks=[extra], **validation()
    )
    schedule = assert_dry_equals_real(cfg, metrics='real/eval_history.jsonl')
    assert len(set(curves_of(schedule)[0])) > 1
    assert schedule.notes == ['Left out the hooks OmniEvalHook. --hooks NAME runs one.']


@HOOKS.register_module()
class HalveOnce(Hook):
    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.message_hub.get_info('iter') == 4:
            runner.optim_wrapper.param_groups[0]['lr'] /= 2


@pytest.mark.parametrize('loop', [EPOCHS, ITERS])
def test_named_hooks_run(loop):
    stop = dict(type='EarlyStoppingHook', monitor='count', rule='less', patience=2)
    cfg = config(
        train_cfg=loop,
        param_scheduler=None,
        custom_hooks=[dict(type='HalveOnce'), stop],
        **validation(),
    )
    schedule = assert_dry_equals_real(cfg, hooks=['HalveOnce', 'EarlyStoppingHook'])
    assert len(schedule) < len(preview_schedule(cfg))
    assert set(curves_of(schedule)[0]) == {0.05, 0.025}


def test_the_loop_works_from_a_config_and_writes_no_checkpoint():
    cfg = config(
        default_hooks=None,
        train_cfg=dict(type='DryLRLoop', max_epochs=4),
        work_dir='dry',
    )
    runner = Runner.from_cfg(cfg)
    runner.train()
    assert runner.train_loop.values.T.tolist() == real_run(config())[1]
    assert not list(Path('dry').glob('*.pth'))
