"""A checkpoint resumes exactly, whichever hook wrote it, and at whatever priority."""

import itertools

import pytest

from tests.support.datasets import Table
from tests.support.resuming import demanding_run, final_state
from tests.support.toys import Do, at_iter, by_epoch, by_iter, seen, source

STAGES = (
    'before_train',
    'before_train_epoch',
    'before_train_iter',
    'after_train_iter',
    'after_train_epoch',
    'before_val',
    'before_val_epoch',
    'after_val_iter',
    'after_val_epoch',
    'after_val',
    'after_train',
)
WEB = dict(web=source(7, 'web'))
SCHEDULERS = [
    dict(type='LinearLR', by_epoch=False, end=5),
    dict(type='ExponentialLR', gamma=0.9),
    dict(type='ReduceOnPlateauLR', monitor='count', patience=0, factor=0.7),
]


def assert_exact_from(stages, priority, train_cfg, make_hooks=list, **options):
    """Save at each call of each of `stages`, and resume from every one of those."""
    saves, numbers = [], itertools.count()

    def save(runner):
        runner.save_checkpoint(runner.work_dir, name := f'at{next(numbers)}.pth')
        saves.append((f'{runner.work_dir}/{name}', len(seen(runner))))

    def run(*hooks, **more):
        hooks = [*make_hooks(), *hooks]
        runner = demanding_run(
            train_cfg, hooks=hooks, checkpoint=None, **options, **more
        )
        runner.train()
        return runner

    whole = run(Do(priority, **dict.fromkeys(stages, save)))
    assert len(saves) >= len(stages)
    for path, batches in saves:
        resumed = run(resume=True, load_from=path)
        assert seen(resumed) == seen(whole)[batches:], path
        assert final_state(resumed) == final_state(whole), path
    return whole


@pytest.mark.parametrize('priority', ['HIGHEST', 'HIGH', 'NORMAL', 'LOWEST'])
@pytest.mark.parametrize('has_epochs', [True, False])
@pytest.mark.slow
def test_from_every_stage(priority, has_epochs):
    if has_epochs:
        loop, schedulers = by_epoch(3, epoch_length=1), SCHEDULERS
    else:
        loop, schedulers = by_iter(4, val_interval=2), SCHEDULERS[::2]
    cfg = dict(loop, sources=WEB)
    assert_exact_from(STAGES, priority, cfg, param_scheduler=schedulers)


def test_with_weights_that_a_hook_has_just_set():
    def make_hooks():
        def switch(runner):
            runner.train_loop.set_weights([0, 1])

        return [at_iter(1, switch, 'before_train_iter')]

    cfg = by_iter(4, sources=WEB, mix=dict(type='WeightedMix', weights=[1, 0]))
    assert_exact_from(['before_train_iter'], 'LOWEST', cfg, make_hooks)


class Queue(Table):
    """Its state is the very list that it goes on changing."""

    def __init__(self):
        self.place = [0]

    row = property(lambda s: s.place[0], lambda s, row: s.place.__setitem__(0, row))

    def state_dict(self):
        return self.place

    def load_state_dict(self, state):
        self.place = state


@pytest.mark.parametrize('kind', [Table, Queue])
def test_with_a_stream_whose_batch_is_already_in_hand(kind):
    sources = dict(web=dict(dataset=dict(type=kind)))
    cfg = by_iter(5, sources=sources, mix=dict(type='WeightedMix', weights=[0, 1]))
    assert_exact_from(['before_train_iter', 'after_train'], 'NORMAL', cfg)


def test_a_run_that_stopped_early_stays_stopped():
    whole = assert_exact_from(['after_train'], 'LOWEST', by_epoch(30, sources=WEB))
    assert whole.epoch < 30
