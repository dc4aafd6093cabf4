"""Compare AutoMix with fixed weights, on a segmentor with 10 labelled photographs.

DATA has `camvid`, with `img/*.jpg` and `mask/*.png` in `train` and `test`, and `bccd`,
with `img/` and the COCO file `train.json`.
"""

import json
import random
import shutil
from statistics import mean

import common
import numpy as np
from PIL import Image

TARGET_SIZE = 10
DUSK = '0001TP'
#: The target's and the test's images are those whose names begin so.
TARGETS = {'any scene': '', 'dusk': DUSK}
#: The clean source's percentages of the steps that are tried as fixed weights.
SHARES = {'any scene': (50, 75, 90), 'dusk': (25, 50, 75)}


def write_masks(out, images, masks):
    for folder in ('img', 'mask'):
        (out / folder).mkdir(parents=True, exist_ok=True)
    for image, mask in zip(images, masks):
        shutil.copy(image, out / 'img')
        Image.fromarray(mask).save(out / 'mask' / f'{image.stem}.png')


def write_streets(out, images, shift=0):
    """Copy CamVid's images. With `shift`, each class gets the number of another."""
    table = np.array([*np.roll(range(common.VOID), shift), 255], 'uint8')
    paths = (image.parents[1] / 'mask' / f'{image.stem}.png' for image in images)
    write_masks(out, images, (table[np.asarray(Image.open(path))] for path in paths))


def write_cells(out, folder):
    """Write blood smears, whose boxes are filled with their categories' numbers."""
    file = json.loads((folder / 'train.json').read_text())
    masks = {
        i['id']: np.zeros((i['height'], i['width']), 'uint8') for i in file['images']
    }
    for cell in file['annotations']:
        x, y, width, height = map(round, cell['bbox'])
        masks[cell['image_id']][y : y + height, x : x + width] = cell['category_id'] + 1
    images = [folder / 'img' / image['file_name'] for image in file['images']]
    write_masks(out, images, masks.values())


def write_data(args):
    write_cells(args.out / 'unrelated', args.data / 'bccd')
    train, test = (
        sorted(args.data.glob(f'camvid/{s}/img/*')) for s in ('train', 'test')
    )
    for target, prefix in TARGETS.items():
        out = args.out / target
        own = [i for i in train if i.name.startswith(prefix)] if prefix else train[::3]
        others = [image for image in train if image not in own]
        write_streets(out / 'test', [i for i in test if i.name.startswith(prefix)])
        write_streets(out / 'clean', others[::2])
        write_streets(out / 'wrong', others[1::2], shift=1)
        for seed in args.seeds:
            write_streets(out / str(seed), random.Random(seed).sample(own, TARGET_SIZE))


def segmentor(args):
    strides, norm = [4, 8, 16, 32], dict(type='BN')
    return dict(
        type='EncoderDecoder',
        data_preprocessor=dict(
            type='SegDataPreProcessor',
            mean=[123.7, 116.3, 103.5],
            std=[58.4, 57.1, 57.4],
            bgr_to_rgb=True,
            size_divisor=32,
        ),
        backbone=dict(type='ResNet', depth=18, init_cfg=common.pretrained(args)),
        decode_head=dict(
            type='FPNHead',
            in_channels=[16 * stride for stride in strides],
            in_index=[0, 1, 2, 3],
            feature_strides=strides,
            channels=64,
            num_classes=common.VOID,
            norm_cfg=norm,
        ),
        test_cfg=dict(mode='whole'),
    )


def config_of(args, target, way, seed):
    """`way` is the clean source's percentage, 'auto' or 'harmful auto'."""
    out = args.out / target
    folders = dict(clean=out / 'clean', wrong=out / 'wrong')
    folders['unrelated'] = args.out / 'unrelated'
    mix = dict(type='AutoMix')
    if isinstance(way, int):
        mix = dict(type='WeightedMix', order='even', weights=[100 - way, way, 0, 0])
    if way == 'harmful auto':
        del folders['clean']
    sources = {name: common.masks(args, path, True) for name, path in folders.items()}
    return dict(
        common.schedule(args, 5e-4, seed, sources=sources, mix=mix),
        default_scope='mmseg',
        model=segmentor(args),
        train_dataloader=common.masks(args, out / str(seed), True),
        val_cfg=dict(type='OmniValLoop'),
        val_dataloader=common.masks(args, out / 'test', False),
        val_evaluator=dict(type='IoUMetric'),
    )


def row(target, results):
    scores = {way: [r['mIoU'] for r in runs] for way, runs in results.items()}
    best = max(SHARES[target], key=lambda share: mean(scores[share]))
    share = mean(
        r['samples/clean'] / sum(v for k, v in r.items() if k.startswith('samples/'))
        for r in results['auto']
    )

    def gain(way, over):
        return common.cell(np.subtract(scores[way], scores[over]).tolist(), '+')

    return (
        target,
        common.cell(scores[0]),
        f'{mean(scores[best]):.1f} ({best}%)',
        f'{mean(scores["auto"]):.1f} ({share:.0%})',
        gain('auto', best),
        f'{mean(scores["harmful auto"]):.1f}',
        gain('harmful auto', 0),
    )


def main():
    args = common.parse_args(__doc__, 'auto_mix', iterations=400, width=128)
    write_data(args)
    ways = {target: ('auto', 0, *SHARES[target], 'harmful auto') for target in TARGETS}
    results = common.run_all(config_of, args, [(t, w) for t in ways for w in ways[t]])
    titles = 'target', 'alone', 'best fixed', '`AutoMix`', 'over best fixed'
    common.print_table(
        (*titles, 'harmful: `AutoMix`', 'over alone'),
        [row(t, {way: results[t, way] for way in ways[t]}) for t in TARGETS],
    )


if __name__ == '__main__':
    main()
