"""The base of the toolboxes' tables of metrics."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...errors import ConfigError
from ...settings import type_name
from .metrics import holds_annotations


@dataclass(frozen=True)
class ScoredClasses:
    """The classes in which a set's metrics are given predictions.

    Args:
        names: The name of each label that they are given.
        label_of: By the name in the set's files, its label. Dropped ones are missing.
        own: The name of each label in the set's files.
        void: The value of the pixels that are not scored.
    """

    names: tuple[str, ...]
    label_of: Mapping[str, int]
    own: tuple[str, ...]
    void: int

    @property
    def labelled(self) -> set[int]:
        """The labels that the set's annotations may have."""
        return set(self.label_of.values())

    def refuse_changes(self, metric: object) -> None:
        """Refuse drops and merges, for a metric that scores the files as they are."""
        dropped = [name for name in self.own if name not in self.label_of]
        if dropped or len(self.labelled) < len(self.label_of):
            what = f'drop {dropped[0]!r}' if dropped else 'merge two of them'
            raise ConfigError(
                f'{type_name(metric)} scores all that its annotations name, as they '
                f'name it, so labels cannot {what}. Do that in the annotations, or use '
                'another metric.'
            )


class MetricRules:
    """Fits a metric to a set's classes. This base serves a metric that is not known."""

    #: What it scores, as in ``DatasetFormat``, for a dataset whose type does not tell.
    target: str | None = None
    #: Whether it scores each class by itself, so that classes do not compete.
    is_multi_label = False

    def needs_own_classes(self, metric: Any) -> bool:
        """Return whether it reads the set's own numbers and names from some file."""
        return holds_annotations(metric)

    def order(self, metric: Any) -> Sequence[str] | None:
        """Return the names in the set's files, if it needs them in a certain order."""
        return None

    def overrides(self, metric: Any, classes: ScoredClasses) -> dict[str, Any]:
        """Return the attributes that it must have while it scores the set."""
        if self.needs_own_classes(metric):
            classes.refuse_changes(metric)
        return {}


class ScoresOwnFiles(MetricRules):
    """For a metric that finds the truth by itself, or counts on fixed numbers."""

    def needs_own_classes(self, metric: Any) -> bool:
        return True


def rescaled(
    metric: Any, factor_of: Callable[[str, list[Any]], float | None]
) -> dict[str, Any]:
    """Return an override that multiplies results by ``factor_of(key, results)``."""
    compute = metric.compute_metrics

    def compute_metrics(results: list[Any]) -> dict[str, Any]:
        values = compute(results)
        factors = {key: factor_of(key, results) for key in values}
        return {k: v * factors[k] if factors[k] else v for k, v in values.items()}

    return dict(compute_metrics=compute_metrics)
