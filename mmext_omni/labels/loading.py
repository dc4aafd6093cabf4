"""Fits a checkpoint that is being loaded to the classes of the run."""

from __future__ import annotations

import logging
from collections.abc import MutableMapping
from typing import Any

from torch import nn

from ..errors import CheckpointError, listed, log
from ..settings import Settings
from ..toolboxes import CLASSES, kind_of, names_in
from .class_list import ClassList
from .weights import ClassRows, Names


def stored_names(metainfo: Settings, classes: ClassList) -> Names:
    """Return a checkpoint's classes, with the names that main's ``labels`` give them."""
    own, known = names_in(metainfo) or (), set(classes.names)
    renamed = {
        old: new for old, new in classes.main_renames.items() if old not in known
    }
    names = [renamed.get(name) or name for name in own]
    is_stuff = (one['stuff'] for one in CLASSES.traits(metainfo, {}).values())
    return Names(names, sum(is_stuff))


def carry_over(
    model: nn.Module,
    state: MutableMapping[str, Any],
    prefix: str,
    metainfo: Settings,
    classes: ClassList,
    trains: bool,
) -> None:
    """Change a checkpoint's ``state`` so that each class finds its own rows in it.

    Args:
        model: One task's.
        state: The checkpoint's weights.
        prefix: What the model's keys begin with there.
        metainfo: Names the checkpoint's outputs.
        classes: The task's.
        trains: If ``False``, the weights are scored as they are, so they must all fit.
    """
    old, new = stored_names(metainfo, classes), Names(classes.names, classes.stuff)
    if tuple(old.names) == classes.names or kind_of(metainfo) is not classes.kind:
        return
    old_names, plural = set(old.names), classes.kind.plural
    fresh = [name for name in new.names if name not in old_names]
    gone = [name for name in old.names if name not in set(new.names)]
    rows = ClassRows(model, state, prefix, old, new)
    if not trains and (not rows.is_complete or (fresh and gone)):
        raise CheckpointError(
            f'the checkpoint was trained on the {plural} {listed(old.names)}, and this '
            f'config has {listed(new.names)}. To score it as it was trained, give '
            f'train_cfg classes={_to_paste(old)}, and rename with labels where the data '
            "has other words. If it is numbered as main is, give train_dataloader labels='own'."
        )
    if len(fresh) == len(new.names) or not rows.keys:
        log(
            f'The checkpoint has other {plural} ({listed(old.names)}), and no rows of it '
            'go by name. Whatever has the right shape is loaded as it is.',
            logging.INFO,
        )
        return
    if fresh and not trains:  # as training would have, before it loads
        for name in dict.fromkeys(key.partition('.')[0] for key in rows.keys):
            getattr(model.get_submodule(name), 'init_weights', lambda: None)()
    rows.carry_over()
    layers = list(dict.fromkeys(key.rpartition('.')[0] for key in rows.keys))
    log(
        f'The rows of {len(new.names) - len(fresh):,} {plural} are carried over by name, '
        f'in {listed(layers, 4)}.'
        + (f' New: {listed(fresh)}.' if fresh else '')
        + (f' Left behind: {listed(gone)}.' if gone else ''),
        logging.INFO,
    )


def check_resumes(metainfo: Settings, classes: ClassList, task: str | None) -> None:
    """Refuse to resume under other classes, which the optimizer's state would not follow.

    Args:
        metainfo: Names the checkpoint's outputs.
        classes: The task's.
        task: Its name, if the model has several.
    """
    old = stored_names(metainfo, classes)
    if tuple(old.names) != classes.names:
        line = _to_paste(old) if task is None else f'{{{task!r}: {_to_paste(old)}}}'
        raise CheckpointError(
            f'cannot resume: the checkpoint has the {classes.kind.plural} '
            f'{listed(old.names)}, and this config has {listed(classes.names)}. To go on '
            f'as before, give train_cfg classes={line}. To start a new run from its '
            'weights, use load_from without resume: that carries them over by name.'
        )


def _to_paste(old: Names) -> str:
    return repr(list(old.names))
