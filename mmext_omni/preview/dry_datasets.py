"""The datasets that a preview needs, and its check of the run's classes."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from mmengine.registry import DefaultScope

from ..labels.config import RunConfig
from ..labels.run import RunClasses
from ..labels.training import LoadPolicy
from ..toolboxes.common.datasets import build_dataset
from ..utils.errors import ConfigError, describe_error_briefly
from ..utils.settings import get_setting


class DryDatasets:
    """Builds a preview's datasets, and checks their classes as far as there is data.

    Args:
        config: The run's config, or ``None`` for a stock loop.
        entries: The training sources by name.
        classes: ``train_cfg.classes``.
        to_build: The sources on whose size the schedule depends.
        may_load: Whether the user has left it to the preview which datasets to build.
    """

    def __init__(
        self,
        config: RunConfig | None,
        entries: Mapping[str, Any],
        classes: object,
        to_build: Collection[str],
        may_load: bool,
    ) -> None:
        self._entries = dict(entries)
        self.classes: RunClasses | None = None
        has_labels = any(get_setting(entry, 'labels') for entry in entries.values())
        self._uses_classes = classes is not None or has_labels
        if config is not None:
            self._uses_classes |= config.scope not in (None, 'mmengine')
            wants_all = may_load and (classes is not None or has_labels)
            policy = LoadPolicy(
                wanted=list(entries) if wants_all else to_build, may_load=False
            )
            self.classes = config.open_classes(entries, classes, policy)

    def build(self, name: str) -> object:
        """Return the dataset of a source, without the rows that its ``labels`` drop."""
        if self.classes is not None and self.classes.has_opened(name):
            return self.classes.build_source(name).dataset
        entry = self._entries[name]
        try:
            with DefaultScope.overwrite_default_scope(entry.get('_scope_')):
                return build_dataset(entry['dataset'])
        except Exception as error:
            raise ConfigError(
                f'the schedule depends on its size, and its dataset cannot be built '
                f'({describe_error_briefly(error)}). Give the size, as in '
                f'--dataset-size {name}=ROWS.'
            ) from error

    def notes(self) -> list[str]:
        """Say which datasets' classes could not be checked."""
        if self.classes is None or not self.classes.unread or not self._uses_classes:
            return []
        (title, reason), *others = self.classes.unread.items()
        more = f', and of {len(others)} more' if others else ''
        return [f'Left out the check of the classes of {title} ({reason}){more}.']
