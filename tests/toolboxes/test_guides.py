"""Runs each guide's configs and commands, and compares the output that it shows."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
from mmengine.config import Config

from tests.support.processes import ENV, free_port
from tests.support.toolboxes import data
from tests.support.toolboxes.configs import narrowed
from tests.support.toolboxes.running import runner_of
from tests.support.toys import ROOT

GUIDES = sorted(ROOT.glob('docs/guides/*.md'))
CLASSES = dict(
    cars=('car', 'truck'),
    web=('truck', 'car'),
    scraped=('car', 'truck'),
    signs=('stop', 'yield'),
    parking=('automobile', 'truck', 'tree'),
    buses=('bus',),
)


def write_datasets():
    for number, (name, classes) in enumerate(CLASSES.items()):
        for part, count in dict(train=4, val=2).items():
            file, folder = f'data/{name}/{part}.json', f'data/{name}/images'
            data.write_coco(file, folder, count, classes, side=20 + number)
            text = Path(file).read_text()
            Path(file).write_text(re.sub(r'(\d\.jpg)', rf'{part}\1', text))
            for image in Path(folder).glob('?.jpg'):
                image.rename(image.with_stem(part + image.stem))
                with image.with_stem(part + image.stem).open('a') as picture:
                    picture.write(part)  # so that it is no copy of another
    shutil.copy('data/cars/images/val0.jpg', 'data/scraped/images/train1.jpg')
    Path('data/scraped/images/train2.jpg').write_text('no image')
    shutil.copy('data/cars/images/val0.jpg', 'street.jpg')


def as_stock(cfg, train_cfg):
    """Take this package out of one of the narrowed configs."""
    for key in ('custom_imports', 'sets', 'web', 'web_train', 'web_val', 'labels'):
        cfg.pop(key, None)
    cfg.update(test_cfg=None, test_dataloader=None, test_evaluator=None)
    cfg.train_cfg, cfg.val_cfg = train_cfg, dict(type='ValLoop')
    cfg.default_hooks.checkpoint = dict(type='CheckpointHook', interval=100)
    return cfg


def write_readers_configs():
    as_stock(narrowed('deeplabv3'), dict(by_epoch=False, max_iters=8)).dump('roads.py')
    cfg = as_stock(narrowed('retinanet'), dict(by_epoch=True, max_epochs=1))
    cfg.model.neck.out_channels = 8
    cfg.model.bbox_head.update(num_classes=2, in_channels=8, feat_channels=8)
    for part in ('train', 'val'):
        cfg[f'{part}_dataloader'].dataset.update(
            data_root='data/cars',
            ann_file=f'{part}.json',
            data_prefix=dict(img='images'),
            metainfo=dict(classes=CLASSES['cars']),
        )
    cfg.val_evaluator.ann_file = 'data/cars/val.json'
    cfg.dump('cars.py')


def shortened(text):
    """With one iteration in an epoch, and only the last validated."""
    if not (epochs := re.search(r'max_epochs=(\d+)', text)):
        return text
    return f'{text}train_cfg.update(epoch_length=1, val_interval={epochs[1]})\n'


def run(command, capfd):
    """What the command printed."""
    name, *words = shlex.split(command)
    name = name.removeprefix('omni-').replace('-', '_')
    if name in ('dist_train', 'sbatch'):
        # tests/slurm has the real one.
        Path('sbatch').write_text('#!/bin/sh\necho "$@"')
        Path('sbatch').chmod(0o755)
        env = dict(ENV, PORT=str(free_port()), PATH=f'{os.getcwd()}:{ENV["PATH"]}')
        code = f'from mmext_omni.cli import scripts; scripts.{name}()'
        subprocess.run([sys.executable, '-c', code, *words], env=env, check=True)
    else:
        import_module(f'mmext_omni.cli.{name}').main(words)
    return capfd.readouterr().out


def plain(text):
    """Without the numbers, which depend on the data, and the spaces around them."""
    return re.sub(r'[ \t]+', ' ', re.sub(r'\d[\d,.]*', '0', text))


@pytest.mark.timeout(600)
@pytest.mark.parametrize('guide', GUIDES, ids=lambda path: path.stem)
def test_a_guide_does_what_it_says(guide, capfd):
    write_readers_configs()
    write_datasets()
    if 'cars.pth' in guide.read_text():
        runner_of(Config.fromfile('cars.py')).train()
        shutil.move('run/epoch_1.pth', 'cars.pth')
    printed = ''
    for language, text in re.findall(r'```(\w+)\n(.*?)```', guide.read_text(), re.S):
        if language == 'sh':
            printed = ''.join(run(line, capfd) for line in text.splitlines())
        elif language == 'text':
            for line in text.splitlines():
                assert plain(line).strip() in plain(printed)
        elif name := re.match(r'# (\w+\.py)', text):
            Path(name[1]).write_text(shortened(text))
        else:
            exec(text, {})
    for folder in re.findall(r'omni-export .* --out (\w+)', guide.read_text()):
        assert 'mmext_omni' not in Path(folder, 'config.py').read_text()
