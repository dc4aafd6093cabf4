"""Panoptic labels: things come before stuff."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.registry import MODELS
from mmengine.structures import PixelData
from PIL import Image

from mmext_omni import ConfigError
from tests.support.toolboxes import data
from tests.support.toolboxes.classes import set_labels, sources_of, trained
from tests.support.toolboxes.configs import with_oracle
from tests.support.toolboxes.oracles import Oracle
from tests.support.toolboxes.running import runner_of

STUFF = ('blue', 'grey')


def write_panoptic(root, names, stuff=STUFF):
    """A stripe for each class."""
    images, annotations, width = [], [], data.SIDE // len(names)
    for number in range(4):
        pixels, ids = np.zeros((2, data.SIDE, data.SIDE, 3))
        segments = []
        for place, label in enumerate(np.roll(range(len(names)), number).tolist()):
            pixels[:, place * width : (place + 1) * width] = data.RGB[names[label]]
            ids[:, place * width : (place + 1) * width, 0] = place + 1
            box, area = [place * width, 0, width, data.SIDE], width * data.SIDE
            segments.append(
                dict(
                    id=place + 1, category_id=label + 1, bbox=box, area=area, iscrowd=0
                )
            )
        data.save(f'{root}/i/{number}.png', pixels)
        data.save(f'{root}/s/{number}.png', ids)
        size = dict(width=data.SIDE, height=data.SIDE)
        images.append(dict(size, id=number, file_name=f'{number}.png'))
        annotations.append(dict(image_id=number, segments_info=segments))
    categories = [
        dict(id=n + 1, name=name, isthing=int(name not in stuff))
        for n, name in enumerate(names)
    ]
    content = dict(images=images, annotations=annotations, categories=categories)
    Path(root, 'all.json').write_text(json.dumps(content))
    return dict(data_root=root, ann_file='all.json', data_prefix=dict(img='i', seg='s'))


@MODELS.register_module()
class PanopticOracle(Oracle):
    def learn(self, rgb, sample):
        super().learn(rgb, sample)
        found, given = self.labels_of(rgb), sample.gt_sem_seg.sem_seg[0]
        self.trained |= set(zip(found.flatten().tolist(), given.flatten().tolist()))

    def predict(self, sample):
        rgb = torch.tensor(np.array(Image.open(sample.img_path))).permute(2, 0, 1)
        labels = self.labels_of(rgb)
        is_thing = torch.tensor([name not in STUFF for name in self.colours])[labels]
        sample.pred_panoptic_seg = PixelData(sem_seg=(labels + 1000 * is_thing)[None])
        return sample


def panoptic(web, colours, **options):
    cfg, names = with_oracle('retinanet'), ('red', 'green', 'blue')
    cfg.model = dict(type='PanopticOracle', toolbox='mmdet', colours=colours)
    steps = 'LoadImageFromFile', 'LoadPanopticAnnotations', 'PackDetInputs'
    dataset = dict(
        write_panoptic('main', names),
        type='CocoPanopticDataset',
        metainfo=dict(classes=names),
        pipeline=[dict(type=step) for step in steps],
    )
    other = write_panoptic('web', web, **options)
    cfg.train_dataloader.dataset, cfg.train_cfg.sources.web.dataset = dataset, other
    metric = dict(
        type='CocoPanopticMetric', ann_file='main/all.json', seg_prefix='main/s'
    )
    for stage in ('val', 'test'):
        cfg[f'{stage}_dataloader'].dataset, cfg[f'{stage}_evaluator'] = dataset, metric
        cfg[f'{stage}_cfg'].sources.web.dataloader.dataset = other
    return cfg


@pytest.mark.parametrize('saved', [False, True])
def test_a_union_puts_things_before_stuff(saved):
    union = ('red', 'green', 'yellow', 'blue', 'grey')
    cfg = panoptic(('grey', 'yellow', 'blue', 'red'), union)
    cfg.train_cfg.classes = 'union'
    cfg.val_evaluator.update(
        dict(outfile_prefix='saved/main', nproc=1) if saved else {}
    )
    runner, metrics = trained(cfg)
    assert runner.model.trained == {(label, label) for label in range(5)}
    assert metrics['coco_panoptic/PQ'] == metrics['web/coco_panoptic/PQ'] == 100
    folders = sorted(path.name for path in Path().glob('saved/*.panoptic'))
    assert folders == ['main.panoptic', 'main_web.panoptic'] * saved
    meta = runner.train_dataloader.dataset.metainfo
    assert (meta['thing_classes'], meta['stuff_classes']) == (union[:3], STUFF)


def test_a_dropped_segment_is_void_and_a_foreign_one_is_a_miss():
    cfg = panoptic(('yellow', 'red', 'blue'), ('green', 'scarlet', 'blue'))
    set_labels(cfg, dict(yellow=None))
    sample = sources_of(cfg)['web'][0]['data_samples']
    assert sample.gt_sem_seg.sem_seg.unique().tolist() == [0, 2, 255]
    assert (sample.gt_instances.labels.tolist(), len(sample.gt_instances.masks)) == (
        [0],
        1,
    )
    metrics = runner_of(cfg).val()
    assert (metrics['web/coco_panoptic/PQ_th'], metrics['web/coco_panoptic/PQ_st']) == (
        0,
        100,
    )


def test_things_and_stuff_must_agree():
    cfg = panoptic(('red', 'green', 'blue'), None, stuff=('green', 'blue'))
    with pytest.raises(ConfigError, match="'green' is stuff here, and a thing in the"):
        sources_of(cfg)
    cfg.train_cfg.classes = ['blue', 'red', 'green']
    with pytest.raises(ConfigError, match=r"Write classes=\['red', 'green', 'blue'\]"):
        sources_of(cfg)
