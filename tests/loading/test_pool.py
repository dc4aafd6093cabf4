"""One pool: how many workers there are, when they restart, and how they end."""

import multiprocessing
import os
import signal
import time
from pathlib import Path

import pytest
import torch
from torch.utils.data import get_worker_info

from mmext_omni import build_dataloader, eval_history
from tests.support.processes import Ranks, children_of, is_running, wait_until
from tests.support.toys import (
    Do,
    Rows,
    at_iter,
    by_epoch,
    by_iter,
    loader,
    log_of,
    make_runner,
    net,
    seen,
    source,
    train,
    validation,
)


def test_twelve_sources_share_exactly_num_workers_processes():
    counts = set()
    count = Do(
        after_train_iter=lambda _: counts.add(len(multiprocessing.active_children()))
    )
    sources = [source(6, f's{n}', num_workers=3) for n in range(11)]
    runner = train(
        by_epoch(2, sources=sources),
        loader(num_workers=2, persistent_workers=True),
        [count],
    )
    assert counts == {2}
    assert len(set(net(runner).pids) - {os.getpid()}) == 2
    assert len({step.source for step in seen(runner)}) == 12
    assert log_of(runner).count("share train_dataloader's workers") == 1
    assert multiprocessing.active_children() == []


def test_without_persistence_each_epoch_has_new_workers_that_see_its_changes():
    def rename(runner):
        runner.train_dataloader.dataset.origin = f'epoch{runner.epoch}'

    runner = train(
        by_epoch(3), loader(4, num_workers=1), [Do(before_train_epoch=rename)]
    )
    assert [step.origins[0][-1] for step in seen(runner)] == list('001122')
    assert len(set(net(runner).pids)) == 3


def rename_in_worker(worker_id):
    get_worker_info().dataset.origin += '!'


def test_each_worker_init_fn_sees_its_own_dataset():
    init = dict(worker_init_fn=dict(type=rename_in_worker))
    sources = dict(web=source(4, 'web', **init), plain=source(4, 'plain'))
    runner = train(by_iter(1, sources=sources), loader(num_workers=1, **init))
    assert [step.origins[0] for step in seen(runner)] == ['main!', 'web!', 'plain']


def test_no_worker_outlives_a_run_that_fails():
    workers = dict(num_workers=2, persistent_workers=True)
    runner = make_runner(
        by_epoch(3),
        loader(**workers),
        [at_iter(7, lambda _: 1 / 0)],
        **validation(**workers),
    )
    with pytest.raises(ZeroDivisionError):
        runner.train()
    assert multiprocessing.active_children() == []


class SlowAndLarge(Rows):
    def __getitem__(self, row):
        if row >= 8:
            time.sleep(600)
        # Bytes go through the pipe, which blocks a worker until they are read.
        return dict(super().__getitem__(row), ballast=bytes(1_000_000))


def train_until_stuck():
    main = dict(
        loader(shuffle=False, num_workers=2, prefetch_factor=3),
        dataset=SlowAndLarge(40),
    )

    def stall(runner):
        Path('stuck').touch()
        while True:
            torch.rand(9)

    train(by_epoch(), main, [at_iter(1, stall)])


@pytest.mark.slow
@pytest.mark.parametrize('blow', ['kill a worker', 'Ctrl-C', 'kill the trainer'])
def test_a_blow_ends_the_run_and_leaves_no_process(blow):
    run = Ranks(train_until_stuck, world_size=1)
    wait_until(Path('stuck').exists)
    trainer = run.processes[0].pid
    workers = children_of(trainer)
    assert len(workers) == 2
    if blow == 'Ctrl-C':
        os.killpg(trainer, signal.SIGINT)
    else:
        os.kill(workers[0] if blow == 'kill a worker' else trainer, signal.SIGKILL)
    if blow == 'kill a worker':
        assert 'killed by signal' in str(run.outcomes()[0])
    else:
        assert run.exit_codes()[0] in (1, -signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, workers)))


def test_eight_sets_and_a_hooks_share_the_same_two_workers():
    def count(runner):
        children.append({child.pid for child in multiprocessing.active_children()})

    children, workers = [], dict(num_workers=2, persistent_workers=True)
    sets = {f's{n}': dict(dataloader=source(n, f's{n}')) for n in range(1, 8)}
    hook = dict(type='OmniEvalHook', name='hook', dataloader=loader(9, **workers))
    runner = train(
        by_epoch(2),
        hooks=[hook, Do(after_val_iter=count)],
        **validation(val_cfg=dict(type='OmniValLoop', sources=sets), **workers),
    )
    metrics = {k: v for one in eval_history(runner) for k, v in one['metrics'].items()}
    assert [metrics[f'{name}/count'] for name in (*sets, 'hook')] == [*range(1, 8), 9]
    assert set(map(len, children)) == {2}
    assert children[len(children) // 2] == children[-1]
    assert multiprocessing.active_children() == []


def test_persistent_workers_restart_in_mid_pass_and_then_have_the_loaders_changes():
    options = dict(persistent_workers=True, shuffle=False, collate_fn=list)
    built, got = build_dataloader(range(12), 2, 2, **options), []
    for batch in built:
        got += batch
        built._iterator = None
    assert got == list(range(12))
    list(built)
    built.collate_fn, built.num_workers, built._iterator = sum, 1, None
    assert list(built) == [1, 5, 9, 13, 17, 21]
    assert len(multiprocessing.active_children()) == 1


def note_in_environment(worker_id, name):
    os.environ['SET'] = name


class TellsEnvironment(Rows):
    def __getitem__(self, row):
        return dict(
            super().__getitem__(row), origins=os.environ.get('SET', self.origin)
        )


def test_a_set_in_shared_workers_sees_earlier_changes_and_no_others_init_fn():
    def note(runner, batch_idx, data_batch):
        origins.append(data_batch['origins'][0])

    def rename(runner):
        runner.val_dataloader.dataset.origin = 'renamed'

    origins, workers = [], dict(num_workers=1, persistent_workers=True)
    init = dict(type=note_in_environment, name='own')
    own = dict(dataset=TellsEnvironment(2), worker_init_fn=init)
    val_cfg = dict(type='OmniValLoop', sources=dict(own=dict(dataloader=own)))
    settings = validation(2, val_cfg, **workers)
    settings['val_dataloader']['dataset'] = TellsEnvironment(2)
    hooks = [
        dict(type='OmniEvalHook', name='earlier', dataloader=source(4, 'earlier')),
        Do(before_val=rename),
        Do(with_args=True, before_val_iter=note),
    ]
    train(by_epoch(2), hooks=hooks, **settings)
    assert origins == ['renamed', 'own'] * 2
