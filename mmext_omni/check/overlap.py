"""Finds the images that a training source shares with a validation or test set.

The sets' images are indexed by one number each, in arrays. The sources' images then go
past that index one at a time, so memory does not grow with the training data.
"""

from __future__ import annotations

import filecmp
import importlib.util
import io
import os
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from mmengine import fileio
from PIL import Image

from ..toolboxes.common.datasets import input_of
from ..utils.errors import ConfigError
from .datasets import Budget, Part, row_of
from .page import Gallery, Page, Picture, Table, as_url
from .pictures import read_image

#: Two perceptual hashes of 64 bits are of one picture if at most so many bits differ.
_MOST_BITS = 6
_MOST_DRAWN = 4
_MOST_LISTED = 500
_BITS_IN_A_BYTE = np.array([bin(n).count('1') for n in range(256)], np.uint8)


class _Image(NamedTuple):
    """A row's file or, as in CIFAR, its pixels."""

    name: str
    pixels: np.ndarray | None = None

    @classmethod
    def of(cls, dataset: Any, row: int) -> _Image | None:
        info = row_of(dataset, row)
        if isinstance(pixels := info.get('img'), np.ndarray):
            return cls(f'row {row}', pixels)
        return cls(path) if (path := input_of(info)) else None

    def key(self) -> int:
        """Return a number that equal images share, without opening a local file."""
        if self.pixels is not None:
            return zlib.crc32(self.pixels.tobytes())
        if os.path.isfile(self.name):
            return os.path.getsize(self.name)
        return zlib.crc32(os.fsencode(self.name))

    def checksum(self) -> int:
        """Return a number that tells apart the local files of one ``key``."""
        value = 0
        if self.pixels is None and os.path.isfile(self.name):
            with open(self.name, 'rb') as file:
                while block := file.read(2**20):
                    value = zlib.crc32(block, value)
        return value

    def perceptual_hash(self) -> int | None:
        import imagehash

        with suppress(OSError, ValueError):  # a video, or a broken file
            if self.pixels is not None:
                return int(str(imagehash.phash(Image.fromarray(self.pixels))), 16)
            image = Image.open(io.BytesIO(fileio.get(self.name)))
            image.draft('L', (128, 128))  # a JPEG is then decoded at a fraction
            return int(str(imagehash.phash(image)), 16)
        return None

    def sameness(self, other: _Image) -> str | None:
        """Say how two images with one ``key`` are the same, if they are."""
        if self.pixels is not None and other.pixels is not None:
            is_equal = np.array_equal(self.pixels, other.pixels)
            return 'the same pixels' if is_equal else None
        paths = self.name, other.name
        if not all(map(os.path.isfile, paths)):
            return 'the same path' if self.name == other.name else None
        if os.path.samefile(*paths):
            return 'the same file'
        return 'the same content' if filecmp.cmp(*paths, False) else None

    def picture(self, title: str) -> Picture:
        with suppress(Exception):  # a video, or a broken file
            pixels = read_image(self.name) if self.pixels is None else self.pixels
            return Picture(as_url(np.squeeze(pixels)), [title, self.name])
        return Picture(None, [title, self.name])


#: By source and set, and by the set's file: both images, and how they are the same.
_Found = dict[tuple[Part, Part], dict[str, tuple[_Image, _Image, str]]]


class _Index:
    """The images of the sets."""

    def __init__(self, near: bool) -> None:
        self._near = near
        self._datasets: list[tuple[Part, Any]] = []
        self._columns = {name: array('Q') for name in ('dataset', 'row', 'key')}
        self._checksums: dict[int, dict[int, list[int]]] = {}
        self._hashed = {name: array('Q') for name in ('place', 'hash')}

    def add(self, part: Part, dataset: Any, rows: Iterator[tuple[int, _Image]]) -> None:
        self._datasets.append((part, dataset))
        for row, image in rows:
            if self._near and (bits := image.perceptual_hash()) is not None:
                self._hashed['place'].append(len(self._columns['row']))
                self._hashed['hash'].append(bits)
            values = len(self._datasets) - 1, row, image.key()
            for column, value in zip(self._columns.values(), values):
                column.append(value)

    def sort(self) -> None:
        keys = np.frombuffer(self._columns['key'], np.uint64)
        self._order = keys.argsort()
        self._keys = keys[self._order]
        self._hashes = np.frombuffer(self._hashed['hash'], np.uint64)

    def matches(self, image: _Image) -> Iterator[tuple[Part, _Image, str]]:
        """Yield each image of a set that is ``image``, with how it is."""
        exact = set()
        by_checksum = self._with_key(image.key())
        for place in by_checksum.get(image.checksum(), ()) if by_checksum else ():
            part, other = self._at(place)
            if sameness := image.sameness(other):
                exact.add(place)
                yield part, other, sameness
        if self._near and (bits := image.perceptual_hash()) is not None:
            differing = (self._hashes ^ np.uint64(bits)).view(np.uint8).reshape(-1, 8)
            distances = _BITS_IN_A_BYTE[differing].sum(1)
            for number in np.flatnonzero(distances <= _MOST_BITS):
                if (place := self._hashed['place'][number]) not in exact:
                    yield *self._at(place), 'a near copy'

    def _with_key(self, key: int) -> dict[int, list[int]]:
        """Return the places with ``key``, by checksum. Raw tiles all have one size."""
        if key in self._checksums:
            return self._checksums[key]
        ends = (self._keys.searchsorted(np.uint64(key), s) for s in ('left', 'right'))
        found: dict[int, list[int]] = {}
        for place in self._order[slice(*ends)].tolist():
            found.setdefault(self._at(place)[1].checksum(), []).append(place)
        if found:
            self._checksums[key] = found
        return found

    def _at(self, place: int) -> tuple[Part, Any]:
        part, dataset = self._datasets[self._columns['dataset'][place]]
        return part, _Image.of(dataset, self._columns['row'][place])


def check_can_find_near_copies() -> None:
    """Refuse to start without the library that ``--near-copies`` needs."""
    if importlib.util.find_spec('imagehash') is None:
        raise ConfigError('--near-copies needs a library: pip install imagehash')


def add_overlap(
    page: Page,
    sources: Sequence[Part],
    sets: Sequence[Part],
    seconds: float | None,
    near: bool,
) -> None:
    """Add the shared images that can be found in so many ``seconds``."""
    if not sets:
        return
    parts = [*sets, *sources]
    budget = Budget(seconds, sum(len(part.stored_datasets) for part in parts))
    compared: dict[Part, int] = defaultdict(int)

    def images(part: Part, dataset: Any) -> Iterator[tuple[int, _Image]]:
        for row in budget.rows(len(dataset)):
            if (image := _Image.of(dataset, row)) is not None:
                compared[part] += 1
                yield row, image

    index = _Index(near)
    for part in sets:
        for dataset in part.stored_datasets:
            index.add(part, dataset, images(part, dataset))
    index.sort()
    found: _Found = defaultdict(dict)
    for part in sources:
        for dataset in part.stored_datasets:
            for _, image in images(part, dataset):
                for scored, other, sameness in index.matches(image):
                    found[part, scored].setdefault(other.name, (image, other, sameness))
    _report(page, found, near)
    _note_the_rest(page, parts, compared)


def _report(page: Page, found: _Found, near: bool) -> None:
    section = page.section('Images that are both trained on and scored')
    how = 'by path, by content and by look' if near else 'by path and by content'
    section.notes.append(
        f'Compared {how}.{"" if found else " The rows that were compared have none."}'
        + ' --near-copies also finds resized and recompressed copies.' * (not near)
    )
    for (source, scored), by_name in found.items():
        pairs = [by_name[name] for name in sorted(by_name)]
        title = f'{len(pairs):,} image(s) of {scored.title} are also in {source.title}'
        page.warnings.append(
            f'{title}, so its scores are too good. The first is {pairs[0][1].name}.'
        )
        rows = [[other.name, image.name, how] for image, other, how in pairs]
        more = [f'And {len(rows) - _MOST_LISTED:,} more.'] * (len(rows) > _MOST_LISTED)
        headings = scored.title, source.title, ''
        section.tables.append(Table(title, headings, rows[:_MOST_LISTED], more, True))
        pictures = [
            one.picture(part.title)
            for pair in pairs[:_MOST_DRAWN]
            for one, part in zip(pair[:2], (source, scored))
        ]
        section.galleries.append(Gallery(f'Side by side: {title}', pictures))


def _note_the_rest(
    page: Page, parts: Sequence[Part], compared: dict[Part, int]
) -> None:
    sizes = {part: sum(map(len, part.stored_datasets)) for part in parts}
    partly = [
        f'{compared[p]:,} of {sizes[p]:,} rows of {p.title}'
        for p in parts
        if 0 < compared[p] < sizes[p]
    ]
    if partly:
        page.notes.append(
            f'Shared images were sought in only {", ".join(partly)}. '
            '--full seeks in all.'
        )
    if unseen := [part.title for part in parts if not compared[part]]:
        page.notes.append(
            f'Shared images were not sought in {", ".join(unseen)}, '
            'whose rows name no file.'
        )
