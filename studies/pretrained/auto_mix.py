"""Compare AutoMix with fixed weights, on a segmentor with 10 labelled photographs.

DATA has `camvid`, with `img/*.jpg` and `mask/*.png` in `train` and `test`, and `bccd`,
with `img/` and the COCO file `train.json`.
"""

import json
import random
import shutil
from itertools import chain
from statistics import mean

import common
import numpy as np
from PIL import Image

TARGET_SIZE = 10
DUSK = '0001TP'
#: The target's and the test's images are those whose names begin so.
TARGETS = {'any scene': '', 'dusk': DUSK}
#: The clean source's percentages of the steps that are tried as fixed weights.
SHARES = {'any scene': (50, 75, 90), 'dusk': (75,)}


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


def row(target, way, results):
    scores = {
        way: [r['mIoU'] for r in runs]
        for (t, way), runs in results.items()
        if t == target
    }
    best = max(
        (0, *SHARES[target]) if way == 'auto' else [0], key=lambda w: mean(scores[w])
    )
    shares = [
        mean(r.get(f'samples/{name}', 0) / r['samples'] for r in results[target, way])
        for name in ('clean', 'wrong', 'unrelated')
    ]
    return (
        target,
        'all three' if way == 'auto' else 'wrong and unrelated',
        common.cell(scores[0]),
        f'{common.cell(scores[best])} ({best}%)',
        common.cell(scores[way]),
        common.cell(np.subtract(scores[way], scores[best]).tolist(), '+'),
        ', '.join(f'{share:.0%}' for share in shares),
    )


def main():
    args = common.parse_args(__doc__, 'auto_mix', iterations=400, width=128)
    write_data(args)
    rows = [*((target, 'auto') for target in TARGETS), ('any scene', 'harmful auto')]
    fixed = [(target, share) for target in TARGETS for share in (0, *SHARES[target])]
    results = common.run_all(config_of, args, [*rows, *fixed])
    for result in chain.from_iterable(results.values()):
        result['samples'] = sum(
            v for k, v in result.items() if k.startswith('samples/')
        )
    titles = 'target', 'other sources', 'alone', 'best fixed', '`AutoMix`', 'over best'
    common.print_table(
        (*titles, 'shares: clean, wrong, unrelated'),
        [row(*one, results) for one in rows],
    )


if __name__ == '__main__':
    main()
