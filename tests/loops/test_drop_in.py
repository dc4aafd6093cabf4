"""With one source, the loops are the stock ones."""

import threading
import time

import pytest
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop, Runner

from mmext_omni import eval_history
from tests.support.toys import (
    Do,
    by_epoch,
    by_iter,
    loader,
    logged,
    make_runner,
    rows,
    sgd,
    source,
    train,
    validation,
    weights,
)

EPOCHS = dict(max_epochs=4, val_begin=2, val_interval=2, dynamic_intervals=[(3, 1)])
ITERS = dict(max_iters=9, val_begin=2, val_interval=4, dynamic_intervals=[(6, 2)])
BATCHED = dict(batch_sampler=dict(type='torch.utils.data.BatchSampler', drop_last=True))


def traced_run(train_cfg, main):
    calls = []

    def note(stage):
        def action(runner, batch_idx=None, **_):
            calls.append((stage, runner.epoch, runner.iter, batch_idx))

        return action

    stages = [stage for stage in Hook.stages if 'checkpoint' not in stage]
    runner = train(
        train_cfg,
        main,
        [Do(with_args=True, **{stage: note(stage) for stage in stages})],
        model=dict(type='Net', norm=True),
        optim_wrapper=sgd(accumulative_counts=2, clip_grad=dict(max_norm=1)),
        param_scheduler=[
            dict(type='LinearLR', end=1, convert_to_iter_based=True),
            dict(type='ExponentialLR', gamma=0.9),
        ],
        **validation(),
    )
    logs = [logged(runner, key) for key in ('loss', 'lr', 'grad_norm')]
    return (
        weights(runner),
        rows(runner),
        calls,
        logs,
        list(runner.message_hub.log_scalars),
    )


@pytest.mark.parametrize(
    ('stock', 'ours', 'options'),
    [
        (dict(by_epoch=True, **EPOCHS), by_epoch(**EPOCHS), dict(batch_size=4)),
        (
            dict(by_epoch=True, **EPOCHS),
            by_epoch(**EPOCHS),
            dict(batch_size=3, drop_last=True),
        ),
        (
            dict(by_epoch=True, **EPOCHS),
            by_epoch(**EPOCHS),
            dict(num_batch_per_epoch=3),
        ),
        (
            dict(by_epoch=True, **EPOCHS),
            by_epoch(**EPOCHS),
            dict(batch_size=3, **BATCHED),
        ),
        (dict(by_epoch=False, **ITERS), by_iter(**ITERS), dict()),
        (
            dict(by_epoch=False, **ITERS),
            by_iter(**ITERS),
            dict(batch_size=4, sampler=dict(type='InfiniteSampler')),
        ),
    ],
)
def test_same_bits_hooks_and_logs_as_the_stock_loop(stock, ours, options):
    main = loader(noisy=False, **options)
    assert traced_run(ours, main) == traced_run(stock, main)


def test_a_built_dataloader_is_a_drop_in_too():
    def built():
        return Runner.build_dataloader(loader(noisy=False, batch_size=4), seed=5)

    stock = dict(by_epoch=True, **EPOCHS)
    assert traced_run(by_epoch(**EPOCHS), built()) == traced_run(stock, built())


def test_hooks_can_test_for_the_stock_classes():
    assert isinstance(make_runner(by_epoch()).train_loop, EpochBasedTrainLoop)
    assert isinstance(make_runner(by_iter()).train_loop, IterBasedTrainLoop)


@pytest.mark.parametrize('loop', [by_epoch(6), by_iter(12)])
def test_no_sleep_at_any_wrap(loop, monkeypatch):
    runner = make_runner(dict(loop, sources=dict(web=source(2, 'web'))), loader(4))
    naps, sleep = [], time.sleep

    def note(seconds):
        is_trainer = threading.current_thread() is threading.main_thread()
        (naps.append if is_trainer else sleep)(seconds)

    monkeypatch.setattr(time, 'sleep', note)
    runner.train()
    assert (runner.iter, naps) == (12, [])


STOCK_HOOKS = dict(
    EMAHook=dict(),
    EmptyCacheHook=dict(after_iter=True),
    SyncBuffersHook=dict(),
    EarlyStoppingHook=dict(monitor='error', rule='less'),
    ProfilerHook=dict(
        by_epoch=False, profile_times=2, on_trace_ready=dict(type='log_trace')
    ),
    CheckpointHook=dict(by_epoch=False, interval=2, save_best='error', rule='less'),
)


@pytest.mark.parametrize('loop', [by_epoch(2), by_iter(10, val_interval=5)])
def test_stock_hooks_run_and_change_nothing(loop):
    cfg = dict(loop, sources=dict(web=source(6, 'web')))
    hooks = [HOOKS.build(dict(type=name, **args)) for name, args in STOCK_HOOKS.items()]
    with_hooks = train(cfg, hooks=hooks, **validation())
    assert weights(with_hooks) == weights(train(cfg))
    assert int(hooks[0].ema_model.steps) == 10
    assert with_hooks.message_hub.get_info('best_ckpt')


def test_early_stopping_stops():
    stop = dict(type='EarlyStoppingHook', monitor='count', rule='less', patience=1)
    assert train(by_epoch(9), hooks=[stop], **validation()).epoch == 2


def test_a_validation_run_by_a_hook_does_not_replace_the_due_one():
    extra = Do(after_train_epoch=lambda runner: runner.val_loop.run())
    assert len(eval_history(train(by_epoch(2), hooks=[extra], **validation()))) == 4
