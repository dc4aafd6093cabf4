"""The write is held up by a part of the checkpoint that takes its time to pickle."""

import os
import signal
import threading

import pytest
import torch

from mmext_omni import CheckpointError
from tests.support.processes import Ranks
from tests.support.toys import (
    Do,
    at_iter,
    by_epoch,
    by_iter,
    train,
    validation,
    weights,
)
from tests.support.work_dirs import KEEP_ONE, files, latest

SAVER = dict(
    type='OmniCheckpointHook',
    by_epoch=False,
    interval=2,
    max_keep_ckpts=1,
    background=True,
)


class Ballast:
    def __init__(self, on_write):
        self.on_write = on_write

    def __deepcopy__(self, memo):
        return self

    def __reduce__(self):
        self.on_write()
        return set, ()


def on_write(action):
    def add(runner, checkpoint):
        iteration = checkpoint['meta']['iter']
        checkpoint['ballast'] = Ballast(lambda: action(iteration))

    return Do(with_args=True, before_save_checkpoint=add)


def stored_weights(path):
    state = torch.load(path, weights_only=False)['state_dict']
    return {key: value.tolist() for key, value in state.items()}


@pytest.mark.parametrize('loop', [by_epoch(4), dict(by_epoch=True, max_epochs=4)])
def test_it_writes_what_a_blocking_save_does(loop):
    runs = [
        train(loop, checkpoint=dict(KEEP_ONE, background=on), **validation())
        for on in (False, True)
    ]
    assert files(runs[0].work_dir) == files(runs[1].work_dir)
    for name in files(runs[0].work_dir)[:-1]:
        first, second = (stored_weights(f'{run.work_dir}/{name}') for run in runs)
        assert first == second


def test_training_goes_on_and_nothing_moves_until_the_write_is_whole():
    seen, has_trained = {}, threading.Event()

    def hold(iteration):
        if iteration == 4:
            assert has_trained.wait(60)
            seen.update(files=files('run'), latest=latest('run')['iter'])

    hooks = [
        on_write(hold),
        at_iter(3, lambda runner: seen.update(weights=weights(runner))),
        at_iter(4, lambda _: has_trained.set()),
    ]
    train(by_iter(5), None, hooks, dict(SAVER, save_last=False), work_dir='run')
    assert seen['latest'] == 2 and 'iter_4.pth' not in seen['files']
    assert stored_weights('run/iter_4.pth') == seen['weights']
    assert files('run') == ['iter_4.pth', 'last_checkpoint']


def test_one_write_runs_at_a_time():
    events = []

    def dawdle(iteration):
        threading.Event().wait(0.1)
        events.append(('written', iteration))

    copied = Do(before_save_checkpoint=lambda r: events.append(('copied', r.iter + 1)))
    train(by_iter(6), None, [on_write(dawdle), copied], SAVER)
    assert events == [(kind, n) for n in (2, 4, 6) for kind in ('copied', 'written')]


@pytest.mark.parametrize(('iterations', 'interval'), [(400, 200), (4, 2)])
def test_a_failure_is_raised_in_the_run_and_costs_no_file(iterations, interval):
    def fail(iteration):
        if iteration == iterations:
            raise OSError('No space left on device')

    saver = dict(SAVER, interval=interval)
    longer = by_iter(iterations + interval - 1 if interval > 2 else iterations)
    with pytest.raises(CheckpointError, match='cannot write .*No space left'):
        train(longer, None, [on_write(fail)], saver, work_dir='run')
    assert files('run') == [f'iter_{interval}.pth', 'last_checkpoint']
    assert latest('run')['iter'] == interval


def end_while_writing(how):
    def end(runner):
        if how == 'signal':
            return os.kill(os.getpid(), signal.SIGTERM)
        raise ZeroDivisionError

    hooks = [on_write(lambda _: threading.Event().wait(0.5)), at_iter(2, end)]
    try:
        train(by_iter(9), None, hooks, SAVER, work_dir='run')
    finally:
        os._exit(latest('run')['iter'])


@pytest.mark.slow
@pytest.mark.parametrize(('how', 'saved'), [('signal', 3), ('fault', 2)])
def test_the_end_of_the_run_waits_for_it(how, saved):
    assert Ranks(end_while_writing, how, world_size=1).exit_codes() == [saved]
