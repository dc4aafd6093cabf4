"""What the tests of classes share."""

import json
from pathlib import Path

from mmengine.config import Config

from mmext_omni import eval_history
from tests.support.toolboxes.running import runner_of

ALL = {(0, 0), (1, 1), (2, 2)}
TRAIN, VAL = (f'data/coco/annotations/instances_{x}2017.json' for x in ('train', 'val'))


def trained(cfg):
    """The Runner, and its last scores."""
    runner = runner_of(cfg)
    runner.train()
    return runner, eval_history(runner)[-1]['metrics']


def sources_of(cfg):
    return runner_of(cfg).train_loop.datasets


def set_labels(cfg, labels):
    """For the source and the sets that are named web."""
    for loop in (cfg.train_cfg, cfg.val_cfg, cfg.test_cfg):
        loop.sources.web.labels = labels


def only_main(cfg):
    """Leaves the Omni train loop, with stock loops beside it."""
    cfg.train_cfg.pop('mix', None)
    cfg.train_cfg.sources, cfg.val_cfg, cfg.test_cfg = {}, {}, dict(type='TestLoop')
    return cfg


def edit_json(path, change):
    change(content := json.loads(Path(path).read_text()))
    Path(path).write_text(json.dumps(content))


def pasted(cfg, error):
    """`cfg` as a base, under the line that an error says to paste."""
    cfg.dump('refused.py')
    lines = str(error).split('\n\n')[1]
    Path('pasted.py').write_text(f"_base_ = 'refused.py'\n{lines}\n")
    return Config.fromfile('pasted.py')
