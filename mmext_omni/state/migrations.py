"""Converts each section of a stored state from one format version to the next."""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from ..utils.settings import Settings
from .serialization import serialize_state


def _add_parts(state: Settings) -> dict[str, Any]:
    """Add the parts that format 1 lacks to the train state.

    Format 1 has only rank 0's bad rows and streams, among the sources' positions.
    """
    sources = state['sources']
    streams = {
        name: dict(
            {key: saved[key] for key in ('passes', 'batches', 'samples')},
            state=serialize_state(saved['stream'], f'source {name!r}'),
        )
        for name, saved in sources.items()
        if saved['stream'] is not None
    }
    bad_rows = {name: saved['bad_rows'] for name, saved in sources.items()}
    return dict(
        state,
        begun=0,
        owed=dict(stages={}, metrics=None),
        input_sizes={},
        ranks=[dict(bad_rows=bad_rows, streams=streams, hooks={})],
    )


def _key_hooks_by_name(state: Settings) -> dict[str, Any]:
    """Key each ``OmniEvalHook`` by its name, and not by its number among all.

    For example, ``"OmniEvalHook 3 ('web')"`` becomes ``'web 1'``.
    """
    hooks = []
    for key, iteration in state['evaluated_at'].items():
        number, name = re.findall(r'OmniEvalHook (\d+) ?(.*)', key)[0]
        hooks.append((int(number), ast.literal_eval(name or "''"), iteration))
    evaluated_at = {}
    counts = Counter[str]()
    for _, name, iteration in sorted(hooks):
        counts[name] += 1
        evaluated_at[f'{name} {counts[name]}'] = iteration
    return dict(state, evaluated_at=evaluated_at)


#: The migrations, by old format version and section. Any other section is unchanged.
MIGRATIONS: dict[tuple[int, str], Callable[[Settings], dict[str, Any]]] = {
    (1, 'train'): _add_parts,
    (1, 'evaluation'): _key_hooks_by_name,
}
