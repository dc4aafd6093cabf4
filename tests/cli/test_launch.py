"""The launch scripts, with real ranks."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from tests.support.configs import config_with
from tests.support.processes import ENV, children_of, free_port, is_running, wait_until
from tests.support.toys import ROOT

pytestmark = pytest.mark.slow
TWO_HEADS = """
model = dict(heads=['main', 'web'])
find_unused_parameters = True
train_cfg = dict(max_epochs=100000)
default_hooks = dict(checkpoint=dict(type='OmniCheckpointHook', interval=-1))
"""
# Starts tasks as srun does, passes SIGUSR1 on, and returns the highest status.
SRUN = f"""#!{sys.executable}
import os, signal, subprocess, sys
count = sys.argv[sys.argv.index('--ntasks') + 1]
command = sys.argv[sys.argv.index('--kill-on-bad-exit=1') + 1:]
tasks = [
    subprocess.Popen(command, env=dict(
        os.environ, SLURM_PROCID=str(n), SLURM_LOCALID=str(n), SLURM_NTASKS=count))
    for n in range(int(count))
]
signal.signal(signal.SIGUSR1, lambda number, _: [t.send_signal(number) for t in tasks])
sys.exit(max(task.wait() for task in tasks))
"""


def preempt(script, args, send, number):
    port, output = free_port(), Path('output.txt')
    env = dict(
        ENV, PYTHON=sys.executable, PORT=port, MASTER_PORT=port, MASTER_ADDR='127.0.0.1'
    )
    env.update(
        GPUS='2',
        GPUS_PER_NODE='0',
        CUDA_VISIBLE_DEVICES='',
        PATH=f'.{os.pathsep}{env["PATH"]}',
    )
    with output.open('w') as file:
        job = subprocess.Popen(
            [ROOT / 'tools' / script, *args],
            env=env,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    wait_until(lambda: 'Epoch(val) [2]' in output.read_text() or job.poll() is not None)
    assert job.poll() is None, output.read_text()
    family = children_of(job.pid)
    send(job.pid, number)
    status = job.wait(60)
    wait_until(lambda: not any(map(is_running, family)))
    assert 'Exiting with status 75' in output.read_text()
    assert Path(Path('run/last_checkpoint').read_text()).exists()
    return status, output.read_text()


@pytest.mark.parametrize(
    ('send', 'number'), [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGUSR1)]
)
def test_dist_train_forwards_the_signal(send, number):
    args = [config_with(TWO_HEADS), '2', '--work-dir', 'run']
    status, output = preempt('dist_train.sh', args, send, number)
    assert 'on 2 rank(s)' in output
    assert status == 75


def test_slurm_train_forwards_the_signal():
    Path('srun').write_text(SRUN)
    Path('srun').chmod(0o755)
    args = ['partition', 'job', config_with(TWO_HEADS), 'run']
    status, output = preempt('slurm_train.sh', args, os.killpg, signal.SIGTERM)
    assert 'on 2 rank(s)' in output
    assert status == 75


@HOOKS.register_module(force=True)
class FailsOnce(Hook):
    def before_train_iter(self, runner, **_):
        if (runner.rank, runner.iter) == (1, 5) and not Path('failed').exists():
            Path('failed').touch()
            raise ValueError('once')
        if runner.iter == 9:
            Path(f'pid{runner.rank}').write_text(str(os.getpid()))


def test_stopping_works_after_torchrun_has_restarted_the_ranks_of_two_nodes():
    config = config_with(f"""{TWO_HEADS}
custom_imports = dict(imports=['mmext_omni', 'tests.cli.test_launch'])
custom_hooks = [dict(type='FailsOnce')]
""")
    command = [sys.executable, '-m', 'torch.distributed.run', '--nnodes=2']
    command += ['--max-restarts=3', '--rdzv-backend=c10d', '--local-addr=127.0.0.1']
    command += [f'--rdzv-endpoint=127.0.0.1:{free_port()}', '--monitor-interval=0.2']
    command += [ROOT / 'tools/train.py', config, '--launcher=pytorch', '--resume']
    env = dict(ENV, CUDA_VISIBLE_DEVICES='', TORCH_DISABLE_SHARE_RDZV_TCP_STORE='1')
    with Path('output.txt').open('w') as file:
        nodes = [
            subprocess.Popen(command, env=env, stdout=file, stderr=file) for _ in 'ab'
        ]
    try:
        wait_until(lambda: Path('pid1').exists() and Path('pid1').read_text(), 200)
        os.kill(int(Path('pid1').read_text()), signal.SIGUSR1)
        wait_until(lambda: 'Exiting with status 75' in Path('output.txt').read_text())
    finally:
        for node in nodes:
            node.terminate()
        for node in nodes:
            node.wait(60)
    assert Path('failed').exists() and Path('work_dirs/mine/last_checkpoint').exists()


def test_dist_train_tells_of_a_signal_during_start_up():
    Path('stopping.py').write_text('import os; os.kill(os.getpid(), 15)')
    config = config_with("custom_imports = dict(imports=['stopping'])")
    env = dict(ENV, PYTHON=sys.executable, PORT=free_port(), CUDA_VISIBLE_DEVICES='')
    command = [ROOT / 'tools/dist_train.sh', config, '1']
    assert subprocess.run(command, env=env, timeout=100).returncode == 75


def test_a_job_ignores_the_note_of_an_earlier_one_with_its_id():
    Path('run').mkdir()
    Path('run/.stopped_7').touch()
    Path('srun').write_text('#!/bin/sh\nexit 3')
    Path('srun').chmod(0o755)
    Path('squeue').symlink_to('srun')
    env = dict(ENV, SLURM_JOB_ID='7', PATH=f'.{os.pathsep}{ENV["PATH"]}')
    command = ['bash', ROOT / 'tools/slurm_job.sh', 'config.py', 'run']
    assert subprocess.run(command, env=env, timeout=100).returncode == 3
