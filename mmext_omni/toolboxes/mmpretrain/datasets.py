"""How mmpretrain's datasets number their classes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mmengine import fileio

from ...compat.ancestry import is_a
from ...utils.settings import Settings, get_setting
from ..common.datasets import paths_of
from ..common.formats import LabelList, NamesInFiles
from ..common.metainfo import metainfo_of


class Images(LabelList):
    """Images numbered by the metainfo, which the type or the annotations may fill."""

    loaders: tuple[str, ...] = ('mmpretrain.CIFAR10', 'mmpretrain.MNIST')

    def is_multi_label(self, dataset: Any) -> bool:
        return is_a(dataset, 'mmpretrain.MultiLabelDataset')


class Folders(Images):
    """A folder for each class, numbered in sorted order. With ``ann_file``, a list."""

    loaders = ('mmpretrain.CustomDataset',)
    has_own_order = True

    def is_unlabelled(self, dataset: Any) -> bool:
        return not dataset.with_label

    def has_names_in_files(self, dataset: Any) -> bool:
        return not get_setting(dataset, 'ann_file')

    def read_names(self, dataset: Any) -> NamesInFiles | None:
        if not self.has_names_in_files(dataset):
            return None
        paths = paths_of(dataset)
        root = paths.get('img_path') or paths['data_root']
        names = sorted(fileio.list_dir_or_file(root, list_file=False))
        return NamesInFiles(
            names, [n for n in names if n.startswith(('.', '__MACOSX'))]
        )

    def in_stock_order(
        self, in_files: Sequence[Any], in_config: Sequence[Any]
    ) -> list[Any]:
        spelling = {str(name).casefold(): name for name in in_config}
        folders = [name.casefold() for name in in_files]
        if sorted(spelling) == sorted(folders):
            return [spelling[name] for name in folders]
        # As in ImageNet, whose folders have ids and whose metainfo has words.
        are_titles = len(in_config) == len(in_files) and not spelling.keys() & folders
        return list(in_config if are_titles else in_files)

    def true_metainfo(self, dataset: Any) -> Settings:
        metainfo = metainfo_of(dataset)
        if folders := list(getattr(dataset, 'folder_to_idx', ())):
            metainfo['classes'] = self.in_stock_order(folders, metainfo['classes'])
        return metainfo


FORMATS = {'mmpretrain.BaseDataset': Images(), 'mmpretrain.CustomDataset': Folders()}
