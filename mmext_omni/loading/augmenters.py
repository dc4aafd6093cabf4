"""Seeds the augmentation libraries that do not draw from the global generators."""

from __future__ import annotations

import sys
from collections.abc import Callable

from ..toolboxes.common.pipelines import transforms_of
from ..utils.hashing import hash_at
from ..utils.seeding import seed_host


def seeder_of(dataset: object) -> Callable[[int], None]:
    """Return a function that seeds all generators of the dataset's present pipeline.

    imgaug has a global generator of its own. So has each pipeline of a newer
    Albumentations. Neither library is imported here.
    """
    seeders = [sys.modules['imgaug'].seed] if 'imgaug' in sys.modules else []
    if 'albumentations' in sys.modules:
        seeders += [
            part.set_random_seed
            for transform in transforms_of(dataset)
            for part in (transform, *getattr(transform, '__dict__', {}).values())
            if hasattr(part, 'set_random_seed')
        ]

    def seed_all(seed: int) -> None:
        seed_host(seed)
        for number, seeder in enumerate(seeders):
            seeder(hash_at(seed, number) >> 33)

    return seed_all if seeders else seed_host
