"""The example config inside a real mmpretrain. `make test-toolboxes` runs this."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.runner import CheckpointLoader
from PIL import Image

from ..processes import ENV, run_tool
from ..toys import ROOT

pytestmark = pytest.mark.slow

mmpretrain = pytest.importorskip('mmpretrain')
SCRIPTS = dict(
    theirs=Path(mmpretrain.__file__).with_name('.mim') / 'tools/train.py',
    ours=ROOT / 'tools/train.py',
)
SMALL = f"""
_base_ = {str(ROOT / 'configs/examples/mmpretrain_resnet18.py')!r}
randomness = dict(seed=0)
_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='RandomResizedCrop', scale=32),
    dict(type='PackInputs'),
]
_late = [_pipeline[0], dict(type='Resize', scale=32), _pipeline[2]]
_workers = dict(batch_size=5, num_workers=1, persistent_workers=True)
train_dataloader = dict(_workers, dataset=dict(pipeline=_pipeline))
val_dataloader = dict(_workers, dataset=dict(pipeline=_late))
train_cfg = dict(max_epochs=3, sources=dict(web=dict(dataset=dict(pipeline=_pipeline))))
val_cfg = dict(sources=dict(web=dict(dataloader=dict(dataset=dict(pipeline=_late)))))
param_scheduler = dict(milestones=[1, 2])
_saver = dict(by_epoch=False, interval=6)
default_hooks = dict(logger=dict(interval=1), checkpoint=_saver)
_recipe = dict(action_epoch=3, train_pipeline=_late, batch_augments=None)
custom_hooks = [
    dict(type='SwitchRecipeHook', schedule=[_recipe]),
    dict(type='PreciseBNHook', num_samples=10, priority='ABOVE_NORMAL'),
]
"""


def write_folders():
    rng = np.random.default_rng(0)
    for folder, count in dict(train=2, val=1, web=3).items():
        for label in range(10):
            Path(f'data/{folder}/{label}').mkdir(parents=True)
            for number in range(count):
                pixels = rng.integers(256, size=(40, 48, 3), dtype=np.uint8)
                Image.fromarray(pixels).save(f'data/{folder}/{label}/{number}.jpg')


def train(script, work_dir, *flags):
    command = [
        sys.executable,
        SCRIPTS[script],
        'small.py',
        '--work-dir',
        work_dir,
        *flags,
    ]
    done = subprocess.run(command, capture_output=True, text=True, env=ENV)
    assert done.returncode == 0, done.stderr
    history = Path(work_dir, 'eval_history.jsonl').read_text().splitlines()
    state = CheckpointLoader.load_checkpoint(f'{work_dir}/iter_12.pth')['state_dict']
    return done.stdout, list(map(json.loads, history)), state


def test_it_trains_validates_resumes_and_plots_through_both_scripts():
    write_folders()
    Path('small.py').write_text(SMALL)
    log, history, state = train('theirs', 'theirs')
    for sign in ('loss/web', 'Switch train pipeline at epoch 3', 'Finish Precise BN'):
        assert sign in log
    assert [record['iter'] for record in history] == [0, 4, 8, 12]
    assert {'accuracy/top1', 'web/accuracy/top1', 'mean/accuracy/top1'} < set(
        history[0]['metrics']
    )

    resume = ['--resume', 'theirs/iter_6.pth']
    for number, (script, flags) in enumerate(
        [('ours', []), ('ours', resume), ('theirs', resume)]
    ):
        _, other_history, other_state = train(script, f'run{number}', *flags)
        assert other_history == history
        torch.testing.assert_close(other_state, state, rtol=0, atol=0)

    done = run_tool('vis_lr.py', 'small.py', '--not-show', '--export', 'lr.csv')
    assert done.returncode == 0, done.stderr
    (scalars,) = Path('theirs').glob('*/vis_data/scalars.json')
    lines = map(json.loads, scalars.read_text().splitlines())
    with open('lr.csv') as file:
        assert [float(row['lr']) for row in csv.DictReader(file)] == [
            line['lr'] for line in lines if 'lr' in line
        ]
    assert Path('small_lr.png').exists()
