"""Puts the rules into a model's heads, and tells them about the current batch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Optional

from torch import nn

from ..compat.modules import not_compiled
from ..utils.patching import intercepting
from .batch import BatchGaps
from .rules import Call, HeadRule
from .tables import Head

#: Returns the gaps of the batch that the model is given, or ``None`` if it has none.
GapReader = Callable[[], Optional[BatchGaps]]
#: The last is in force: that of a set, while training's waits below it.
_readers: list[GapReader] = []
#: A set is scored by the model that is training.
_intercepted: set[nn.Module] = set()


@contextmanager
def reading_gaps(reader: GapReader) -> Iterator[None]:
    """Let ``reader`` tell the rules about each batch, in a ``with`` block."""
    _readers.append(reader)
    try:
        yield
    finally:
        _readers.pop()


@contextmanager
def applying_rules(model: nn.Module, heads: Sequence[Head]) -> Iterator[None]:
    """Send the calls of ``model``'s heads through their rules, in a ``with`` block."""
    with ExitStack() as stack:
        for _, module, rule in heads:
            if rule and module not in _intercepted and (target := rule.target(module)):
                _intercepted.add(module)
                stack.callback(_intercepted.remove, module)
                run = partial(_run_rule, rule, module, model)
                stack.enter_context(intercepting(*target, run))
        yield


@not_compiled  # a compiled graph would keep the gaps of the batch that it was traced on
def _run_rule(
    rule: HeadRule,
    head: nn.Module,
    model: nn.Module,
    stock: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    batch = _readers[-1]() if _readers else None
    if batch is None:
        return stock(*args, **kwargs)
    return rule.run(Call(head, model, batch, stock), *args, **kwargs)
