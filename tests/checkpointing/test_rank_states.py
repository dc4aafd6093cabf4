"""Hooks' own state comes back on resume, and each rank gets its own."""

from datetime import timedelta
from fractions import Fraction
from functools import partial

import pytest
import torch
from mmengine.dist import barrier, get_rank, get_world_size
from mmengine.hooks import Hook

from mmext_omni import CheckpointError, ConfigError
from mmext_omni.compat.checkpoints import stock_loading_is_broken
from mmext_omni.distributed import store as agreement
from tests.support.processes import on_ranks
from tests.support.resuming import saved_state
from tests.support.toys import (
    at_iter,
    by_epoch,
    by_iter,
    loader,
    log_of,
    train,
    validation,
)

STOCK = dict(type='CheckpointHook', by_epoch=False, interval=2)
OURS = dict(STOCK, type='OmniCheckpointHook')
RESUME = dict(resume=True, load_from='run/iter_2.pth')


class Diary(Hook):
    """Notes the rows that its rank sees. It starts afresh in `before_train`."""

    def __init__(self, title='', ballast=0):
        self.title, self.ballast = title, torch.ones(ballast, dtype=torch.uint8)

    def before_train(self, runner):
        self.notes = [self.title]

    def after_train_iter(self, runner, batch_idx, data_batch, outputs):
        self.notes += data_batch['rows'].tolist()

    def state_dict(self):
        return dict(notes=self.notes, ballast=self.ballast)

    def load_state_dict(self, state):
        self.notes, self.ballast = state['notes'], state['ballast']


def run(*hooks, **options):
    main = loader(12, batch_size=2 // get_world_size())
    runner = train(by_epoch(1), main, hooks, **validation(), **options)
    return [hook.notes for hook in hooks if isinstance(hook, Diary)], log_of(runner)


def whole_and_resumed(saver, path):
    def diaries():
        return Diary('first'), Diary('second', ballast=9 << 20)

    whole, _ = run(*diaries(), checkpoint=saver, work_dir='run')
    barrier()
    assert run(*diaries(), resume=True, load_from=path)[0] == whole
    return whole


@pytest.mark.parametrize('ranks', [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ('saver', 'path'),
    [
        (STOCK, 'run/iter_2.pth'),
        (OURS, 'run/iter_4.pth'),
        (dict(OURS, save_best='error', rule='less'), 'run/best_error_iter_6.pth'),
        (dict(OURS, interval=-1, save_last=False, every_minutes=1e-9), 'run'),
    ],
)
def test_each_hook_of_each_rank_gets_its_own_state(saver, path, ranks):
    path = f'run/iter_{6 - ranks}.pth' if path == 'run' else path
    notes = on_ranks(whole_and_resumed, saver, path, world_size=ranks)
    assert len({str(one) for one in notes}) == ranks
    assert len(notes[-1][0]) == 1 + 12 // ranks


def test_a_save_before_the_hooks_are_ready_passes_their_state_on():
    whole, _ = run(Diary(), checkpoint=STOCK, work_dir='run')
    save = at_iter(2, lambda r: r.save_checkpoint('run', 'again.pth'), 'before_train')
    run(Diary(), save, **RESUME)
    assert run(Diary(), resume=True, load_from='run/again.pth')[0] == whole


class Other(Diary):
    pass


def test_a_hook_that_was_added_or_removed_is_named():
    run(Diary(), checkpoint=STOCK, work_dir='run')
    (notes,), log = run(Other(), **RESUME)
    assert len(notes) == 1 + 8
    assert 'no state of hook Other 1' in log and 'no hook Diary 1' in log


def test_a_state_that_does_not_fit_is_refused():
    run(Diary(), checkpoint=STOCK, work_dir='run')
    (changed := Diary()).load_state_dict = lambda state: state['more']
    with pytest.raises(
        CheckpointError, match="Diary 1 does not take.*KeyError: 'more'"
    ):
        run(changed, **RESUME)


def with_a_late_note(note):
    diary = Diary()
    return diary, at_iter(0, lambda _: diary.notes.insert(0, note))


@pytest.mark.parametrize(
    'note', [lambda: 0, Fraction(1, 2)][: 1 + stock_loading_is_broken()]
)
def test_a_state_that_a_resume_would_lose_is_refused_at_the_start(note):
    with pytest.raises(ConfigError, match='hook Diary 1 would be lost in a resume'):
        run(Diary(note), checkpoint=STOCK)


def test_a_state_that_cannot_be_saved_later_costs_no_checkpoint():
    _, log = run(*with_a_late_note(lambda: 0), checkpoint=STOCK, work_dir='run')
    assert 'Hook Diary 1 is not saved' in log
    assert len(run(Diary(), **RESUME)[0][0]) == 1 + 8


@pytest.mark.skipif(not stock_loading_is_broken(), reason='loading is unrestricted')
def test_a_state_that_loading_would_refuse_is_told_at_the_save():
    _, log = run(*with_a_late_note(Fraction(1, 2)), checkpoint=STOCK, work_dir='run')
    assert 'the state of hook Diary 1 names fractions.Fraction' in log
    assert 'goes on without it' in run(Diary(), **RESUME)[1]
    with torch.serialization.safe_globals([Fraction]):
        assert run(Diary(), **RESUME)[0][0][0] == Fraction(1, 2)


def save_on_rank_0_alone():
    def save(runner):
        if get_rank() == 0:
            runner.save_checkpoint('run', 'iter_2.pth')
        barrier()

    agreement._JOIN_TIMEOUT = timedelta(seconds=1)
    return run(Diary(), at_iter(1, save))


@pytest.mark.slow
def test_a_save_on_rank_0_alone_hangs_nothing_and_says_what_it_lacks():
    (first, log), _ = on_ranks(save_on_rank_0_alone)
    assert 'lacks the streams, bad rows and hooks of ranks [1]' in log
    (_, log), (second, _) = on_ranks(partial(run, Diary(), **RESUME))
    assert "Any other rank takes rank 0's" in log and second[0][:3] == first[0][:3]


class Constant(Diary):
    def state_dict(self):
        return dict(weight=torch.ones(3))


@pytest.mark.slow
def test_a_state_that_all_ranks_have_is_stored_once():
    on_ranks(partial(train_and_forget, hooks=[Constant()], checkpoint=STOCK))
    first, second = (one['hooks'] for one in saved_state('run/iter_2.pth')['ranks'])
    assert first['Constant 1'] is second['Constant 1']


def train_and_forget(**options):
    train(by_iter(2), work_dir='run', **options)
