"""What turns a section of each stored format into that of the next."""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from ..settings import Settings


def _add_parts(state: Settings) -> dict[str, Any]:
    return dict(state, owed=dict(stages={}, metrics=None), input_sizes={})


def _know_hooks_by_name(state: Settings) -> dict[str, Any]:
    """From ``"OmniEvalHook 3 ('web')"``, the third of all, to ``'web 1'``."""
    hooks, counts = [], Counter[str]()
    for key, iteration in state['evaluated_at'].items():
        place, name = re.findall(r'OmniEvalHook (\d+) ?(.*)', key)[0]
        hooks.append((int(place), ast.literal_eval(name or "''"), iteration))
    evaluated_at = {}
    for _, name, iteration in sorted(hooks):
        counts[name] += 1
        evaluated_at[f'{name} {counts[name]}'] = iteration
    return dict(state, evaluated_at=evaluated_at)


#: By format and section. Any other section stayed as it was.
MIGRATIONS: dict[tuple[int, str], Callable[[Settings], dict[str, Any]]] = {
    (1, 'train'): _add_parts,
    (1, 'evaluation'): _know_hooks_by_name,
}
