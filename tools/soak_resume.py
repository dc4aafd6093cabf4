"""Kill a run at random moments, resume it each time, and compare the final weights.

Each blow is SIGKILL or SIGTERM, sent to the whole process group.
"""

import argparse
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import CheckpointLoader

ROOT = Path(__file__).resolve().parents[1]
CONFIG = """
_base_ = {base!r}
train_cfg = dict(max_iters={iters}, val_interval=50)
train_dataloader = dict(batch_size=8, num_workers=1, persistent_workers=True)
optim_wrapper = dict(accumulative_counts=2)
default_hooks = dict(checkpoint=dict(interval=12, save_best='accuracy'))
custom_hooks = [dict(type='EMAHook', momentum=0.01), dict(type='ReportProgress')]
"""
PROGRESS = multiprocessing.RawValue('i')


@HOOKS.register_module()
class ReportProgress(Hook):
    def before_train_iter(self, runner, batch_idx, data_batch=None):
        PROGRESS.value = runner.iter


def live(config, work_dir):
    from mmext_omni.cli.train import main

    with open(os.devnull, 'w') as sys.stdout:
        main([str(config), '--work-dir', str(work_dir), '--resume'])


def start(config, work_dir):
    process = multiprocessing.get_context('fork').Process(
        target=live, args=(config, work_dir)
    )
    process.start()
    os.setpgid(process.pid, 0)  # long before it starts a worker
    return process


def latest(work_dir):
    return CheckpointLoader.load_checkpoint(
        (work_dir / 'last_checkpoint').read_text(), logger='silent'
    )


def soak(folder, kills, seed):
    config = folder / 'soak.py'
    base = str(ROOT / 'configs/demo/weighted.py')
    iterations = 12 * kills
    config.write_text(CONFIG.format(base=base, iters=iterations))
    start(config, folder / 'whole').join()

    rng, statuses = random.Random(seed), Counter()
    for moment in sorted(rng.sample(range(iterations * 9 // 10), kills)):
        PROGRESS.value = -1
        process = start(config, folder / 'stopped')
        if rng.random() < 0.1:  # while it starts up, or loads its checkpoint
            time.sleep(rng.uniform(0.05, 1))
        else:
            while PROGRESS.value < moment and process.is_alive():
                time.sleep(0.001)
            time.sleep(rng.uniform(0, 0.2))  # often into a save
        os.killpg(process.pid, rng.choice([signal.SIGKILL, signal.SIGTERM]))
        process.join()
        statuses[process.exitcode] += 1
    print(f'exit statuses: {dict(statuses)}')
    reached = latest(folder / 'stopped')['meta']['iter']
    print(f'the last blow left it at iteration {reached}')
    if set(statuses) - {-signal.SIGKILL, -signal.SIGTERM, 75}:
        sys.exit('a run failed, or finished before its blow')
    start(config, folder / 'stopped').join()

    ours, theirs = latest(folder / 'stopped'), latest(folder / 'whole')
    for key in ('state_dict', 'ema_state_dict'):
        torch.testing.assert_close(ours[key], theirs[key], rtol=0, atol=0)
    print(f'after {kills} blows and {ours["meta"]["iter"]} iterations: the same bits')


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--kills', type=int, default=50)
    parser.add_argument('--seed', type=int, default=0)
    args = parser.parse_args()
    from mmext_omni.demo import DigitsDataset, MNISTDataset

    # Read once here, so that the blows land on training and not on start-up.
    torch.set_num_threads(1)
    DigitsDataset(), MNISTDataset()
    torch.optim.SGD([torch.zeros(1)])
    with tempfile.TemporaryDirectory() as folder:
        soak(Path(folder), args.kills, args.seed)


if __name__ == '__main__':
    sys.path.insert(0, str(ROOT))
    main()
