"""Finds out before training that a set's images are not where its rows say."""

from __future__ import annotations

import os

from mmengine.dataset import BaseDataset

from ..compat.rows import stored_row
from ..errors import ConfigError, describe
from ..seeding import preserve_generators
from ..toolboxes.common.datasets import leaves


def check_images_are_there(dataset: object) -> None:
    """Refuse a dataset whose first or last image is missing."""
    for leaf in (one for one in leaves(dataset) if isinstance(one, BaseDataset)):
        for row in {0, len(leaf) - 1} if len(leaf) else ():
            path = stored_row(leaf, row).get('img_path')
            if isinstance(path, str) and '://' not in path and not os.path.exists(path):
                _try_to_load(leaf, row, path)  # since a backend may know the path


def _try_to_load(dataset: BaseDataset, row: int, path: str) -> None:
    try:
        with preserve_generators():
            dataset[row]
    except Exception as error:
        raise ConfigError(
            f'its image {path} is missing ({describe(error)}). Check the data_root and '
            'the data_prefix of its dataset.'
        ) from error
