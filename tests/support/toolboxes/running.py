"""Runs a config in this process, or through a script in one of its own."""

import importlib
import json
import os
import runpy
import sys
from pathlib import Path

from mmengine.runner import CheckpointLoader, Runner

from tests.support.processes import on_ranks
from tests.support.toolboxes import oracles  # noqa: F401
from tests.support.toys import ROOT

for _toolbox in ('mmdet', 'mmseg', 'mmpose', 'mmpretrain'):
    for _part in ('models', 'datasets', 'engine', 'evaluation'):
        importlib.import_module(f'{_toolbox}.{_part}')


def runner_of(cfg, work_dir='run'):
    cfg.work_dir = work_dir
    return Runner.from_cfg(cfg)


def script_of(owner, name):
    """A script of a toolbox, or of `'ours'`."""
    if owner == 'ours':
        return ROOT / 'tools' / name
    return (
        Path(importlib.import_module(owner).__file__).with_name('.mim') / 'tools' / name
    )


def _be_script(path, args):
    sys.argv = [str(path), *map(str, args)]
    with open('output.txt', 'w') as file:
        os.dup2(file.fileno(), 1)
        runpy.run_path(str(path), run_name='__main__')
        sys.stdout.flush()


def run_script(owner, name, *args):
    """What it printed."""
    on_ranks(_be_script, script_of(owner, name), args, world_size=1)
    return Path('output.txt').read_text()


def history_of(work_dir):
    lines = Path(work_dir, 'eval_history.jsonl').read_text().splitlines()
    return list(map(json.loads, lines))


def weights_at(path):
    return CheckpointLoader.load_checkpoint(str(path))['state_dict']
