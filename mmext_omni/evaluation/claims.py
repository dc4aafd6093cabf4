"""Keeps two results from being reported under one key."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from ..errors import ConfigError

#: The origin of the results on the Runner's own validation sets.
VALIDATION = 'the validation loop'


class KeyClaims:
    """Who reports which keys, or families of keys."""

    def __init__(self) -> None:
        self._origins: dict[Hashable, str] = {}

    def claim(self, origin: str, keys: Iterable[Hashable]) -> None:
        """Reserve ``keys`` for the results of ``origin``."""
        for key in keys:
            if (owner := self._origins.setdefault(key, origin)) != origin:
                family = isinstance(key, tuple) and f'{key[1]} under {key[0]}...'
                raise ConfigError(
                    f'{owner} and {origin} both report {family or repr(key)}, which '
                    'puts two results under one key. Give the set a name of its own, '
                    'or the metric a prefix.'
                )
