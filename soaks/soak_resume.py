"""Stop a run at random moments, resume it each time, and compare how it ends.

Each blow is SIGKILL or SIGTERM, sent to whole process groups. Some come in start-up,
some while a row hangs, some after a second job has tried the work dir, and some kill
one rank only. Between the runs, the history may be damaged, and the work dir moved, or
copied and its original spoilt. Half of the resumes rebuild their schedule.
"""

import argparse
import multiprocessing
import os
import random
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
from mmengine.runner import CheckpointLoader

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from soak_parts import HANGS, PROGRESS  # noqa: E402

from mmext_omni.cli.train import main as train  # noqa: E402
from mmext_omni.demo import DigitsDataset, MNISTDataset  # noqa: E402

CONFIG = """
_base_ = {base!r}
unreliable = [dict(type='Unreliable'), *_base_.train_pipeline]
train_cfg = dict(
    max_iters={iters},
    val_interval=50,
    sources=dict(
        mnist=dict(dataset=dict(pipeline=unreliable), max_bad_samples=100),
        stream=dict(dataset=dict(type='UnevenStream', pipeline=_base_.train_pipeline)),
    ),
    mix=dict(weights=dict(stream=2)),
)
train_dataloader = dict(batch_size=8, num_workers=1, persistent_workers=True)
optim_wrapper = dict(accumulative_counts={window})
default_hooks = dict(checkpoint=dict(interval=12, save_best='accuracy'))
custom_hooks = [dict(type='EMAHook', momentum=0.01), dict(type='Tally')]
"""
SHARDED = """
model_wrapper_cfg = dict(type='OmniFSDP', shard=['Linear'])
default_hooks['checkpoint']['background'] = True
custom_hooks = custom_hooks[1:]
"""
BLOWS = ['start-up', 'second job', 'hanging row', 'one rank', *['plain'] * 6]


def live(config, work_dir, rank, ranks, port, schedule):
    os.setpgid(0, 0)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), MASTER_PORT=str(port))
    os.environ.update(MASTER_ADDR='127.0.0.1', CUDA_VISIBLE_DEVICES='')
    with config.with_name('output.txt').open('a') as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    launcher = 'pytorch' if ranks > 1 else 'none'
    flags = ['--resume', '--resume-schedule', schedule, '--launcher', launcher]
    train([str(config), '--work-dir', str(work_dir), *flags])


class Job:
    """A run's ranks, each in a process group of its own."""

    def __init__(self, config, work_dir, ranks, schedule='checkpoint'):
        with socket.socket() as probe:
            probe.bind(('127.0.0.1', 0))
            port = probe.getsockname()[1]
        PROGRESS.value, HANGS.value, self.processes = -1, False, []
        for rank in range(ranks):
            process = multiprocessing.get_context('fork').Process(
                target=live, args=(config, work_dir, rank, ranks, port, schedule)
            )
            process.start()
            os.setpgid(process.pid, 0)
            self.processes.append(process)

    def is_whole(self):
        return all(process.is_alive() for process in self.processes)

    def send(self, number):
        for process in self.processes:
            if process.is_alive():
                os.killpg(process.pid, number)

    def end(self):
        """The first status. As a launcher does, it then kills the ranks that stay."""
        while self.is_whole():
            time.sleep(0.01)
        first = [one.exitcode for one in self.processes if not one.is_alive()]
        for process in self.processes:
            process.join(5)
        self.send(signal.SIGKILL)
        for process in self.processes:
            process.join()
        statuses = [*first, *(one.exitcode for one in self.processes)]
        # A rank may die of another's end, and even be the first to be gone.
        return next((one for one in statuses if one in (75, -signal.SIGKILL)), first[0])


def strike(config, work_dir, ranks, moment, rng):
    """Start the run and stop it. Returns the kind of blow, and the exit status."""
    job = Job(config, work_dir, ranks, rng.choice(['checkpoint', 'config']))
    kind = rng.choice(BLOWS)
    number = rng.choice([signal.SIGKILL, signal.SIGTERM])
    if kind == 'hanging row' and ranks > 1:  # which loses the other rank's stream
        kind = 'plain'
    if kind == 'start-up':
        time.sleep(rng.uniform(0.2, 0.6))
    else:
        while PROGRESS.value < moment and job.is_whole():
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.2))  # often into a save
    if kind == 'second job':
        job.send(signal.SIGSTOP)
        if (status := Job(config, work_dir, ranks).end()) != 2:
            sys.exit(f'a second job on the work dir ended with {status}')
        job.send(signal.SIGCONT)
    if kind == 'hanging row':
        HANGS.value, number = True, signal.SIGTERM
        time.sleep(2)
    if kind == 'one rank':
        os.killpg(rng.choice(job.processes).pid, number := signal.SIGKILL)
    else:
        job.send(number)
    status = job.end()
    if status != (75 if number == signal.SIGTERM else -number):
        output = config.with_name('output.txt').read_text()[-5000:]
        sys.exit(f'{output}\n{number.name} ({kind}) ended the run with {status}')
    return kind, status


def outcome(work_dir):
    path = (work_dir / 'last_checkpoint').read_text()
    stored = CheckpointLoader.load_checkpoint(path, logger='silent')
    ranks = stored['message_hub']['runtime_info']['omni/train']['ranks']
    own = [[one['hooks'], sorted(one['bad_rows']['mnist'])] for one in ranks]
    return stored['state_dict'], stored.get('ema_state_dict'), own


def soak(folder, ranks, is_sharded, kills, seed):
    config, iterations = folder / 'soak.py', 24 * kills
    base = str(ROOT / 'configs/demo/weighted.py')
    window = 1 if ranks == 1 else 2  # a row that hangs inside one loses its gradients
    text = CONFIG.format(base=base, iters=iterations, window=window)
    config.write_text(text + SHARDED * is_sharded)
    Job(config, folder / 'whole', ranks).end()

    rng, blows, work_dir = random.Random(seed), Counter(), folder / 'stopped'
    for moment in sorted(rng.sample(range(iterations * 7 // 10), kills)):
        blows[strike(config, work_dir, ranks, moment, rng)] += 1
        if (history := work_dir / 'eval_history.jsonl').exists():
            if rng.random() < 0.1:
                history.write_bytes(history.read_bytes()[:-9] + b'\n\n')
            if rng.random() < 0.1:
                work_dir = work_dir.rename(folder / f'moved at {moment}')
            elif rng.random() < 0.1:
                copy = shutil.copytree(work_dir, folder / f'copied at {moment}')
                for file in work_dir.glob('*.pth'):
                    (file / 'rest.pth' if file.is_dir() else file).write_text('spoilt')
                work_dir = copy
    print(
        f'{ranks} rank(s){", sharded" * is_sharded}; blows and statuses: {dict(blows)}'
    )
    Job(config, work_dir, ranks).end()

    ours, theirs = outcome(work_dir), outcome(folder / 'whole')
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    print(f'after {kills} blows and {iterations} iterations: the same bits')


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--kills', type=int, default=50)
    parser.add_argument('--ranks', type=int, nargs='*', default=[1, 2])
    parser.add_argument('--sharded-ranks', type=int, nargs='*', default=[2])
    parser.add_argument('--seed', type=int, default=0)
    args = parser.parse_args()

    # Read once here, so that the blows land on training and not on start-up.
    torch.set_num_threads(1)
    DigitsDataset(), MNISTDataset()
    torch.optim.SGD([torch.zeros(1)])
    runs = [(n, False) for n in args.ranks] + [(n, True) for n in args.sharded_ranks]
    for ranks, is_sharded in runs:
        with tempfile.TemporaryDirectory() as folder:
            soak(Path(folder), ranks, is_sharded, args.kills, args.seed)
        sys.stdout.flush()


if __name__ == '__main__':
    main()
