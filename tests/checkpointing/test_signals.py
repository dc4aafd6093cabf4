"""Stop signals, where the run or its programs are out of the ordinary."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest
from mmengine.dist import get_rank
from mmengine.registry import DATASETS

from mmext_omni.cli.train import main
from tests.support.configs import config_with
from tests.support.processes import Ranks, wait_until
from tests.support.toys import Do, Rows, at_iter, by_iter, loader, sgd, source, train

SAVER = dict(type='OmniCheckpointHook', by_epoch=False)


class Decoding(Rows):
    def __getitem__(self, row):
        with subprocess.Popen(
            ['sleep', '5'], preexec_fn=[None, os.setsid][row]
        ) as program:
            program.terminate()
        return dict(super().__getitem__(row), noise=program.returncode)


@pytest.mark.parametrize('loop', [by_iter(1), dict(by_epoch=False, max_iters=1)])
@pytest.mark.parametrize('workers', [0, 1])
def test_a_program_that_a_dataset_starts_can_be_terminated(loop, workers):
    runner = train(
        loop, dict(loader(num_workers=workers), dataset=Decoding(2)), checkpoint=SAVER
    )
    assert runner.model.seen[0].noise == [-signal.SIGTERM] * 2


def stop_at_odd_steps():
    # As on two nodes, of which only one has restarted its ranks.
    os.environ['TORCHELASTIC_RESTART_COUNT'] = str(get_rank())
    options = dict(optim_wrapper=sgd(accumulative_counts=2), work_dir='run')
    train(by_iter(3), checkpoint=SAVER, **options)
    tell = at_iter(
        5, lambda _: get_rank() == 0 and os.kill(os.getpid(), signal.SIGTERM)
    )
    cfg = by_iter(100, sources=dict(web=source(8, 'web')))
    train(cfg, hooks=[tell], checkpoint=SAVER, resume=True, **options)


@pytest.mark.slow
@pytest.mark.parametrize('ranks', [1, 2])
def test_it_stops_although_no_iteration_ends_an_accumulation_window(ranks):
    assert Ranks(stop_at_odd_steps, world_size=ranks).exit_codes() == [75] * ranks
    assert Path('run/last_checkpoint').read_text().endswith(f'iter_{18 + ranks}.pth')


@DATASETS.register_module()
class SlowToBuild(Rows):
    def __init__(self, size):
        Path('building').touch()
        with suppress(BaseException):
            time.sleep(30)


def start_slowly(how):
    slow = dict(type='SlowToBuild', size=4)
    if how == 'command':
        options = f'val_dataloader = dict(dataset=dict({slow}, _delete_=True))'
        main([config_with(f'{options}\ndefault_hooks = dict(checkpoint={SAVER})')])
    elif how == 'dataset':
        train(by_iter(), dict(loader(), dataset=slow), checkpoint=SAVER)
    else:
        hook = Do(before_train=lambda _: SlowToBuild(4))
        train(by_iter(), hooks=[hook], checkpoint=SAVER if how == 'hook' else None)


@pytest.mark.slow
@pytest.mark.parametrize('how', ['command', 'dataset', 'hook', 'with no saver'])
def test_a_signal_during_start_up_exits_with_75(how):
    ranks = Ranks(start_slowly, how, world_size=1)
    wait_until(Path('building').exists)
    ranks.processes[0].terminate()
    assert ranks.exit_codes() == [-signal.SIGTERM if how == 'with no saver' else 75]
