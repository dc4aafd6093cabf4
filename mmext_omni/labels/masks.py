"""Renumbers masks as they are loaded, and checks their values."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from ..compat.ancestry import is_stock
from ..toolboxes.common.pipelines import steps_of
from ..toolboxes.common.renumbering import (
    DEFAULT_VOID,
    DROPPED,
    Renumbering,
    check_mask_values,
)
from ..toolboxes.common.samples import SampleRenumbering
from ..utils.errors import ConfigError, describe_error, error_context
from ..utils.seeding import preserve_generators
from ..utils.settings import type_name

#: How many masks are read before training.
MASKS_CHECKED = 32
#: The most masks that are read, if the first ones leave a doubt.
MOST_MASKS_CHECKED = 1000
_MASK = 'gt_seg_map'
Step = Callable[[Any], Any]


class MaskRenumbering:
    """Takes the place of a dataset's ``prepare_data``, which runs its pipeline.

    A mask is renumbered as soon as it is loaded, so that crops and pads see the model's
    labels. A user's own transforms come first, since they may make the labels.

    Args:
        dataset: An mmseg dataset, or mmdet's copy of one.
        renumbering: The map from the dataset's labels to the model's.
        voids: The mask values that are ignored.
        trains: Whether each sample must have a mask.
    """

    def __init__(
        self,
        dataset: Any,
        renumbering: Renumbering,
        voids: Collection[int],
        trains: bool,
    ) -> None:
        self._dataset, self._renumbering = dataset, renumbering
        self._voids, self._trains = voids, trains
        labels = [*renumbering.table, DROPPED]  # the last is for every void
        table: list[Any] = [
            renumbering.void if label == DROPPED else label for label in labels
        ]
        self._table = np.array(table, np.result_type(*map(np.min_scalar_type, table)))
        has_same_void = set(voids) == {renumbering.void}
        self.changes_masks = not (renumbering.keeps_numbers and has_same_void)

    def __call__(self, row: int) -> Any:
        results = self._dataset.get_data_info(row)
        path = results.get('seg_map_path')
        steps = self._steps()
        had_mask = False
        last_custom = _last_custom_step(steps)
        for place, step in enumerate(steps):
            results = step(results)
            if results is None:
                return None
            has_mask = isinstance(results, dict) and _MASK in results
            had_mask |= has_mask
            if has_mask and place >= last_custom:
                results[_MASK] = self._renumber(results[_MASK], path)
                return _apply_steps(steps[place + 1 :], results)
        # The mask was loaded and packed in one step, as under test-time augmentation.
        is_needed = not self._renumbering.keeps_numbers and (self._trains or had_mask)
        required = 'gt_' if is_needed else ''
        renumber = SampleRenumbering(
            self._renumbering, required, self._voids, is_needed
        )
        with error_context(str(path)):
            return renumber(results)

    def mask_of(self, row: int) -> np.ndarray | None:
        """Return a row's whole mask in the model's labels, if it loads by itself."""
        info = self._dataset.get_data_info(row)
        path, results = (
            info.get('seg_map_path'),
            _apply_steps(self._steps_to_load(), info),
        )
        mask = (results or {}).get(_MASK)
        return None if mask is None else self._renumber(mask, path)

    def _steps(self) -> list[Step]:
        return steps_of(self._dataset.pipeline) or [self._dataset.pipeline]

    def _renumber(self, mask: np.ndarray, path: str) -> np.ndarray:
        count = len(self._renumbering.table)
        check_mask_values(mask, count, self._voids, path)
        if not self.changes_masks:
            return mask
        labels = mask.astype(np.intp)
        labels[labels < 0] = count
        return self._table.take(labels, mode='clip')

    def check_some_masks(self, dropped_reduce_zero_label: bool) -> None:
        """Read masks from all over the dataset, and refuse values that are wrong."""
        count = len(self._renumbering.table)
        # The values that must be seen in some mask to settle a doubt.
        wanted: set[int] = set()
        if dropped_reduce_zero_label:
            wanted = {0, count - 1}
        elif count == 2:
            wanted = {1}
        sought = {*wanted, DEFAULT_VOID} if wanted else set()
        found: dict[int, str] = {}
        with preserve_generators():
            for number, (path, mask) in enumerate(self._spread_masks(), start=1):
                check_mask_values(mask, count, self._voids, path)
                for value in sought - found.keys():
                    if (mask == value).any():
                        found[value] = path
                if number >= MASKS_CHECKED and wanted <= found.keys():
                    break
        if count == 2 and DEFAULT_VOID in found and 1 not in found:
            raise ConfigError(
                f'{found[DEFAULT_VOID]} has the value {DEFAULT_VOID}, which counts as '
                'void, and no mask has 1, so the second of its two classes would never '
                "occur. Save the masks with 0 and 1, or say labels='own' if that is "
                'meant.'
            )
        if dropped_reduce_zero_label and found and not wanted <= found.keys():
            raise ConfigError(
                'like does not copy reduce_zero_label=True to other masks, and these '
                'do not show whether 0 is their first class or void. Give its dataset '
                'reduce_zero_label=False or True.'
            )

    def _steps_to_load(self) -> list[Step]:
        """Return the fewest transforms that give a mask as it is before renumbering."""
        steps = self._steps()
        loaders = [n for n, step in enumerate(steps) if _loads_annotations(step)]
        last_custom = _last_custom_step(steps)
        if loaders and last_custom >= 0:
            return steps[: max(last_custom, loaders[0]) + 1]
        # Test-time augmentation has a pipeline for each form of a sample.
        forms = (form for step in steps for form in getattr(step, 'subroutines', ()))
        steps += steps_of(next(forms, None))
        if _last_custom_step(steps) >= 0:
            return []
        return list(filter(_loads_annotations, steps))[:1]

    def _spread_masks(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield masks as they are before renumbering: first a few, and then many."""
        steps, rows = self._steps_to_load(), len(self._dataset)
        if not steps:
            return
        spreads = (
            np.linspace(0, rows - 1, n) for n in (MASKS_CHECKED, MOST_MASKS_CHECKED)
        )
        to_try = dict.fromkeys(int(row) for spread in spreads for row in spread)
        failures = 0
        for tried, row in enumerate(to_try):
            results = self._dataset.get_data_info(row)
            path = results.get('seg_map_path')
            try:
                results = _apply_steps(steps, results)
            except Exception as error:  # a single bad file is the loader's to report
                failures += 1
                if failures > tried and failures == min(rows, MASKS_CHECKED):
                    raise ConfigError(
                        f'its masks cannot be loaded, {path} among them: '
                        f'{describe_error(error)}'
                    ) from error
                continue
            if results is None:  # a transform asks for another row
                continue
            if _MASK not in results:  # it is packed already
                return
            yield path, results[_MASK]


def _apply_steps(steps: Sequence[Step], results: Any) -> Any:
    for step in steps:
        results = step(results)
        if results is None:
            break
    return results


def _last_custom_step(steps: Sequence[Step]) -> int:
    """Return the index of the last transform that is not a toolbox's, or else -1."""
    return max(
        (n for n, step in enumerate(steps) if not is_stock(type(step))), default=-1
    )


def _loads_annotations(step: object) -> bool:
    return bool(re.fullmatch(r'Load\w*Annotations?', type_name(step)))
