"""Time vis_lr.py against mmpretrain's vis_scheduler.py. Needs mmpretrain."""

import importlib.util
import subprocess
import sys
import time
from pathlib import Path

from harness import interleave, ratio_row


def seconds(script, config):
    flags = ['-d', '1281167', '-n', '8', '--not-show', '-s', 'lr.png']
    began = time.perf_counter()
    subprocess.run(
        [sys.executable, script, config, *flags], check=True, capture_output=True
    )
    return time.perf_counter() - began


if __name__ == '__main__':
    mim = Path(importlib.util.find_spec('mmpretrain').origin).with_name('.mim')
    config = mim / 'configs/resnet/resnet50_8xb32_in1k.py'
    times = interleave(
        5,
        ours=(seconds, Path(__file__).resolve().parents[1] / 'tools/vis_lr.py', config),
        theirs=(seconds, mim / 'tools/visualization/vis_scheduler.py', config),
    )
    work = "mmpretrain's `vis_scheduler.py`, ResNet-50, 500,500 iterations"
    print(
        ratio_row(
            work, '`vis_lr.py`', times['theirs'], times['ours'], 's', at_least=1.5
        )
    )
