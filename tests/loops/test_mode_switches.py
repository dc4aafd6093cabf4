"""A hook of the user's own replaces main's loader, built from the config."""

import copy

import pytest
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner

from tests.support.toy_tasks import RUN, headed
from tests.support.toys import by_epoch, loader, log_of, rows, source, weights


class Rebuild(Hook):
    """Gives main smaller batches, and so a longer pass, in `stage` of epoch 2."""

    def __init__(self, stage):
        self.stage = stage

    def before_train_epoch(self, runner):
        self.rebuild(runner, 'before_train_epoch')

    def after_train_epoch(self, runner):
        self.rebuild(runner, 'after_train_epoch')

    def after_train_iter(self, runner, batch_idx, **_):
        if batch_idx == 0:
            self.rebuild(runner, 'after_train_iter')

    def rebuild(self, runner, stage):
        if (stage, runner.epoch) == (self.stage, 1):
            settings = dict(copy.deepcopy(runner.cfg.train_dataloader), batch_size=1)
            runner.train_loop.dataloader = Runner.build_dataloader(settings)


def run(stage, checkpoint=None):
    settings = dict(
        RUN,
        model=headed(norm='none'),
        work_dir='resumed' if checkpoint else 'whole',
        train_dataloader=dict(loader(6), loss_weight=0.5, max_bad_samples=2),
        train_cfg=by_epoch(4, sources=dict(web=source(4, 'web'))),
        default_hooks=dict(
            checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=1)
        ),
        resume=bool(checkpoint),
        load_from=checkpoint and f'whole/iter_{checkpoint}.pth',
    )
    runner = Runner.from_cfg(Config(settings))
    runner.register_hook(Rebuild(stage))
    runner.train()
    return runner


@pytest.mark.parametrize('stage', ['before_train_epoch', 'after_train_epoch'])
def test_a_resume_from_any_iteration_has_the_new_loader_and_its_place(stage):
    whole = run(stage)
    main = whole.train_loop.loader.plan.main
    assert (main.loss_weight, main.max_bad_samples) == (0.5, 2)
    assert whole.cfg.train_dataloader.loss_weight == 0.5
    for checkpoint in range(3, 12):
        resumed = run(stage, checkpoint)
        assert weights(resumed) == weights(whole), checkpoint
        assert (
            rows(resumed, 'main') == rows(whole, 'main')[-len(rows(resumed, 'main')) :]
        )


def test_a_switch_that_cannot_be_repeated_is_told():
    run('after_train_iter')
    told = "Rebuild had replaced main's loader in after_train_iter"
    assert told in log_of(run('after_train_iter', 8))
