"""The toolboxes' own training pipelines, in our loop and in the stock one."""

import mmdet.datasets  # noqa: F401
import mmpretrain.datasets  # noqa: F401
import numpy as np
from harness import interleave, ratio_row
from mmengine.dataset import BaseDataset
from mmengine.hub import get_config
from mmengine.registry import init_default_scope
from workloads import FILES, loader, on_one_source

WARM_UP = 4


def cifar(row, jpegs):
    pixels = np.random.default_rng(row).integers(256, size=(32, 32, 3), dtype=np.uint8)
    return dict(img=pixels, gt_label=row % 10)


def imagenet(row, jpegs):
    return dict(img_path=f'{jpegs}/{row % FILES}.jpg', gt_label=row % 1000)


def coco(row, jpegs):
    boxes = [[20 * n, 10 * n, 20 * n + 90, 10 * n + 70] for n in range(7)]
    instances = [dict(bbox=box, bbox_label=row % 80, ignore_flag=0) for box in boxes]
    return dict(img_path=f'{jpegs}/{row % FILES}.jpg', img_id=row, instances=instances)


#: For each: its config, what describes a row, the batch size, and the steps.
PIPELINES = {
    "mmpretrain's CIFAR": (
        'mmpretrain::resnet/resnet18_8xb16_cifar10.py',
        cifar,
        128,
        160,
    ),
    "mmpretrain's ImageNet": (
        'mmpretrain::resnet/resnet18_8xb32_in1k.py',
        imagenet,
        128,
        28,
    ),
    "mmdet's COCO": ('mmdet::retinanet/retinanet_r18_fpn_1x_coco.py', coco, 16, 60),
}
#: The pipeline, the collate function, and the target.
ROWS = (
    ("mmpretrain's CIFAR", 'pseudo', 2.5),
    ("mmpretrain's CIFAR", 'default', 0.97),
    ("mmpretrain's ImageNet", 'pseudo', 0.97),
    ("mmpretrain's ImageNet", 'default', 0.97),
    ("mmdet's COCO", 'pseudo', None),
)


class Generated(BaseDataset):
    def __init__(self, rows, pipeline):
        self._rows = rows
        super().__init__(pipeline=pipeline)

    def load_data_list(self):
        return self._rows


def samples_per_second(ours, name, collate, jpegs):
    config, describe, batch, steps = PIPELINES[name]
    pipeline = get_config(config).train_dataloader.dataset.pipeline
    init_default_scope(scope := config.partition('::')[0])
    dataset = Generated(
        [describe(row, jpegs) for row in range(batch * steps)], pipeline
    )
    data = loader(dataset, batch, workers=2, collate=collate)
    clock = on_one_source(data, steps, ours, default_scope=scope)
    return batch / clock.per_iteration(WARM_UP)


def run(rounds, jpegs):
    for name, collate, target in ROWS:
        rates = interleave(
            rounds,
            ours=(samples_per_second, True, name, collate, jpegs),
            stock=(samples_per_second, False, name, collate, jpegs),
        )
        batch = PIPELINES[name][2]
        work = (
            f'samples per second, {name} pipeline, `{collate}_collate`, batch {batch}'
        )
        yield ratio_row(
            work, 'the stock loop', *rates.values(), 'a second', at_least=target
        )
