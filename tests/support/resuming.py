"""The one check of exact resume, which every feature's tests share."""

import shutil
from pathlib import Path

import torch
from mmengine.dist import barrier, broadcast_object_list, is_main_process
from mmengine.hooks import EarlyStoppingHook, EMAHook

from mmext_omni import eval_history
from tests.support.toys import Do, loader, make_runner, seen, sgd, validation, weights

EVERY_ITER = dict(type='CheckpointHook', by_epoch=False, interval=1)
MIXES = dict(
    ratio=dict(type='RatioMix', ratio=[2, 3]),
    random=dict(type='WeightedMix'),
    even=dict(type='WeightedMix', weights=[2, 3], order='even', hold=2),
)


def demanding_run(train_cfg, main=None, hooks=(), saver=None, accumulate=1, **options):
    """A Runner with every kind of state that a resume must bring back."""
    validations = []
    stop_early = dict(
        type='EarlyStoppingHook',
        monitor='error',
        rule='less',
        patience=3,
        min_delta=0.02,
    )
    plateau = dict(
        type='ReduceOnPlateauLR', monitor='error', patience=0, factor=0.7, threshold=0.1
    )
    settings = dict(
        model=dict(type='Net', dropout=0.2),
        optim_wrapper=sgd(accumulative_counts=accumulate),
        param_scheduler=[dict(type='LinearLR', by_epoch=False, end=5), plateau],
        checkpoint={
            **dict(
                type='CheckpointHook',
                by_epoch=False,
                interval=1,
                save_best='error',
                rule='less',
            ),
            **(saver or {}),
        },
        **validation(),
    )
    note = Do(after_val=lambda runner: validations.append(runner.iter))
    hooks = [dict(type='EMAHook', momentum=0.3), stop_early, note, *hooks]
    runner = make_runner(train_cfg, main or loader(6), hooks, **{**settings, **options})
    runner.validations = validations
    return runner


def final_state(runner):
    (ema,) = (hook for hook in runner.hooks if isinstance(hook, EMAHook))
    (stopper,) = (hook for hook in runner.hooks if isinstance(hook, EarlyStoppingHook))
    return dict(
        progress=(runner.epoch, runner.iter),
        weights=weights(runner),
        ema={key: value.tolist() for key, value in ema.ema_model.state_dict().items()},
        lr=runner.optim_wrapper.get_lr(),
        history=eval_history(runner),
        best=runner.message_hub.get_info('best_score'),
        early_stopping=(stopper.wait_count, stopper.best_score),
        counters={
            key: buffer.current()
            for key, buffer in runner.message_hub.log_scalars.items()
            if 'samples/' in key or 'passes/' in key
        },
    )


def keep_every_checkpoint(runner):
    """Copy each file as it was written, even one that is later written again."""
    kept = []

    def keep(runner):
        pointer = Path(runner.work_dir, 'last_checkpoint')
        if is_main_process() and pointer.exists():
            saved = Path(pointer.read_text())
            if not kept or saved.read_bytes() != kept[-1][0].read_bytes():
                copy = shutil.copy(saved, saved.with_name(f'kept{len(kept)}.pth'))
                kept.append(
                    (
                        Path(copy),
                        len(seen(runner)),
                        len(runner.validations),
                    )
                )

    stages = ('after_train_iter', 'after_train_epoch', 'after_val')
    runner.register_hook(Do('LOWEST', **dict.fromkeys(stages, keep)))
    return kept


def assert_resumes_exactly(train_cfg, *args, resumed_with=None, **options):
    """Resume from every checkpoint of a run, and compare with the run never stopped.

    Returns the whole run.
    """
    make_hooks = options.pop('make_hooks', list)
    whole = demanding_run(train_cfg, *args, hooks=make_hooks(), **options)
    kept = keep_every_checkpoint(whole)
    whole.train()
    shared = [kept]
    broadcast_object_list(shared)
    assert len(shared[0]) >= 3

    for path, batches, validations in shared[0]:
        changes = dict(load_from=str(path), resume=True, **(resumed_with or {}))
        resumed = demanding_run(
            train_cfg, *args, hooks=make_hooks(), **{**options, **changes}
        )
        resumed.train()
        assert seen(resumed) == seen(whole)[batches:], path
        assert resumed.validations == whole.validations[validations:], path
        assert final_state(resumed) == final_state(whole), path
        barrier()
    return whole


def saved_state(path, section='train'):
    checkpoint = torch.load(path, weights_only=False)
    return checkpoint['message_hub']['runtime_info'][f'omni/{section}']
