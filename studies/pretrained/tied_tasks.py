"""Compare a detector and a segmentor on tied weights with a model for each.

DATA has `camvid`, with `img/*.jpg` and `mask/*.png` in `train` and `test`. The boxes
are those of the masks' connected cars and people.
"""

import json
import shutil
from contextlib import contextmanager

import common
import numpy as np
import torch
from mmengine.device import get_device
from mmengine.hub import get_config
from mmengine.optim import OptimWrapper
from mmengine.registry import OPTIM_WRAPPERS
from PIL import Image
from scipy import ndimage

THINGS = dict(car=['car'], person=['pedestrian', 'bicyclist'])
FEWEST_PIXELS = 30
#: The channels of the neck and the heads.
CHANNELS = 64
DETECTOR = 'mmdet::retinanet/retinanet_r18_fpn_1x_coco.py'
SEGMENTOR = 'mmseg::deeplabv3/deeplabv3_r18-d8_4xb2-80k_cityscapes-512x1024.py'
WAYS = {
    'tied': 'tied weights',
    'like_main': "the detector's module for both (`like_main`)",
}


@OPTIM_WRAPPERS.register_module()
class Bfloat16Wrapper(OptimWrapper):
    """Mixed precision on a CPU too, which `AmpOptimWrapper` refuses."""

    @contextmanager
    def optim_context(self, model):
        with super().optim_context(model), torch.autocast(get_device(), torch.bfloat16):
            yield


def write_data(source, out):
    shutil.copytree(source / 'img', out / 'img', dirs_exist_ok=True)
    (out / 'mask').mkdir(exist_ok=True)
    images, objects = [], []
    for number, path in enumerate(sorted((source / 'mask').iterdir())):
        mask = np.array(Image.open(path))
        mask[mask == common.VOID] = 255
        Image.fromarray(mask).save(out / 'mask' / path.name)
        size = dict(zip(('height', 'width'), mask.shape))
        images.append(dict(size, id=number, file_name=f'{path.stem}.jpg'))
        for category, names in enumerate(THINGS.values()):
            is_thing = np.isin(mask, list(map(common.STREET.index, names)))
            parts, _ = ndimage.label(is_thing)
            for part, (ys, xs) in enumerate(ndimage.find_objects(parts), 1):
                if (area := int((parts == part).sum())) >= FEWEST_PIXELS:
                    box = [xs.start, ys.start, xs.stop - xs.start, ys.stop - ys.start]
                    ids = dict(image_id=number, category_id=category, iscrowd=0)
                    objects.append(dict(ids, id=len(objects) + 1, bbox=box, area=area))
    categories = [dict(id=number, name=name) for number, name in enumerate(THINGS)]
    file = dict(images=images, annotations=objects, categories=categories, info={})
    (out / 'boxes.json').write_text(json.dumps(file))


def detector(args):
    model = get_config(DETECTOR).model
    model.backbone.init_cfg = common.pretrained(args)
    model.neck.out_channels = CHANNELS
    model.bbox_head.update(
        num_classes=len(THINGS),
        in_channels=CHANNELS,
        feat_channels=CHANNELS,
        stacked_convs=1,
    )
    model.bbox_head.anchor_generator.octave_base_scale = 2  # the objects are small

    def boxes(split):
        dataset = dict(
            type='CocoDataset',
            data_root=str(args.out / split),
            ann_file='boxes.json',
            data_prefix=dict(img='img'),
            metainfo=dict(classes=list(THINGS)),
        )
        return common.loader(args, dataset, 'PackDetInputs', trains=split == 'train')

    metric = dict(type='CocoMetric', ann_file=str(args.out / 'test/boxes.json'))
    return model, boxes('train'), boxes('test'), metric


def segmentor(args):
    model = get_config(SEGMENTOR).model
    model.pretrained = None
    model.backbone.update(type='ResNet', init_cfg=common.pretrained(args))
    model.data_preprocessor.update(size=None, size_divisor=32)
    for head in (model.decode_head, model.auxiliary_head):
        head.update(num_classes=common.VOID, channels=CHANNELS)
    loaders = (
        common.masks(args, args.out / s, s == 'train') for s in ('train', 'test')
    )
    return model, *loaders, dict(type='IoUMetric')


def config_of(args, way, seed):
    model, train, test, metric = (segmentor if way == 'seg' else detector)(args)
    sources, sets = {}, {}
    if way in WAYS:
        seg, seg_train, seg_test, seg_metric = segmentor(args)
        model = dict(
            type='OmniModel',
            tasks=dict(main=model, seg=dict(seg, _scope_='mmseg')),
            shared=['backbone'],
            like_main=['seg'] * (way == 'like_main'),
        )
        sources['seg'] = dict(seg_train, _scope_='mmseg')
        sets['seg'] = dict(dataloader=seg_test, evaluator=seg_metric, _scope_='mmseg')
    settings = common.schedule(args, 1e-3, seed, sources=sources)
    settings['optim_wrapper'].update(
        type='Bfloat16Wrapper',
        paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.2))),
    )
    return dict(
        settings,
        default_scope='mmseg' if way == 'seg' else 'mmdet',
        model=model,
        train_dataloader=train,
        val_cfg=dict(type='OmniValLoop', sources=sets),
        val_dataloader=test,
        val_evaluator=metric,
    )


def main():
    args = common.parse_args(__doc__, 'tied_tasks', iterations=300, width=192)
    for split in ('train', 'test'):
        write_data(args.data / 'camvid' / split, args.out / split)
    results = common.run_all(config_of, args, [(w,) for w in (*WAYS, 'det', 'seg')])

    def row(title, det, seg, key):
        boxes = [100 * one['coco/bbox_mAP_50'] for one in results[det,]]
        return title, common.cell(boxes), common.cell([r[key] for r in results[seg,]])

    rows = [row('a model for each', 'det', 'seg', 'mIoU')]
    rows += [row(title, way, way, 'seg/mIoU') for way, title in WAYS.items()]
    common.print_table(('', 'AP50', 'mIoU'), rows)


if __name__ == '__main__':
    main()
