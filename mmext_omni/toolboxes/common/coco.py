"""Reads the categories of a COCO file, and copies a ``COCO`` object with changes.

The file is searched and not parsed, since parsing takes ten seconds.
"""

from __future__ import annotations

import copy
import json
import re
from typing import Any

from mmengine import fileio

from ...utils.settings import get_setting
from .datasets import paths_of

Category = dict[str, Any]
_NO_CLASS = ('background', 'ignore')


class CocoFile:
    """The ``ann_file`` of a dataset, or of its config."""

    def __init__(self, dataset: object) -> None:
        path = paths_of(dataset)['ann_file']
        self._data = fileio.get(path, get_setting(dataset, 'backend_args'))
        self.categories = self._find_categories()

    def _find_categories(self) -> list[Category]:
        for match in re.finditer(rb'"categories"\s*:\s*(?=\[\s*\{)', self._data):
            found, _ = json.JSONDecoder().raw_decode(self._data[match.end() :].decode())
            if all({'id', 'name'} <= set(category) for category in found):
                return found
        return []

    def placeholders(self) -> list[Category]:
        """List the categories that a labelling tool added, and that no annotation has.

        Roboflow adds a parent of all the others, and labelme a background.
        """
        parents = {category.get('supercategory') for category in self.categories}
        found = []
        for category in self.categories:
            name = category['name']
            is_parent = name in parents and category.get('supercategory') != name
            is_background = str(name).strip('_').lower() in _NO_CLASS
            if (is_parent or is_background) and not self._is_used(category['id']):
                found.append(category)
        return found

    def _is_used(self, category_id: object) -> bool:
        number = re.escape(json.dumps(category_id).encode())
        return bool(
            re.search(rb'"category_id"\s*:\s*' + number + rb'(?!\d)', self._data)
        )


def changed_api(api: Any, **sections: object) -> Any:
    """Return a copy of a ``COCO`` object with other sections in its file."""
    changed = copy.copy(api)
    changed.dataset = {**api.dataset, **sections}
    changed.createIndex()
    return changed
