"""Sends the pictures of a dataset's ``visualize`` to the Runner's visualizer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from mmengine.visualization import Visualizer

from ..errors import ConfigError
from ..files import safe_name


def show_pictures(
    visualizer: Visualizer, pictures: object, prefix: str, step: int
) -> None:
    """Add ``pictures``: a dict by name, a list, or ``dict(images, img_metas)``."""
    used: set[str] = set()
    for number, (name, picture) in enumerate(_by_name(pictures)):
        safe = safe_name(f'{prefix}{name}')  # the local backend makes a file of it
        safe = f'{safe}_{number}' if safe in used else safe
        used.add(safe)
        visualizer.add_image(safe, _as_rgb(picture, name), step)


def _by_name(pictures: Any) -> list[tuple[Any, Any]]:
    if pictures is None:
        return []
    if not isinstance(pictures, Mapping):
        single = getattr(pictures, 'ndim', None) in (2, 3)
        return list(enumerate([pictures] if single else pictures))
    if not isinstance(pictures.get('images'), (list, tuple)):
        return list(pictures.items())
    metas = dict(enumerate(pictures.get('img_metas') or ()))
    return [
        (metas.get(number, {}).get('filename', number), picture)
        for number, picture in enumerate(pictures['images'])
    ]


def _as_rgb(picture: np.ndarray, name: object) -> np.ndarray:
    pixels = np.atleast_3d(np.asarray(picture))
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3):
        raise ConfigError(
            f'visualize() gave picture {name!r} the shape {np.shape(picture)}. Give '
            '(height, width) or (height, width, 3).'
        )
    if pixels.dtype.kind != 'u' and pixels.dtype.kind != 'i' and pixels.max() <= 1:
        pixels = pixels * 255
    return pixels.clip(0, 255).astype(np.uint8).repeat(3 // pixels.shape[2], axis=2)
