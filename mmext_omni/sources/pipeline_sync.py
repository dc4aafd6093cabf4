"""A source's recipe is its pipelines. Those that start with main's go on with it."""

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

#: The way down to a dataset, by its number in each wrapper.
Place = tuple[int, ...]


def pipelines_of(entry: object) -> dict[str, list[Place]]:
    """Each distinct pipeline in a dataloader dict, as text, and where it stands."""
    recipe: dict[str, list[Place]] = {}
    for place, pipeline in _pipelines(get_setting(entry, 'dataset'), ()):
        recipe.setdefault(repr(_respelled(pipeline)), []).append(place)
    return recipe


def has_pipelines_of(main: object, entry: object) -> bool:
    """Whether two dataloader dicts have pipelines, and the same ones."""
    return list(pipelines_of(entry)) == list(pipelines_of(main)) != []


def _pipelines(cfg: object, place: Place) -> Iterator[tuple[Place, object]]:
    if not isinstance(cfg, Mapping):
        return
    if cfg.get('pipeline'):
        yield place, cfg['pipeline']
        if 'datasets' in cfg:  # the ones below only bring each into a common form
            return
    for number, part in enumerate(wrapped_datasets(cfg)):
        yield from _pipelines(part, (*place, number))


def _respelled(cfg: object) -> object:
    """Without the differences that inheritance and dumps make."""
    if isinstance(cfg, Mapping):
        settings = {**without_directives(cfg), 'type': type_name(cfg)}
        return sorted((str(key), _respelled(value)) for key, value in settings.items())
    return list(map(_respelled, cfg)) if isinstance(cfg, (list, tuple)) else cfg


class PipelineSync:
    """Passes a hook's change of main's recipe on to the sources that had the same.

    Args:
        entries: The dataloader dicts by name, main first.
        sources: What was built from them.
    """

    def __init__(
        self, entries: Mapping[str, object], sources: Mapping[str, Source]
    ) -> None:
        (main_name, main), *others = entries.items()
        self._others = [name for name, _ in others]
        self._places = (
            [first for first, *_ in pipelines_of(main).values()] if others else []
        )
        #: By follower, and then by each of main's pipelines, the datasets that have it.
        self._holders = {
            name: [
                [_at(sources[name].dataset, place) for place in places]
                for places in pipelines_of(entry).values()
            ]
            for name, entry in others
            if has_pipelines_of(main, entry)
        }
        self._seen = self._look(sources[main_name])

    def follow(self, main: Source) -> None:
        """Give the followers whatever has changed in ``main`` since the last call."""
        if not self._places:
            return
        before, self._seen = self._seen, self._look(main)
        if before == self._seen:
            return
        for level, (old, new) in enumerate(zip(before, self._seen)):
            if old != new and new['pipeline'] is not None:
                for levels in self._holders.values():
                    for holder in levels[level]:
                        _adopt(holder, old, new)
        follow = ', '.join(map(repr, self._holders)) or 'none'
        stay = ', '.join(repr(n) for n in self._others if n not in self._holders)
        log(
            f'The recipe of {main.name!r} has changed. Sources that follow: {follow}.'
            + f' With another recipe, and unchanged: {stay}.' * bool(stay),
            logging.INFO,
        )

    def _look(self, main: Source) -> list[dict[str, Any]]:
        looks = []
        for holder in (_at(main.dataset, place) for place in self._places):
            switches = {k: copy.copy(getattr(holder, k, None)) for k in SWITCHES}
            pipeline = getattr(holder, 'pipeline', None)
            looks.append(dict(switches, pipeline=pipeline, steps=steps_of(pipeline)))
        return looks


def _at(dataset: object, place: Place) -> Any:
    """``None`` if a hook has given main a dataset of another shape."""
    dataset = unsliced(dataset)
    for number in place:
        dataset = next(iter(wrapped_datasets(dataset)[number:]), None)
    return dataset


def _adopt(holder: Any, old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    # A transform that stays is the follower's own, so no cache holds another's samples.
    own = {id(a): b for a, b in zip(old['steps'], steps_of(holder.pipeline))}
    holder.pipeline = copy.deepcopy(new['pipeline'], own)
    for key in SWITCHES:
        if new[key] != old[key]:
            setattr(holder, key, copy.copy(new[key]))
