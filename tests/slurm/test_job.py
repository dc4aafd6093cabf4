"""tools/slurm_job.sh, with two ranks under a real Slurm."""

import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from tests.support.configs import config_with
from tests.support.processes import wait_until

pytestmark = pytest.mark.timeout(600)
SETTINGS = """
custom_imports = dict(imports=['mmext_omni', 'tests.slurm.test_job'])
train_cfg = dict(max_epochs=100)
custom_hooks = [dict(type='Dawdle', fails={fails!r})]
default_hooks = dict(checkpoint=dict(type='OmniCheckpointHook', interval=100))
"""


@HOOKS.register_module(force=True)
class Dawdle(Hook):
    """Keeps a job's first run from finishing."""

    def __init__(self, fails):
        self.fails, self.is_slow = fails, not Path('run/last_checkpoint').exists()

    def before_train_iter(self, runner, **_):
        place, hangs = (
            (runner.rank, runner.iter),
            self.fails == 'hangs' and self.is_slow,
        )
        if runner.iter == 2:
            Path('training').touch()
        if hangs and place == (0, 2):
            time.sleep(1000)  # it outlives rank 1, as in one of NCCL's collectives
        if hangs and place == (1, 1):
            runner.train_dataloader.dataset.broken = Hanging()
        if self.fails is True and place == (1, 3):
            raise ValueError('rank 1 fails')
        if self.is_slow and not Path('hurry').exists():
            subprocess.run(['sleep', '0.5'])


class Hanging:
    def __contains__(self, row):
        time.sleep(1000)


class Job:
    def __init__(self, env, *options, fails=False, work_dir='run', flags=()):
        self._env = dict(env, CUDA_VISIBLE_DEVICES='')
        self._env['MASTER_ADDR'] = '127.0.0.1'
        config = config_with(SETTINGS.format(fails=fails))
        words = '--parsable', '--ntasks=2', *options, '--', config, work_dir, *flags
        self.id = self._run(Path(sys.executable).with_name('omni-sbatch'), *words)

    def _run(self, *command):
        return subprocess.check_output(command, env=self._env, text=True).strip()

    def cancel(self, *flags):
        wait_until(Path('training').exists)
        self._run('scancel', *flags, self.id)

    def facts(self):
        shown = self._run('scontrol', 'show', 'job', self.id)
        return re.search(r'JobState=(\w+).*Restarts=(\d+)', shown, re.S).groups()

    def end(self):
        """Its last state, and how often it was requeued."""
        going = 'PENDING', 'RUNNING', 'COMPLETING', 'REQUEUED'
        wait_until(lambda: self.facts()[0] not in going, timeout=400)
        return self.facts()

    def output(self):
        return Path(f'slurm-{self.id}.out').read_text()


def test_on_the_time_limits_notice_it_requeues_and_ends_on_the_same_bits(slurm):
    job = Job(slurm, '--time=3', '--signal=B:USR1@90')
    assert job.end() == ('COMPLETED', '1'), job.output()
    assert 'Exiting with status 75' in job.output() and 'resumed epoch' in job.output()
    assert Job(slurm, work_dir='whole').end() == ('COMPLETED', '0')
    files = (f'{folder}/epoch_100.pth' for folder in ('run', 'whole'))
    weights = (torch.load(file, weights_only=False)['state_dict'] for file in files)
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_signal_to_the_ranks_alone_requeues_it_too(slurm):
    (job := Job(slurm)).cancel('--signal=USR1')
    assert job.end() == ('COMPLETED', '1'), job.output()


def test_a_named_checkpoint_serves_only_the_first_start(slurm):
    (first := Job(slurm, work_dir='first')).cancel()
    first.end()
    Path('training').unlink()
    named = Path('first/last_checkpoint').read_text()
    job = Job(slurm, flags=['--resume', named])
    wait_until(
        lambda: any('Epoch(train)' in p.read_text() for p in Path().glob('run/*/*.log'))
    )
    Path('training').touch()
    job.cancel('--signal=USR1')
    assert job.end() == ('COMPLETED', '1'), job.output()
    assert job.output().count(f'Load checkpoint from {named}') == 1


def test_a_cancelled_job_saves_and_stays_cancelled(slurm):
    (job := Job(slurm)).cancel()
    assert job.end() == ('CANCELLED', '0'), job.output()
    assert Path(Path('run/last_checkpoint').read_text()).exists()


def test_a_failed_rank_ends_the_whole_job(slurm):
    job = Job(slurm, fails=True)
    assert job.end() == ('FAILED', '0') and 'rank 1 fails' in job.output()


def test_a_run_that_saves_nothing_is_not_requeued_for_ever(slurm):
    job = Job(slurm)
    wait_until(lambda: any(Path().glob('run/*.py')))  # the Runner is being built
    Path('training').touch()
    job.cancel('--batch', '--signal=USR1')
    assert job.end() == ('FAILED', '0') and 'Not requeued' in job.output()


def test_a_rank_whose_loading_hangs_saves_and_the_job_is_requeued(slurm):
    (job := Job(slurm, fails='hangs')).cancel('--signal=USR1')
    assert job.end() == ('COMPLETED', '1'), job.output()
    assert 'saved at iteration 2' in job.output()


@pytest.mark.parametrize(
    ('options', 'cpus'),
    [(['--gres=gpu:2'], 5), (['--gpus-per-task=1', '--cpus-per-task=3'], 3)],
)
def test_each_rank_has_its_cpus_and_sees_the_gpu_of_its_local_rank(
    slurm, options, cpus
):
    facts = '$SLURM_CPUS_ON_NODE CPUs, GPUs $CUDA_VISIBLE_DEVICES'
    (fake := Path('python').absolute()).write_text(f'#!/bin/sh\necho {facts}')
    fake.chmod(0o755)
    job = Job(dict(slurm, PYTHON=str(fake)), *options)
    assert job.end() == ('COMPLETED', '0'), job.output()
    assert job.output().splitlines() == [f'{2 * cpus} CPUs, GPUs 0,1'] * 2
