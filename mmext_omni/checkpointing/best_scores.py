"""Recomputes or resets a resumed run's best scores, if their measure has changed."""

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
_KEYS_WITHOUT_EFFECT = (
    'batch_size',
    'num_workers',
    'persistent_workers',
    'pin_memory',
    'prefetch_factor',
    'timeout',
    'collect_device',
    *OUTPUT_FOLDERS,
    *OUTPUT_FILES,
)


class Best(NamedTuple):
    """A best score that a checkpoint holds, and a function that replaces it."""

    key: str
    value: float
    #: Takes the score under the new measure, or ``None`` to start anew.
    replace: Callable[[float | None], None]


def changed_sets(changes: Sequence[Change], other_data: Collection[str]) -> set[str]:
    """Return the names of the sets whose scoring has changed. Main's is ``''``.

    Args:
        changes: The config's changes since the checkpoint.
        other_data: The sets that are known to have different images now.
    """
    names = set(other_data)
    for change in changes:
        keys = change.path.split('.')
        if change.moves_data or keys[-1] in _KEYS_WITHOUT_EFFECT:
            continue
        is_test_cfg = keys[0] == 'model' and 'test_cfg' in keys
        if is_test_cfg or change.is_under('val_dataloader', 'val_evaluator'):
            names.add('')
        for section in ('val_cfg.sources', 'model.routes'):
            if change.is_under(section):
                if len(keys) > 2:  # the path names one set
                    names.add(keys[2])
                else:
                    names.update(_as_dict(change.old), _as_dict(change.new))
    return names


def rescore(
    checkpoint: dict[str, Any],
    factors: Settings | None,
    sets: Collection[str],
    saved_for: Sequence[str],
    has_new_factors: bool,
) -> list[str]:
    """Recompute or forget a checkpoint's best scores, and return notes for the log.

    Args:
        checkpoint: The checkpoint, which is changed in place.
        factors: The loop's ``score``.
        sets: The result of ``changed_sets``.
        saved_for: The keys of ``save_best``.
        has_new_factors: Whether ``factors`` have changed.
    """
    weights = read_score(factors)
    notes = []
    rescored = _rescore_history(checkpoint, weights) if has_new_factors else {}

    def is_stale(key: str) -> bool:
        if key == SCORE and weights:
            return any(map(is_stale, weights))
        # Other sets copy main's settings, and `auto` may be any key.
        if '' in sets or (sets and key.startswith(('mean/', 'auto'))):
            return True
        return any(key.startswith(f'{name}/') for name in sets)

    for key, value, replace in list(_best_scores(checkpoint, saved_for)):
        is_rescored = has_new_factors and key == SCORE
        if is_stale(key) or (is_rescored and value not in rescored):
            replace(None)
            notes.append(f'The best {key} starts anew, since its measure changed.')
        elif is_rescored:
            replace(rescored[value])
            notes.append(
                f'The best {key} so far is {rescored[value]:.6g} with the new factors.'
            )
    return list(dict.fromkeys(notes))


def forget_best_files(checkpoint: Settings) -> None:
    """Let ``save_best`` start anew. The files that it wrote stay where they are."""
    info = checkpoint['message_hub']['runtime_info']
    for key in [key for key in info if key.startswith(('best_score', 'best_ckpt'))]:
        del info[key]


def _rescore_history(checkpoint: Settings, weights: Settings) -> dict[float, float]:
    """Recompute each record's score, and return a map from old scores to new."""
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


def _best_scores(checkpoint: Settings, saved_for: Sequence[str]) -> Iterator[Best]:
    info = checkpoint['message_hub']['runtime_info']
    for key in saved_for:
        suffix = f'_{key}' if len(saved_for) > 1 else ''
        if f'best_score{suffix}' in info:
            yield _best_of_save_best(info, key, suffix)
    for state in peek_state(checkpoint, 'train').get('early_stopping', ()):
        yield _best_with_patience(state, 'best_score', dict(wait_count=0))
    stored = checkpoint.get('param_schedulers') or []
    by_optimizer = stored.values() if isinstance(stored, Mapping) else [stored]
    for states in by_optimizer:
        for state in states:
            if {'monitor', 'best'} <= state.keys():
                yield _best_with_patience(state, 'best', dict(num_bad_epochs=0))


def _best_of_save_best(info: dict[str, Any], key: str, suffix: str) -> Best:
    def replace(score: float | None) -> None:
        if score is None:
            del info[f'best_score{suffix}']
            info.pop(f'best_ckpt{suffix}', None)  # so that the file is not deleted
        else:
            info[f'best_score{suffix}'] = score

    return Best(key, float(info[f'best_score{suffix}']), replace)


def _best_with_patience(state: dict[str, Any], name: str, reset: Settings) -> Best:
    """Return the best score of an early-stopping hook or a plateau scheduler.

    Both count the results without a gain. ``reset`` sets that count to zero.
    """

    def replace(score: float | None) -> None:
        state[name] = score
        if score is None:
            state.update(reset)
        if 'uncounted' in state:  # a result by the old measure
            state['uncounted'] = None
        if score is None and 'rule_worse' in state:
            state[name] = state['rule_worse']

    return Best(state['monitor'], float(state[name]), replace)


def _as_dict(value: object) -> Settings:
    return value if isinstance(value, Mapping) else {}
