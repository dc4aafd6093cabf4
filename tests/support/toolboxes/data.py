"""Small generated datasets, in which a thing's colour is its class."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

SIDE = 96
MAIN = ('red', 'green', 'blue')
WEB = ('blue', 'red', 'green')
RGB = dict(red=(220, 20, 20), green=(20, 220, 20), blue=(20, 20, 220))
RGB.update(scarlet=RGB['red'], grey=(120, 120, 120), yellow=(220, 220, 20))


def save(path, pixels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(pixels, np.uint8)).save(path)


def noise(number):
    return np.random.default_rng(number).integers(60, size=(SIDE, SIDE, 3))


def write_coco(ann_file, folder, count, classes, side=40, keypoints=False):
    """Two squares an image: one of 40 pixels, and one of `side`."""
    images, annotations = [], []
    for number in range(count):
        pixels, name = noise(number), f'{number}.jpg'
        for place, size in enumerate([40] if keypoints else [40, side]):
            label = (number + place) % len(classes)
            x, y = 4 + 48 * place, (5 * number + len(ann_file)) % 50
            pixels[y : y + size, x : x + size] = RGB.get(classes[label], RGB['red'])
            corners = [x, y, x + size, y, x + size, y + size, x, y + size]
            one = dict(
                bbox=[x, y, size, size], area=size * size, segmentation=[corners]
            )
            if keypoints:
                points = [(x + 2 * n + 3, y + 7 * n % size, 2) for n in range(17)]
                one.update(keypoints=np.ravel(points).tolist(), num_keypoints=17)
            ids = dict(id=len(annotations) + 1, image_id=number, category_id=label + 1)
            annotations.append(dict(one, iscrowd=0, **ids))
        save(f'{folder}/{name}', pixels)
        images.append(dict(id=number, file_name=name, width=SIDE, height=SIDE))
    categories = [dict(id=n + 1, name=name) for n, name in enumerate(classes)]
    Path(ann_file).parent.mkdir(parents=True, exist_ok=True)
    content = dict(images=images, annotations=annotations, categories=categories)
    Path(ann_file).write_text(json.dumps(dict(content, info={})))


def write_boxes(web=WEB):
    coco = 'data/coco/annotations/instances_{}2017.json'
    write_coco(coco.format('train'), 'data/coco/train2017', 8, MAIN, side=20)
    write_coco(coco.format('val'), 'data/coco/val2017', 3, MAIN, side=20)
    for part in ('', '-unlabeled'):
        semi = f'data/coco/semi_anns/instances_train2017.1@10{part}.json'
        write_coco(semi, 'data/coco/semi', 8, MAIN)
    write_coco('data/web/train.json', 'data/web/images', 5, web)
    Path('data/web/val.json').write_text(Path('data/web/train.json').read_text())


def write_keypoints():
    coco, person = 'data/coco/annotations/person_keypoints_{}2017.json', ['person']
    write_coco(coco.format('train'), 'data/coco/train2017', 8, person, keypoints=True)
    write_coco(coco.format('val'), 'data/coco/val2017', 3, person, keypoints=True)
    write_coco('data/web/train.json', 'data/web/images', 5, person, keypoints=True)
    Path('data/web/val.json').write_text(Path('data/web/train.json').read_text())


def write_stripes(image, mask, count, colours):
    """`colours` gives the colour of each label."""
    for number in range(count):
        stripes = np.roll(list(colours), number).repeat(SIDE // len(colours))
        labels = np.tile(stripes, (SIDE, 1))
        palette = np.zeros((256, 3))
        palette[list(colours)] = [RGB[colour] for colour in colours.values()]
        save(image.format(number), palette[labels])
        save(mask.format(number), labels)


def write_masks():
    """Cityscapes' road is red, its sidewalk green and its sky blue."""
    for part, count in dict(train=8, val=3).items():
        write_stripes(
            f'data/cityscapes/leftImg8bit/{part}/{{}}_leftImg8bit.png',
            f'data/cityscapes/gtFine/{part}/{{}}_gtFine_labelTrainIds.png',
            count,
            {0: 'red', 1: 'green', 10: 'blue'},
        )
        paths = f'data/web/images/{part}/{{}}.jpg', f'data/web/masks/{part}/{{}}.png'
        write_stripes(*paths, 5, {0: 'blue', 1: 'red', 2: 'grey'})


def write_folders(web=('green', 'red')):
    folders = {'train': MAIN, 'val': MAIN, 'web/train': web, 'web/val': web}
    for folder, classes in folders.items():
        for number in range(8 if folder == 'train' else 6):
            name = classes[number % len(classes)]
            save(f'data/{folder}/{name}/{number}.jpg', noise(number) // 2 + RGB[name])
