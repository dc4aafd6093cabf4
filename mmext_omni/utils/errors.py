"""The package's exceptions, its checks of settings, and its helpers for messages."""

from __future__ import annotations

import difflib
import logging
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any

from mmengine.logging import print_log

USE_OMNI_LOOP = "Give train_cfg type='OmniEpochTrainLoop' or 'OmniIterTrainLoop'"


class ConfigError(ValueError):
    """A setting is wrong. The message names it, its value and the fix."""


class SampleError(RuntimeError):
    """A source failed to deliver a sample or a batch."""


class CheckpointError(RuntimeError):
    """A checkpoint cannot be read, or does not fit this run."""


def describe_error(error: BaseException) -> str:
    """Return an exception's type and text."""
    text = f'{type(error).__name__}: {error}'
    if getattr(error, 'name', None) == 'pkg_resources':
        return f"{text}, which mmengine needs here: pip install 'setuptools<81'"
    return text


@contextmanager
def error_context(subject: str) -> Iterator[None]:
    """Turn any error in the context into a ``ConfigError`` that names ``subject``."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f'{subject}: {error}') from error
    except Exception as error:
        raise ConfigError(f'{subject}: {describe_error(error)}') from error


def add_note(error: Exception, note: str) -> None:
    """Put ``note`` into the message of ``error``, and leave its class alone."""
    is_text = len(error.args) == 1 and str(error) == error.args[0]
    error.args = (f'{error}\n{note}',) if is_text else (*error.args, note)
    if note not in str(error):  # its class builds its own message
        log(note, logging.ERROR)


def is_number(value: object) -> bool:
    """Return whether ``value`` is a finite real number, and not a bool."""
    return (
        isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    )


def check_count(key: str, value: Any, minimum: int = 1) -> int:
    """Return ``value`` as an int, if it is a whole number from ``minimum`` up."""
    if not is_number(value) or value != int(value) or value < minimum:
        raise ConfigError(
            f'{key} must be a whole number of at least {minimum}, but is {value!r}.'
        )
    return int(value)


def check_limit(key: str, value: Any, most: int) -> None:
    """Refuse a number above one of the limits that the manual states."""
    if is_number(value) and value > most:
        raise ConfigError(f'{key} is {value:,}, but may be up to {most:,}. Lower it.')


def check_positive(key: str, value: Any) -> float:
    """Return ``value`` as a float, if it is a finite number above zero."""
    if not is_number(value) or value <= 0:
        raise ConfigError(f'{key} must be a number above 0, but is {value!r}.')
    return float(value)


def check_choice(key: str, value: object, choices: Collection[object]) -> None:
    """Refuse a ``value`` that is not among ``choices``."""
    if value not in list(choices):
        raise ConfigError(f'{key} cannot be {value!r}.{_advice(value, choices)}')


def check_keys(kind: str, given: Iterable[object], known: Collection[object]) -> None:
    """Refuse the first key in ``given`` that is not in ``known``."""
    for key in given:
        if key not in known:
            raise ConfigError(f'unknown {kind} {key!r}.{_advice(key, known)}')


def did_you_mean(value: object, choices: Collection[object]) -> str:
    """Return ``' Did you mean ...?'`` for the nearest of ``choices``, or ``''``."""
    close = difflib.get_close_matches(str(value), [str(c) for c in choices], n=1)
    return f' Did you mean {close[0]!r}?' if close else ''


def _advice(value: object, choices: Collection[object]) -> str:
    return (
        f'{did_you_mean(value, choices)} Choose from: {", ".join(map(repr, choices))}.'
    )


def quote_some(names: Sequence[object], most: int = 12) -> str:
    """Quote the first few of ``names``, and count the rest.

    >>> quote_some('abc', most=2)
    "'a', 'b' and 1 more"
    """
    return list_some([repr(name) for name in names], most)


def list_some(texts: Sequence[str], most: int = 5) -> str:
    """List the first few of ``texts``, and count the rest."""
    listed = ', '.join(texts[:most])
    return f'{listed} and {len(texts) - most:,} more' if len(texts) > most else listed


def describe_error_briefly(error: BaseException) -> str:
    """Describe an error in one line, without mmengine's advice about registries."""
    text = describe_error(error).split('. Please check whether the value of')[0]
    return ' '.join(text.replace("KeyError: '", '').split())[:300]


def log(message: str, level: int = logging.WARNING) -> None:
    """Write ``message`` to the run's log.

    From any rank but the first, mmengine shows only errors.
    """
    print_log(message, logger='current', level=level)
