"""``DatasetFormat``, the base of the toolboxes' tables of datasets, and its lookup."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...compat.ancestry import keeps_stock, owner_of
from ...compat.rows import stored_metainfo, stored_row
from ...utils.errors import ConfigError
from ...utils.settings import Settings
from ..registry import row_for
from .datasets import wrapped_datasets
from .metainfo import ClassMetainfo, metainfo_of
from .renumbering import Renumbering
from .rows import has_label_fields, renumber_rows


class NamesInFiles(NamedTuple):
    """The classes that annotation files name, in the order that the toolbox gives them.

    ``placeholders`` are those that a tool added and that label nothing.
    """

    names: Sequence[Any]
    placeholders: Sequence[Any] = ()


class DatasetFormat:
    """Says what a dataset's labels stand for, and how to renumber them.

    This base is mmengine's convention, which any dataset may follow: label ``n`` is the
    ``n``-th of the ``classes`` in its ``metainfo``. Each method takes a dataset that
    holds data itself and wraps no other.
    """

    #: What carries a label: ``'boxes'``, ``'pixels'``, ``'images'`` or ``'keypoints'``.
    target: str | None = None
    #: The classes whose ``load_data_list`` numbers labels as this format expects. The
    #: names of a dataset that uses one of them are known before it is loaded.
    loaders: tuple[str, ...] = ()
    #: Whether the files decide the order of the classes. ``read_names`` then also takes
    #: the dataset's config.
    has_own_order = False
    #: Whether the dataset wraps others, and gives their samples new labels.
    relabels_parts = False

    def is_unlabelled(self, dataset: Any) -> bool:
        """Return whether ``dataset`` holds only images, without labels."""
        return False

    def is_multi_label(self, dataset: Any) -> bool:
        """Return whether an image may have several labels, which do not compete."""
        return False

    def has_names_in_files(self, dataset: Any) -> bool:
        """Return whether the dataset's annotations name their classes."""
        return False

    def has_unsorted_ids(self, dataset: Any) -> bool:
        """Return whether the dataset's files list their classes out of id order."""
        return False

    def read_names(self, dataset: Any) -> NamesInFiles | None:
        """Read the names in the dataset's files; ``None`` if they hold only numbers."""
        return None

    def load_only(self, dataset: Any, names: Sequence[Any]) -> None:
        """Make an unloaded dataset load only ``names``, a part of ``read_names``."""
        classes, metainfo = ClassMetainfo(), stored_metainfo(dataset)
        if tuple(names) != tuple(metainfo.get('classes') or ()):
            metainfo.update(
                classes.with_names(metainfo, names, classes.traits(metainfo, {}))
            )

    def in_stock_order(
        self, in_files: Sequence[Any], in_config: Sequence[Any]
    ) -> list[Any]:
        """Return the classes that the stock dataset loads under a config's list."""
        return [name for name in in_files if name in in_config]

    def true_metainfo(self, dataset: Any) -> Settings:
        """Return a loaded dataset's metainfo, with names in the order of its labels."""
        return metainfo_of(dataset)

    def has_labelled_rows(self, dataset: Any) -> bool:
        """Return whether ``renumber`` reaches all of the dataset's labels."""
        if not keeps_stock(dataset, 'get_data_info', 'prepare_data', '__getitem__'):
            return False  # an overridden method may make labels
        return self.target is not None or has_label_fields(stored_row(dataset))

    def check_pipeline(self, dataset: Any, may_convert: bool) -> None:
        """Refuse a transform that renumbers labels.

        If ``may_convert``, refuse it only where its result would be wrong.
        """

    def check_can_train(self, dataset: Any, renumbering: Renumbering) -> None:
        """Refuse a pipeline whose targets would be wrong under these labels."""

    def check_fit_for_loss(self, steps: Sequence[Any]) -> Callable[[Any], None] | None:
        """Refuse a validation pipeline that gives a loss no true targets.

        Returns:
            A function that corrects one data sample's targets in place, if needed.
        """
        return None

    def before_scoring(self, dataset: Any) -> None:
        """Prepare what a metric reads when it is given the dataset's metainfo."""

    def check_rows(self, dataset: Any, count: int) -> None:
        """Refuse a label in ``dataset.data_list`` that has no name."""

    def renumber(self, dataset: Any, renumbering: Renumbering, scored: bool) -> None:
        """Renumber the rows in ``dataset.data_list``, and filter them again."""
        keeps_negatives = scored and self.is_multi_label(dataset)
        dataset.data_list = renumber_rows(
            dataset.data_list, renumbering, keeps_negatives
        )
        dataset.data_list = dataset.filter_data()


class LabelList(DatasetFormat):
    """A list of images or videos, each with the numbers of its classes."""

    target = 'images'
    #: The key of the labels in a row.
    key = 'gt_label'

    def check_rows(self, dataset: Any, count: int) -> None:
        for row in dataset.data_list:
            labels = row.get(self.key)
            highest = max(labels, default=0) if isinstance(labels, list) else labels
            if highest is not None and highest >= count:
                raise ConfigError(
                    f'{dataset.ann_file} has the label {highest}, but its {count} '
                    f'classes are numbered 0 to {count - 1}. Give its dataset a name '
                    'for each number, in metainfo=dict(classes=...).'
                )


class Masks(DatasetFormat):
    """Images whose pixels are class numbers. The pipeline loads them, not the rows."""

    target = 'pixels'

    def is_unlabelled(self, dataset: Any) -> bool:
        return 'seg_map_path' not in dataset.data_prefix

    def has_labelled_rows(self, dataset: Any) -> bool:
        runs_pipeline = (
            owner_of(type(dataset), 'prepare_data') == 'mmengine.BaseDataset'
        )
        return runs_pipeline and keeps_stock(dataset, '__getitem__')


def format_of(dataset: object) -> DatasetFormat:
    """Return the format of a dataset, or of a dataset class."""
    return row_for('datasets', dataset) or DatasetFormat()


def labelled_parts(dataset: object) -> list[Any]:
    """Return the datasets under any wrappers, or a wrapper that relabels them."""
    parts = [] if format_of(dataset).relabels_parts else wrapped_datasets(dataset)
    return [leaf for part in parts for leaf in labelled_parts(part)] or [dataset]
