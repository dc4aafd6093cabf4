"""What other projects' streams leave out of their state."""

from __future__ import annotations

from .ancestry import is_a


def has_shuffle_buffer(dataset: object) -> bool:
    """Whether it is a Hugging Face stream that shuffles through a buffer."""
    steps = [getattr(dataset, '_ex_iterable', None)]
    while step := steps and steps.pop():
        if is_a(step, 'datasets.BufferShuffledExamplesIterable'):
            return True
        inner = getattr(step, 'ex_iterable', None)
        steps += [inner] if inner else getattr(step, 'ex_iterables', ())
    return False
