"""Names a parameter group after the parameters in it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

_MOST_PARTS = 2


def name_groups(groups: Sequence[Sequence[str]]) -> list[str]:
    """A short, distinct title for each list of parameter names.

    >>> name_groups([['trunk.0.weight', 'trunk.1.weight'], ['head.weight']])
    ['trunk', 'head']
    >>> name_groups([[f'{n}.weight' for n in 'abc'], [f'{n}.bias' for n in 'abc']])
    ['*.weight', '*.bias']
    """
    if len(groups) == 1:
        return ['all parameters']
    owners = defaultdict(set)
    for number, names in enumerate(groups):
        for name in names:
            for prefix in _prefixes(name):
                owners[prefix].add(number)

    titles: list[str] = []
    for number, names in enumerate(groups):
        modules = (
            next((p for p in _prefixes(n) if len(owners[p]) == 1), n) for n in names
        )
        title = _abridge(list(dict.fromkeys(modules)), names)
        if not title or title in titles:
            title = f'{title} (group {number})'.strip()
        titles.append(title)
    return titles


def _prefixes(name: str) -> list[str]:
    parts = name.split('.')
    return ['.'.join(parts[:length]) for length in range(1, len(parts) + 1)]


def _abridge(modules: list[str], names: Sequence[str]) -> str:
    if len(modules) <= _MOST_PARTS:
        return ', '.join(modules)
    if len(endings := {name.rpartition('.')[2] for name in names}) == 1:
        return f'*.{endings.pop()}'
    return f'{modules[0]} and {len(modules) - 1} more'
