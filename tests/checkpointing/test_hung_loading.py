"""A row that never returns is named, and does not keep a signal from saving."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from mmengine.dist import get_rank, get_world_size

from mmext_omni.checkpointing import signals
from mmext_omni.loading import waits
from tests.support.datasets import Table
from tests.support.processes import (
    ENV,
    Ranks,
    children_of,
    is_running,
    on_ranks,
    wait_until,
)
from tests.support.resuming import demanding_run, final_state
from tests.support.toys import Rows, by_iter, loader, log_of, logged, train, validation

IN_ORDER = dict(type='DefaultSampler', shuffle=False)


def hang_if_told():
    if Path('hang').exists():
        Path(f'hanging{get_rank()}').touch()
        time.sleep(1000)


class StuckRows(Rows):
    def __init__(self, *args):
        super().__init__(*args)
        self.ranks = get_world_size()

    def __getitem__(self, row):
        if row == 8 * self.ranks - 1:  # in the last rank's fourth batch
            hang_if_told()
        return super().__getitem__(row)


class StuckTable(Table):
    size = 12

    def __iter__(self):
        for sample in super().__iter__():
            if self.row == 8:
                hang_if_told()
            yield sample


def run(work_dir, where, workers=0):
    waits.WARN_SECONDS, signals.GRACE_SECONDS = 0.5, 1
    web = dict(dataset=Rows(12, 'web'), sampler=IN_ORDER)
    stuck, options = dict(web, dataset=StuckRows(20, 'web')), validation()
    web = dict(rows=stuck, stream=dict(dataset=StuckTable())).get(where, web)
    if 'validation' in where:
        options['val_dataloader'] = dict(loader(num_workers=workers), **stuck)
        options['val_cfg'] = {} if 'stock' in where else dict(type='OmniValLoop')
    runner = demanding_run(
        by_iter(
            8,
            val_interval=3,
            sources=dict(web=web),
            mix=dict(type='RatioMix', ratio=[1, 3]),
        ),
        loader(num_workers=workers),
        [dict(type='OmniEvalHook', name='x', dataloader=stuck, interval=2)]
        * (where == 'hook'),
        dict(type='OmniCheckpointHook', interval=-1, save_best=None),
        work_dir=work_dir,
        resume=True,
        **options,
    )
    try:
        runner.train()
    except signals.ExitAlone:
        Path(f'left_alone{get_rank()}').touch()
        raise
    return final_state(runner), logged(runner, 'lr')


def logs():
    return ''.join(path.read_text() for path in Path('run').glob('*/*.log'))


def stop_stuck_run(*args, world_size=1):
    Path('hang').touch()
    ranks = Ranks(run, 'run', *args, world_size=world_size)
    wait_until(lambda: any(Path().glob('hanging*')))
    workers = [pid for rank in ranks.processes for pid in children_of(rank.pid)]
    wait_until(lambda: world_size > 1 or 'Still waiting' in logs())
    for process in ranks.processes:
        os.killpg(process.pid, signal.SIGTERM)
    codes = ranks.exit_codes()
    wait_until(lambda: not any(map(is_running, workers)))
    Path('hang').unlink()
    return codes


@pytest.mark.slow
@pytest.mark.parametrize(
    ('where', 'workers', 'named', 'iteration'),
    [
        ('rows', 0, "source 'web', indices [6, 7]", 1),
        ('rows', 2, "source 'web', indices [6, 7]", 1),
        ('stream', 0, "source 'web', batch 3 of pass 0", 1),
        ('validation', 0, "source 'main', indices [6, 7]", 3),
        ('stock validation', 1, 'batch 3 of val_dataloader', 3),
        ('hook', 0, "source 'x', indices [6, 7]", 2),
    ],
)
def test_a_signal_saves_and_the_resume_is_exact(where, workers, named, iteration):
    assert stop_stuck_run(where, workers) == [75]
    assert f'Still waiting, after 0.5 s, for {named}' in logs()
    assert Path('run/last_checkpoint').read_text().endswith(f'iter_{iteration}.pth')
    resumed, whole = (on_ranks(run, d, where, world_size=1) for d in ('run', 'whole'))
    assert resumed == whole


@pytest.mark.slow
def test_a_rank_that_is_stuck_saves_for_those_that_wait_for_it():
    assert stop_stuck_run('rows', world_size=2)[1] == 75
    assert Path('left_alone1').exists()
    resumed, whole = (on_ranks(run, d, 'rows') for d in ('run', 'whole'))
    assert 'resumed epoch' in logs() and resumed == whole


def test_a_timeout_names_the_source_and_the_rows():
    Path('hang').touch()
    main = dict(
        loader(num_workers=1, timeout=2), dataset=StuckRows(8), sampler=IN_ORDER
    )
    with pytest.raises(RuntimeError, match=r"timed out.*\n.*'main', indices \[6, 7\]"):
        train(by_iter(4), main)


def test_a_run_that_never_waits_long_is_told_nothing():
    assert 'Still waiting' not in log_of(train(by_iter(4)))


LEAVING_ALONE = """
import atexit, time
import torch.distributed as dist
from mmext_omni.checkpointing.signals import exit_alone
from mmext_omni.cli.launch import launch
from torch.testing._internal.distributed.fake_pg import FakeStore

# Under NCCL, either would wait for the other ranks.
atexit.register(time.sleep, 1000)
dist.destroy_process_group = lambda: time.sleep(1000)
with launch(False):
    dist.init_process_group('fake', rank=0, world_size=2, store=FakeStore())
    print('saved', end='')
    raise exit_alone()
"""


@pytest.mark.slow
def test_a_rank_that_leaves_alone_tidies_nothing_that_needs_the_others():
    command = [sys.executable, '-c', LEAVING_ALONE]
    done = subprocess.run(command, env=ENV, capture_output=True, timeout=100)
    assert (done.returncode, done.stdout) == (75, b'saved')
