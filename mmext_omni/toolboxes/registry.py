"""The tables that describe a toolbox, and the registry in which they are looked up."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, NamedTuple, Union

from ..compat.ancestry import STOCK_PACKAGES, ancestors, is_a
from ..utils.errors import ConfigError, error_context
from .common.inference import ImageInput

if TYPE_CHECKING:
    from .common.formats import DatasetFormat
    from .common.heads import ClassLayer
    from .common.metrics import MetricRules

#: A class, or its name as in ``'mmdet.CocoDataset'``, which needs no import.
#: It stands for its subclasses too.
ClassName = Union[type, str]


class Drawing(NamedTuple):
    """The types of a toolbox's visualizer and visualization hook.

    Args:
        visualizer: The visualizer's registered name.
        hook: The hook's registered name.
        switch: The hook's argument, and attribute, that switches it on.
        method: The visualizer's method that draws a data sample.
        metainfo_method: Its method that takes metainfo, if it needs to be told.
    """

    visualizer: str
    hook: str
    switch: str
    method: str = 'add_datasample'
    metainfo_method: str = ''


@dataclass(frozen=True)
class Toolbox:
    """What this package needs to know of a toolbox, or of a user's own project.

    Every table may be left out.

    Args:
        name: The toolbox's package, which is also its scope.
        is_stock: Whether its classes keep mmengine's conventions: a transform makes no
            labels of its own, and a sampler's length is true.
        datasets: How each dataset numbers its classes.
        metrics: How each metric is fitted to the classes of a set.
        class_layers: The layers of its heads that have a row for each class.
        heads_not_remappable: Heads in which other weights depend on the classes too.
        classifier_backbones: The types of the backbones that have a ``num_classes``.
        parts_with_other_classes: The keys and types of model parts whose
            ``num_classes`` counts something else, such as an RPN's.
        text_encoders: The keys of model parts that take class names as text, so that
            the model fits any number of classes.
        classless_models: The types of models whose outputs are not of their datasets'
            classes.
        teacher_student_models: Models whose teacher and student are both validated.
        random_resizers: Batch augmentations that keep a drawn ``_input_size``.
        infinite_samplers: Samplers that never end, and ignore ``set_epoch``.
        fixed_size_batch_samplers: The types of batch samplers whose batches are short
            only as a pass ends.
        image_input: How its models are given a single image.
        plain_resizes: Transforms that only scale an image by ``scale_factor``, or pad
            it right and below. Their subclasses do not count.
        drawing: Its visualizer and visualization hook.
        picture_folders: For each hook that saves pictures, its folder's attribute.
        class_check_hooks: Hooks whose ``_check_head`` counts every head's classes.
        averaging_hooks: Hooks that move averaged weights on, as an ``EMAHook`` does.
        mode_switch_hooks: Hooks that change the run in the ``before_train_epoch`` of
            one epoch, and would not do so in a run that is resumed after it.
        rate_formula_hooks: Hooks that set the rates from the epoch and the iteration,
            in place of schedulers.
        bare_model_calls: For each hook that runs the model without its wrapper, the
            method in which it does.
    """

    name: str
    is_stock: bool = False
    datasets: Mapping[Any, DatasetFormat] = field(default_factory=dict)
    metrics: Mapping[Any, MetricRules] = field(default_factory=dict)
    class_layers: Sequence[ClassLayer] = ()
    heads_not_remappable: Sequence[ClassName] = ()
    classifier_backbones: Sequence[str] = ()
    parts_with_other_classes: Sequence[str] = ()
    text_encoders: Sequence[str] = ()
    classless_models: Sequence[str] = ()
    teacher_student_models: Sequence[ClassName] = ()
    random_resizers: Sequence[ClassName] = ()
    infinite_samplers: Sequence[ClassName] = ()
    fixed_size_batch_samplers: Sequence[str] = ()
    image_input: ImageInput | None = None
    plain_resizes: Sequence[ClassName] = ()
    drawing: Drawing | None = None
    picture_folders: Mapping[Any, str] = field(default_factory=dict)
    class_check_hooks: Sequence[ClassName] = ()
    averaging_hooks: Sequence[ClassName] = ()
    mode_switch_hooks: Sequence[ClassName] = ()
    rate_formula_hooks: Sequence[ClassName] = ()
    bare_model_calls: Mapping[Any, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        with error_context(f'toolbox {self.name!r}'):
            for table in fields(self):
                if table.default == ():
                    _check_is_list(table.name, getattr(self, table.name))
            for name in (*self.datasets, *self.metrics):
                qualified_name(name)
            _check_rows('datasets', self.datasets.values(), 'DatasetFormat')
            _check_rows('metrics', self.metrics.values(), 'MetricRules')
            _check_rows('class_layers', self.class_layers, 'ClassLayer')


def _check_is_list(table: str, value: object) -> None:
    """Refuse a single row, which a forgotten comma leaves in place of a tuple."""
    if type(value) not in (list, tuple):
        raise ConfigError(f'{table} is {value!r}. Give a list, even of one.')


def _check_rows(table: str, rows: Iterable[object], kind: str) -> None:
    for row in rows:
        if isinstance(row, type) or not is_a(row, f'mmext_omni.{kind}'):
            raise ConfigError(f'{table} has {row!r}. Give an instance of {kind}.')


#: The registered toolboxes by name, newest first.
TOOLBOXES: dict[str, Toolbox] = {}


def register_toolbox(toolbox: Toolbox) -> None:
    """Register a toolbox, in place of any of its name and ahead of all others.

    Args:
        toolbox: The toolbox's tables.
    """
    others = {name: known for name, known in TOOLBOXES.items() if name != toolbox.name}
    TOOLBOXES.clear()
    TOOLBOXES.update({toolbox.name: toolbox, **others})
    if toolbox.is_stock:
        STOCK_PACKAGES.add(toolbox.name)


def image_input_of(scope: str | None) -> ImageInput:
    """Return how the models of a toolbox are given a single image."""
    toolbox = TOOLBOXES.get(scope or '')
    return (toolbox and toolbox.image_input) or ImageInput()


def all_rows(table: str) -> list[Any]:
    """List the rows that any toolbox has in a table of ``Toolbox``."""
    return [row for toolbox in TOOLBOXES.values() for row in getattr(toolbox, table)]


def is_listed(table: str, thing: object) -> bool:
    """Return whether a table lists the class of ``thing``, or one of its bases."""
    return is_a(thing, *map(qualified_name, all_rows(table)))


def row_for(table: str, thing: object) -> Any:
    """Return a table's row for the nearest class of ``thing``, or else ``None``."""
    rows = {
        qualified_name(name): row
        for toolbox in reversed(TOOLBOXES.values())
        for name, row in getattr(toolbox, table).items()
    }
    return next((rows[name] for name in ancestors(thing) if name in rows), None)


def qualified_name(name: ClassName) -> str:
    """Return a class, or its name, as ``'package.Class'``."""
    if not isinstance(name, str):
        return ancestors(name)[0]
    if name.count('.') != 1:
        raise ConfigError(
            f'{name!r} names no class. Give the class itself, or its top package and '
            "its name, as in 'mmdet.CocoDataset'."
        )
    return name
