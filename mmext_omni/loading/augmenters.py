"""Seeds the augmentation libraries that do not draw from the global generators."""

from __future__ import annotations

import sys
from collections.abc import Callable

from ..toolboxes.common.datasets import leaves
from ..toolboxes.common.pipelines import transforms_of
from ..utils.hashing import hash_at
from ..utils.seeding import seed_host

#: Each library, and the method that seeds the generator of one of its augmenters.
_SEED_METHODS = dict(imgaug='seed_', albumentations='set_random_seed')


def seeder_of(dataset: object) -> Callable[[int], None]:
    """Return a function that seeds all generators of the dataset's present pipeline.

    Each pipeline of a newer Albumentations has a generator of its own. imgaug's share
    one, until they are copied or pickled. Neither library is imported here.
    """
    methods = [name for key, name in _SEED_METHODS.items() if key in sys.modules]
    if not methods:
        return seed_host
    seeders = [sys.modules['imgaug'].seed] if 'imgaug' in sys.modules else []
    seeders += [
        getattr(part, method)
        for holder in (*leaves(dataset), *transforms_of(dataset))
        for part in (holder, *getattr(holder, '__dict__', {}).values())
        for method in methods
        if hasattr(type(part), method)
    ]

    def seed_all(seed: int) -> None:
        seed_host(seed)
        for number, seeder in enumerate(seeders):
            seeder(hash_at(seed, number) >> 33)

    return seed_all
