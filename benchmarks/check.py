"""omni-check on RetinaNet at COCO's size, against building its datasets alone."""

import os
import resource
import statistics
import tempfile
import time
from pathlib import Path

import start_up
from harness import Row, interleave, isolated, spread
from mmengine.config import Config
from mmengine.runner import Runner

from mmext_omni.cli import check


def write_run(folder, jpegs):
    """Write the config of ``start_up``'s files, with a link to a JPEG for each row."""
    start_up.write_files(folder)
    cfg, web = start_up.settings(folder)
    photos = sorted(Path(jpegs).iterdir())
    for (part, (count, _)), own in zip(
        start_up.SIZES.items(), (photos[8:], photos[:8])
    ):
        Path(folder, part).mkdir()
        for number in range(count):
            os.link(own[number % len(own)], Path(folder, part, f'{number}.jpg'))
        cfg[f'{part}_dataloader'].dataset.data_prefix.img = f'{folder}/{part}'
    cfg.model.backbone.init_cfg = None
    cfg.model.bbox_head.num_classes = len(start_up.NAMES) + 1
    sources = dict(web=dict(like='main', dataset=web['train']))
    sets = dict(web=dict(like='main', dataloader=dict(dataset=web['val'])))
    cfg.train_cfg.update(type='OmniEpochTrainLoop', sources=sources, classes='union')
    cfg.val_cfg = dict(type='OmniValLoop', sources=sets)
    cfg.test_cfg = cfg.test_dataloader = cfg.test_evaluator = None
    cfg.custom_imports, cfg.work_dir = dict(imports=['mmext_omni']), 'run'
    cfg.dump(f'{folder}/coco.py')


def build(config):
    runner = Runner.from_cfg(Config.fromfile(config))
    return runner.train_loop, runner.val_loop


def cost(function, argument):
    """Return the seconds that a call takes, and the peak of memory in MB."""
    began = time.perf_counter()
    function(argument)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return time.perf_counter() - began, peak


def run(rounds, jpegs):
    with tempfile.TemporaryDirectory() as folder:
        isolated(write_run, folder, jpegs)
        config = f'{folder}/coco.py'
        rivals = dict(ours=(cost, check.main, [config]), built=(cost, build, config))
        ours, built = interleave(min(rounds, 3), **rivals).values()
    seconds, memory = ([a[n] - b[n] for a, b in zip(ours, built)] for n in (0, 1))
    against = 'building its model and datasets'
    yield Row(
        "`omni-check`, on RetinaNet with two sources and two sets of COCO's size",
        against,
        spread(seconds, ' s more'),
        'under 60 s more',
        statistics.median(seconds) < 60,
    )
    yield Row('its peak of memory', against, spread(memory, ' MB more'))
