"""Keeps a resumed run from holding its scores against those of another measure."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..evaluation.score import SCORE, read_score
from ..state.format import peek_state
from ..toolboxes.common.metrics import OUTPUT_FILES, OUTPUT_FOLDERS
from ..utils.errors import is_number
from ..utils.settings import Settings
from .config_changes import Change

#: The keys of a dataloader or a metric that leave the scores as they are.
_PLUMBING = (
    *('batch_size', 'num_workers', 'persistent_workers', 'pin_memory'),
    *('prefetch_factor', 'timeout', 'collect_device', *OUTPUT_FOLDERS, *OUTPUT_FILES),
)


class Best(NamedTuple):
    """A best score so far that a checkpoint holds, and what to do about it."""

    key: str
    value: float
    #: Takes the score under the new measure, or ``None`` to start anew.
    replace: Callable[[float | None], None]


def changed_sets(changes: Sequence[Change], other_data: Collection[str]) -> set[str]:
    """Name the sets that are scored otherwise. The main one is ``''``.

    Args:
        changes: Those of the config.
        other_data: The sets that are known to have other images.
    """
    names = set(other_data)
    for change in changes:
        keys = change.path.split('.')
        if change.moves_data or keys[-1] in _PLUMBING:
            continue
        is_of_model = keys[0] == 'model' and 'test_cfg' in keys
        if is_of_model or change.is_under('val_dataloader', 'val_evaluator'):
            names.add('')
        for section in ('val_cfg.sources', 'model.routes'):
            if change.is_under(section):
                names.update(keys[2:3] or {**_dict(change.old), **_dict(change.new)})
    return names


def rescore(
    checkpoint: dict[str, Any],
    factors: Settings | None,
    sets: Collection[str],
    saved_for: Sequence[str],
    has_new_factors: bool,
) -> list[str]:
    """Recompute or forget the best scores in a checkpoint, and say what was done.

    Args:
        checkpoint: It is changed.
        factors: The loop's ``score``.
        sets: From ``changed_sets``.
        saved_for: The keys of ``save_best``.
        has_new_factors: Whether ``factors`` have changed.
    """
    weights, notes = read_score(factors), []
    rescored = _rescore_history(checkpoint, weights) if has_new_factors else {}

    def is_stale(key: str) -> bool:
        if key == SCORE and weights:
            return any(map(is_stale, weights))
        # Other sets copy main's settings, and `auto` may be any key.
        is_of_all = bool(sets) and key.startswith(('mean/', 'auto'))
        return '' in sets or is_of_all or any(key.startswith(f'{x}/') for x in sets)

    for key, value, replace in list(_bests(checkpoint, saved_for)):
        is_rescored = has_new_factors and key == SCORE
        if is_stale(key) or (is_rescored and value not in rescored):
            replace(None)
            notes.append(f'The best {key} starts anew, since it is measured otherwise.')
        elif is_rescored:
            replace(rescored[value])
            notes.append(
                f'The best {key} so far is {rescored[value]:.6g} by these factors.'
            )
    return list(dict.fromkeys(notes))


def forget_best_files(checkpoint: Settings) -> None:
    """Let ``save_best`` start anew. The files that it wrote stay where they are."""
    info = checkpoint['message_hub']['runtime_info']
    for key in [key for key in info if key.startswith(('best_score', 'best_ckpt'))]:
        del info[key]


def _rescore_history(checkpoint: Settings, weights: Settings) -> dict[float, float]:
    """Put the new score into each record, and return it by the old one."""
    new_by_old: dict[float, float] = {}
    for record in peek_state(checkpoint, 'evaluation').get('records', ()):
        metrics = record['metrics']
        if (old := metrics.pop(SCORE, None)) is None or not weights:
            continue
        if all(is_number(metrics.get(key)) for key in weights):
            new = sum(factor * metrics[key] for key, factor in weights.items())
            metrics[SCORE] = new
            new_by_old.setdefault(old, new)  # of equal scores, the first was the best
    return new_by_old


def _bests(checkpoint: Settings, saved_for: Sequence[str]) -> Iterator[Best]:
    info = checkpoint['message_hub']['runtime_info']
    for key in saved_for:
        suffix = f'_{key}' if len(saved_for) > 1 else ''
        if f'best_score{suffix}' in info:
            yield _best_file(info, key, suffix)
    for state in peek_state(checkpoint, 'train').get('early_stopping', ()):
        yield _patience(state, 'best_score', dict(wait_count=0))
    stored = checkpoint.get('param_schedulers') or []
    for part in stored.values() if isinstance(stored, Mapping) else [stored]:
        for state in (one for one in part if {'monitor', 'best'} <= one.keys()):
            yield _patience(state, 'best', dict(num_bad_epochs=0))


def _best_file(info: dict[str, Any], key: str, suffix: str) -> Best:
    def replace(score: float | None) -> None:
        if score is None:
            del info[f'best_score{suffix}']
            info.pop(f'best_ckpt{suffix}', None)  # so that the file is not deleted
        else:
            info[f'best_score{suffix}'] = score

    return Best(key, float(info[f'best_score{suffix}']), replace)


def _patience(state: dict[str, Any], name: str, fresh: Settings) -> Best:
    """For early stopping and plateau schedulers, which count results without a gain."""

    def replace(score: float | None) -> None:
        state.update({name: score, **({} if score is not None else fresh)})
        if 'uncounted' in state:  # a result by the old measure
            state['uncounted'] = None
        if score is None and 'rule_worse' in state:
            state[name] = state['rule_worse']

    return Best(state['monitor'], float(state[name]), replace)


def _dict(value: object) -> Settings:
    return value if isinstance(value, Mapping) else {}
