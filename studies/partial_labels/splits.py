"""Writes copies of the photographs as sources that label different classes."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

CELLS = 'RBC', 'WBC', 'Platelets'
SCENERY = 'sky', 'building', 'pole', 'road', 'pavement', 'tree'
STREET = *SCENERY, 'sign', 'fence', 'car', 'pedestrian', 'bicyclist'
SCALE = 256, 192


class Split(NamedTuple):
    """The classes of each half of the images, and whether the second is recoloured."""

    dataset: str
    first: tuple
    second: tuple
    is_recoloured: bool

    @property
    def classes(self):
        return self.first + self.second


SPLITS = {
    'cells 1': Split('bccd', CELLS[:1], CELLS[1:], True),
    'cells 2': Split('bccd', CELLS[:2], CELLS[2:], False),
    'street 1': Split('camvid', (*SCENERY, 'fence'), ('sign', *STREET[8:]), False),
    'street 2': Split('camvid', STREET[::2], STREET[1::2], True),
}


def copy_image(source, target, is_recoloured):
    pixels = np.asarray(Image.open(source).convert('RGB')) / 255
    if is_recoloured:
        pixels = pixels**1.3 * [0.85, 1, 0.9]
    target.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((pixels * 255).round().astype('uint8')).save(target, quality=95)


def write_boxes(out, parts, classes):
    """Write a COCO file. A part is (folder, file, which images, whether recoloured)."""
    images, annotations = [], []
    for folder, name, rows, is_recoloured in parts:
        file = json.loads((folder / f'{name}.json').read_text())
        names = {category['id']: category['name'] for category in file['categories']}
        for image in file['images'][rows]:
            number = len(images)
            path = out / 'img' / f'{number}.jpg'
            copy_image(folder / 'img' / image['file_name'], path, is_recoloured)
            images.append(dict(image, id=number, file_name=path.name))
            for one in file['annotations']:
                name = names[one['category_id']]
                if one['image_id'] == image['id'] and name in classes:
                    ids = dict(image_id=number, category_id=classes.index(name) + 1)
                    annotations.append(dict(one, id=len(annotations) + 1, **ids))
    categories = [dict(id=n + 1, name=name) for n, name in enumerate(classes)]
    content = dict(images=images, annotations=annotations, categories=categories)
    (out / 'labels.json').write_text(json.dumps(dict(content, info={})))


def write_masks(out, parts, classes):
    """Write images and masks. What `classes` lacks becomes its background."""
    rest = classes.index('background') if 'background' in classes else 255
    table = np.full(256, 255, 'uint8')
    table[: len(STREET)] = [classes.index(n) if n in classes else rest for n in STREET]
    (out / 'mask').mkdir(parents=True)
    for place, (folder, name, rows, is_recoloured) in enumerate(parts):
        for path in sorted((folder / name / 'img').iterdir())[rows]:
            copy_image(path, out / 'img' / f'{place}-{path.name}', is_recoloured)
            mask = np.asarray(Image.open(folder / name / 'mask' / f'{path.stem}.png'))
            Image.fromarray(table[mask]).save(out / 'mask' / f'{place}-{path.stem}.png')


def write_all(data, out):
    """Write each split's halves, with partial and with full labels, and its test."""
    for title, split in SPLITS.items():
        folder, has_masks = data / split.dataset, split.dataset == 'camvid'
        write = write_masks if has_masks else write_boxes
        looks = False, split.is_recoloured
        for half, classes in enumerate((split.first, split.second)):
            parts = [(folder, 'train', slice(half, None, 2), looks[half])]
            partial = (*classes, 'background') if has_masks else classes
            write(Path(out, title, f'partial {half}'), parts, partial)
            write(Path(out, title, f'full {half}'), parts, split.classes)
            parts = [(folder, 'train', slice(half, None, 4), looks[half])]
            write(Path(out, title, f'fewer {half}'), parts, split.classes)
        halves = [(folder, 'test', slice(n, None, 2), looks[n]) for n in (0, 1)]
        write(Path(out, title, 'test'), halves, split.classes)

    everything = slice(None)
    cells, kangaroos = data / 'bccd', data / 'kangaroo'
    write_boxes(out / 'apart/partial 0', [(cells, 'train', everything, False)], CELLS)
    parts = [(kangaroos, 'train', everything, False)]
    write_boxes(out / 'apart/partial 1', parts, ('kangaroo',))
    parts = [(cells, 'test', everything, False), (kangaroos, 'val', everything, False)]
    write_boxes(out / 'apart/test', parts, (*CELLS, 'kangaroo'))
    write_boxes(out / 'apart/test 0', parts[:1], CELLS)
    write_boxes(out / 'apart/test 1', parts[1:], ('kangaroo',))
