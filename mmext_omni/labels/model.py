"""What a model's config says about its classes, and whether that fits their list."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Union

from torch import nn

from ..toolboxes.common.keypoints import (
    KEYPOINT_COUNTS,
    KEYPOINTS,
    KEYPOINTS_COUNTED_IN,
)
from ..toolboxes.common.renumbering import DEFAULT_VOID
from ..toolboxes.registry import all_rows
from ..utils.errors import ConfigError, is_number, quote_some
from ..utils.settings import Settings, get_setting, type_name, without_directives
from .class_list import ClassList

#: The keys and list indices that lead to a part of a model.
Path = tuple[Union[str, int], ...]
_COUNTED_IN = ('data_preprocessor', 'train_cfg')


class Mismatch(NamedTuple):
    """A setting that does not fit the classes, and the value that would."""

    path: Path
    value: Any
    right: Any


@dataclass(frozen=True)
class TaskModel:
    """One task's model.

    Args:
        model: The task's config or, if the Runner was given no config, its module.
        place: The keys that lead from the config's ``model`` to this task.
        key_prefix: The prefix of the task's unshared weights in a checkpoint.
    """

    model: Any
    place: Path = ()
    key_prefix: str = ''

    @property
    def has_classes(self) -> bool:
        """Whether the model predicts the classes of its datasets."""
        return type_name(self.model) not in all_rows('classless_models')

    @property
    def void(self) -> int:
        """The label of the pixels that the model's loss ignores."""
        heads = (part for path, part in _parts(self.model) if _is_head(path))
        values = (get_setting(head, 'ignore_index') for head in heads)
        return next(filter(is_number, values), DEFAULT_VOID)

    @property
    def output_keypoints(self) -> Sequence[int] | None:
        """The indices of the keypoints that mmpose's ``test_cfg`` picks, if any."""
        return get_setting(
            get_setting(self.model, 'test_cfg'), 'output_keypoint_indices'
        )

    def shares_head(self, shared: Sequence[str]) -> bool:
        """Return whether any ``shared`` path is, holds or lies in the classifier."""
        heads = ['.'.join(map(str, p)) for p, _ in _parts(self.model) if _is_head(p)]
        return any(
            get_setting(self.model, path.partition('.')[0]) is not None
            and (
                any(f'{head}.'.startswith(f'{path}.') for head in heads)
                or any(layer.matches(path) for layer in all_rows('class_layers'))
            )
            for path in shared
        )

    def mismatches(self, classes: ClassList) -> list[Mismatch]:
        """List the model's settings that do not fit ``classes``."""
        parts = list(_parts(self.model))
        takes_text = any(
            path[-1:] == (k,) for path, _ in parts for k in all_rows('text_encoders')
        )
        if takes_text or not self.has_classes:
            return []
        rule = _keypoint_mismatches if classes.kind is KEYPOINTS else _class_mismatches
        return [found for path, part in parts for found in rule(path, part, classes)]

    @property
    def most_classes(self) -> int:
        """The highest ``num_classes`` anywhere in the model."""
        counts = (get_setting(part, 'num_classes') for _, part in _parts(self.model))
        return max(filter(is_number, counts), default=0)


def check_heads(
    models: Sequence[TaskModel], classes: ClassList, has_own_numbers: bool
) -> None:
    """Refuse models that do not fit their classes, with the lines to paste.

    Args:
        models: The models of the tasks that have these classes.
        classes: The tasks' class list.
        has_own_numbers: Whether a source has ``labels='own'``. It may then have more
            classes than anything names, or a head of its own.
    """
    may_be_larger = has_own_numbers and not classes.is_chosen
    if may_be_larger and models[0].most_classes >= len(classes.names):
        return
    found: list[str] = []
    changes: dict[Any, Any] = {}
    for task_model in models:
        mismatches = task_model.mismatches(classes)
        found += [
            f'{_dotted((*task_model.place, *m.path))} {_describe_value(m.value)}'
            for m in mismatches
        ]
        if mismatches and isinstance(task_model.model, Mapping):
            parent = changes
            for key in task_model.place:
                parent = parent.setdefault(key, {})
            parent.update(_changes(task_model.model, mismatches))
    if found:
        lines = [f'model = {_as_code(changes)}']
        if 'data_preprocessor' in changes:  # a test script's --tta takes this one
            lines.append(
                f'data_preprocessor = {_as_code(changes["data_preprocessor"])}'
            )
        fix = 'Merge this into the config:\n\n' + '\n'.join(lines) + '\n\n'
        raise ConfigError(
            f'the model has {len(classes.names):,} {classes.kind.plural} '
            f'({quote_some(classes.names)}), but {", ".join(found)}. '
            f'{fix if changes else "Build it for that many. "}'
            'To choose others, list them as classes=[...] in train_cfg.'
        )


def _parts(part: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield each dict of a config, or each module of a model, with its path."""
    children: Any = ()
    if isinstance(part, (Mapping, nn.Module)):
        yield path, part
        children = part.items() if isinstance(part, Mapping) else part.named_children()
    elif isinstance(part, (list, tuple)):
        children = enumerate(part)
    for key, child in children:
        yield from _parts(child, (*path, key))


def _is_head(path: Path) -> bool:
    last = next((key for key in reversed(path) if not str(key).isdigit()), '')
    is_of_other_classes = bool(set(path) & set(all_rows('parts_with_other_classes')))
    return str(last).endswith(('head', 'heads')) and not is_of_other_classes


def _class_mismatches(path: Path, part: Any, classes: ClassList) -> Iterator[Mismatch]:
    count = len(classes.names)
    things = count - classes.stuff
    expected = dict(num_things_classes=things, num_stuff_classes=classes.stuff)
    in_head = any(_is_head(path[: depth + 1]) for depth in range(len(path)))
    is_other = {*path, type_name(part)} & set(all_rows('parts_with_other_classes'))
    is_counted = (
        in_head
        or set(path) & set(_COUNTED_IN)
        or type_name(part) in all_rows('classifier_backbones')
    )
    if is_counted and not is_other:
        if not is_number(get_setting(part, 'num_things_classes')):
            expected['num_classes'] = things
        yield from _weight_mismatches(path, part, classes)
        if classes.main.target != 'boxes':
            yield from _void_mismatches(path, part, classes)
    for key, right in expected.items():
        value = get_setting(part, key)
        is_off = key == 'num_classes' and is_number(value) and value < 0
        if is_number(value) and value != right and not is_off:
            yield Mismatch((*path, key), value, right)
            # mmseg's heads have as many channels as classes, or one for two classes.
            is_seg = key == 'num_classes' and get_setting(part, 'channels') is not None
            channels = get_setting(part, 'out_channels') if is_seg else None
            if channels in (1, value):
                yield Mismatch((*path, 'out_channels'), channels, count)


def _weight_mismatches(path: Path, part: Any, classes: ClassList) -> Iterator[Mismatch]:
    """Yield the lists of class weights that do not fit ``classes``.

    Such a list has a weight for each class, and may end with the background's.
    """
    count = len(classes.names)
    before = classes.main.names or ()
    for key in ('class_weight', 'pos_weight'):
        weights = get_setting(part, key)
        if not isinstance(weights, (list, tuple)):
            continue
        fits_main = len(weights) in (len(before), len(before) + 1)
        # A list for main's classes may have the right length by chance, since the
        # background's weight is optional.
        is_stale = 'loss_cls' in path and len(weights) == len(before) + 1 == count
        is_stale |= 'loss_cls' not in path and len(weights) == len(before) != count
        if is_stale or len(weights) not in (count, count + 1):
            known = dict(zip(before, weights)) if fits_main else {}
            background = list(weights[len(before) :]) if fits_main else []
            right = [known.get(name, 1.0) for name in classes.names] + background
            yield Mismatch((*path, key), weights, right)


def _void_mismatches(path: Path, part: Any, classes: ClassList) -> Iterator[Mismatch]:
    """Yield the void labels that were past main's classes, and now number a class."""
    main_count, count = len(classes.main.names or ()), len(classes.names)
    for key in ('ignore_index', 'seg_pad_val'):
        value = get_setting(part, key)
        if is_number(value) and main_count <= value < count:
            yield Mismatch((*path, key), value, max(DEFAULT_VOID, count))


def _keypoint_mismatches(
    path: Path, part: Any, classes: ClassList
) -> Iterator[Mismatch]:
    if _dotted(path) not in KEYPOINTS_COUNTED_IN:
        return
    count = len(classes.names)
    for key in KEYPOINT_COUNTS:
        value = get_setting(part, key)
        fitting = (count, 3 * count) if key == 'out_channels' else (count,)  # UDP's
        if is_number(value) and value not in fitting:
            is_triple = value == 3 * len(classes.main.names or ())
            yield Mismatch((*path, key), value, fitting[-1] if is_triple else count)


def _changes(cfg: Any, mismatches: Sequence[Mismatch], whole: bool = False) -> Any:
    """Return what to merge over ``cfg``. A list is not merged, and so is given whole.

    So is the data preprocessor, which may come from a key beside the model.
    """
    if not mismatches:
        return cfg
    if not mismatches[0].path:
        return mismatches[0].right
    is_list = isinstance(cfg, (list, tuple))
    result = {}
    items = enumerate(cfg) if is_list else without_directives(cfg).items()
    for key, value in items:
        below = [m._replace(path=m.path[1:]) for m in mismatches if m.path[0] == key]
        if below or whole or is_list:
            result[key] = _changes(
                value, below, whole or is_list or key == 'data_preprocessor'
            )
    return list(result.values()) if is_list else result


def _as_code(value: Any) -> str:
    if isinstance(value, Mapping):
        settings: Settings = {k: v for k, v in value.items() if k != '_scope_'}
        if all(str(key).isidentifier() for key in settings):
            arguments = ', '.join(f'{k}={_as_code(v)}' for k, v in settings.items())
            return f'dict({arguments})'
        items = ', '.join(f'{k!r}: {_as_code(v)}' for k, v in settings.items())
        return f'{{{items}}}'
    if isinstance(value, list):
        return f'[{", ".join(map(_as_code, value))}]'
    if isinstance(value, type):
        return repr(f'{value.__module__}.{value.__name__}')
    return repr(value)


def _dotted(path: Path) -> str:
    return '.'.join(map(str, path))


def _describe_value(value: Any) -> str:
    if isinstance(value, (list, tuple)):
        return f'has {len(value)} values'
    return f'is {value}'
