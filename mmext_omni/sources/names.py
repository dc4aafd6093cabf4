"""Reads the names of a loop's ``sources``, and their order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..utils.errors import ConfigError, check_keys, error_context
from ..utils.settings import without_directives


def name_entries(
    entries: object, reserved: Mapping[str, str], order: Sequence[str] | None = None
) -> dict[str, Any]:
    """Return ``sources`` as a dict by name, without the entries that are ``None``.

    Args:
        entries: A dict by name, a list, or ``None``.
        reserved: Names that cannot be used, each with the reason.
        order: The names that come first.
    """
    if isinstance(entries, (list, tuple)):
        entries = {f'aux{number}': entry for number, entry in enumerate(entries)}
    if not isinstance(entries, (Mapping, type(None))):
        raise ConfigError(
            f'sources must be a dict by name or a list, but is {entries!r}.'
        )
    by_name = without_directives(entries or {})
    first = [order] if isinstance(order, str) else order or ()
    with error_context('source_order'):
        check_keys('source', first, by_name)
    ordered = (*first, *by_name)
    named = {name: by_name[name] for name in ordered if by_name[name] is not None}
    for name in named:
        check_name(name, reserved)
    return named


def check_name(name: object, reserved: Mapping[str, str]) -> None:
    """Refuse a name that is not text, or is one of ``reserved``."""
    if not isinstance(name, str) or not name:
        raise ConfigError(f'{name!r} cannot be a name. Use a string that is not empty.')
    if name in reserved:
        raise ConfigError(
            f'{name!r} cannot be a name: {reserved[name]}. Choose another.'
        )
