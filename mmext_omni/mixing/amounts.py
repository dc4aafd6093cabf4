"""Reads a number per source, as users write ratios and weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Union

from ..utils.errors import ConfigError, check_keys, error_context, is_number
from ..utils.settings import to_builtin

Amounts = Union[Mapping[str, float], Sequence[float]]


def read_amounts(key: str, amounts: object, names: Sequence[str]) -> list[float]:
    """Return one number for each of ``names``, none negative and not all zero.

    >>> read_amounts('ratio', dict(web=1, main=2), ['main', 'web'])
    [2.0, 1.0]
    """
    amounts = to_builtin(amounts)
    listed = ', '.join(map(repr, names))
    if isinstance(amounts, Mapping):
        with error_context(key):
            check_keys('source', amounts, names)
        if missing := [name for name in names if name not in amounts]:
            raise ConfigError(
                f'{key} has no value for source {missing[0]!r}. Give one for each '
                f'of: {listed}.'
            )
        values = [amounts[name] for name in names]
    elif isinstance(amounts, (list, tuple)) and len(amounts) == len(names):
        values = list(amounts)
    else:
        raise ConfigError(
            f'{key} is {amounts!r}, but needs {len(names)} values: a dict by name, '
            f'or a list in the order {listed}.'
        )
    # Hooks compute weights from metrics, which may be tensors.
    values = list(map(to_builtin, values))
    for name, value in zip(names, values):
        if not is_number(value) or value < 0:
            raise ConfigError(
                f'{key} is {value!r} for source {name!r}. Give a finite number, 0 or '
                'more.'
            )
    if not any(values):
        raise ConfigError(f'{key} is 0 for all of {listed}. Raise at least one.')
    return [float(value) for value in values]
