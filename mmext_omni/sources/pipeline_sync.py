"""Passes changes of main's pipelines on to the sources that began with the same.

Those sources are called followers.
"""

from __future__ import annotations

import copy
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from ..toolboxes.common.datasets import unsliced, wrapped_datasets
from ..toolboxes.common.pipelines import SWITCHES, steps_of
from ..utils.errors import log
from ..utils.settings import get_setting, type_name, without_directives
from .source import Source

#: The path to a wrapped dataset: its index in each wrapper, from the outside in.
Place = tuple[int, ...]


def pipelines_of(entry: object) -> dict[str, list[Place]]:
    """Return each distinct pipeline of a dataloader dict, as text, with its places."""
    places: dict[str, list[Place]] = {}
    for place, pipeline in _pipelines(get_setting(entry, 'dataset'), ()):
        places.setdefault(repr(_normalized(pipeline)), []).append(place)
    return places


def has_pipelines_of(main: object, entry: object) -> bool:
    """Return whether two dataloader dicts have pipelines, and the same pipelines."""
    pipelines = list(pipelines_of(entry))
    return pipelines == list(pipelines_of(main)) and bool(pipelines)


def _pipelines(cfg: object, place: Place) -> Iterator[tuple[Place, object]]:
    if not isinstance(cfg, Mapping):
        return
    if cfg.get('pipeline'):
        yield place, cfg['pipeline']
        if 'datasets' in cfg:  # the ones below only bring each into a common form
            return
    for number, part in enumerate(wrapped_datasets(cfg)):
        yield from _pipelines(part, (*place, number))


def _normalized(cfg: object) -> object:
    """Return ``cfg`` without the differences that inheritance and dumps make."""
    if isinstance(cfg, Mapping):
        settings = {**without_directives(cfg), 'type': type_name(cfg)}
        return sorted((str(key), _normalized(value)) for key, value in settings.items())
    return list(map(_normalized, cfg)) if isinstance(cfg, (list, tuple)) else cfg


class PipelineSync:
    """Passes a hook's change of main's pipelines on to the followers.

    Args:
        entries: The dataloader dicts by name, main first.
        sources: The sources that were built from ``entries``.
    """

    def __init__(
        self, entries: Mapping[str, object], sources: Mapping[str, Source]
    ) -> None:
        (main_name, main), *others = entries.items()
        self._others = [name for name, _ in others]
        self._places: list[Place] = []
        if others:
            self._places = [places[0] for places in pipelines_of(main).values()]
        #: By follower, and then by each of main's pipelines, the datasets that have it.
        self._holders = {
            name: [
                [_dataset_at(sources[name].dataset, place) for place in places]
                for places in pipelines_of(entry).values()
            ]
            for name, entry in others
            if has_pipelines_of(main, entry)
        }
        self._last_snapshot = self._snapshot(sources[main_name])

    def follow(self, main: Source) -> None:
        """Give the followers whatever has changed in ``main`` since the last call."""
        if not self._places:
            return
        before, self._last_snapshot = self._last_snapshot, self._snapshot(main)
        if before == self._last_snapshot:
            return
        for level, (old, new) in enumerate(zip(before, self._last_snapshot)):
            if old != new and new['pipeline'] is not None:
                for levels in self._holders.values():
                    for holder in levels[level]:
                        _adopt(holder, old, new)
        following = ', '.join(map(repr, self._holders)) or 'none'
        message = (
            f'The recipe of {main.name!r} has changed. '
            f'Sources that follow: {following}.'
        )
        unchanged = [repr(name) for name in self._others if name not in self._holders]
        if unchanged:
            message += f' With another recipe, and unchanged: {", ".join(unchanged)}.'
        log(message, logging.INFO)

    def _snapshot(self, main: Source) -> list[dict[str, Any]]:
        snapshots = []
        for holder in (_dataset_at(main.dataset, place) for place in self._places):
            switches = {k: copy.copy(getattr(holder, k, None)) for k in SWITCHES}
            pipeline = getattr(holder, 'pipeline', None)
            snapshots.append(
                dict(switches, pipeline=pipeline, steps=steps_of(pipeline))
            )
        return snapshots


def _dataset_at(dataset: object, place: Place) -> Any:
    """Return the wrapped dataset at ``place``.

    That is ``None`` if a hook has given main a dataset of another shape.
    """
    dataset = unsliced(dataset)
    for number in place:
        dataset = next(iter(wrapped_datasets(dataset)[number:]), None)
    return dataset


def _adopt(holder: Any, old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    """Give a follower's dataset main's ``new`` pipeline and switches."""
    # The follower keeps its own object of each transform that stays, so that no cache
    # holds another source's samples.
    kept = dict(zip(map(id, old['steps']), steps_of(holder.pipeline)))
    holder.pipeline = copy.deepcopy(new['pipeline'], kept)
    for key in SWITCHES:
        if new[key] != old[key]:
            setattr(holder, key, copy.copy(new[key]))
