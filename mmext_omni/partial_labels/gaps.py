"""Finds what each dataset lacks, and refuses a model that cannot allow for it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import nn

from ..labels.building import fields_of, first_sample
from ..labels.matching import ClassMap
from ..toolboxes.common.renumbering import DROPPED
from ..utils.errors import ConfigError, log, quote_some
from ..utils.settings import type_name
from .batch import Gaps
from .masks import MaskHead, lacks_masks
from .rules import Needs, Untrained, WrongSetting
from .tables import Head

_HOW_TO_REGISTER = 'see "A head for partial labels" in docs/reference/extending.md'


class Finding(NamedTuple):
    """The gaps of one source or set, with what is needed to tell of them."""

    title: str
    gaps: Gaps
    class_map: ClassMap | None

    def describe(self) -> str:
        """Say what the dataset lacks, as the rest of a sentence that names it."""
        gaps, parts = self.gaps, []
        if self.class_map is not None:
            names = self.class_map.classes.names
            if gaps.unknown:
                unknown = [names[label] for label in sorted(gaps.unknown)]
                parts.append(f'does not label {quote_some(unknown, 5)}')
            if gaps.coarse:
                coarse = list(self.class_map.coarse_names.values())
                parts.append(f'uses {quote_some(coarse, 5)} for several classes')
        if gaps.lacks_masks:
            parts.append('has no masks')
        return ', and '.join(parts)


def gaps_of(dataset: object, class_map: ClassMap | None, heads: Sequence[Head]) -> Gaps:
    """Return what a dataset lacks, of all that a model with these heads learns."""
    has_mask_head = any(isinstance(head.rule, MaskHead) for head in heads)
    gaps = Gaps(lacks_masks=has_mask_head and lacks_masks(dataset))
    if class_map is None or not class_map.leaves:
        return gaps
    # An unlabelled dataset beside a labelled one is for semi-supervised training.
    leaves = class_map.labelled or class_map.leaves
    unknown = {leaf.coverage.unknown for leaf in leaves}
    if unknown == {frozenset()} or not _has_negatives(dataset, class_map, heads):
        return replace(gaps, coarse=class_map.coarse)
    if len(unknown) > 1:
        raise ConfigError(
            'the datasets that it joins label different classes. Make a source of each '
            "or, if none of them shows what it does not label, give it absent='all'."
        )
    gaps = replace(gaps, unknown=unknown.pop(), coarse=class_map.coarse)
    labels_nothing = set(class_map.label_of.values()) <= {DROPPED}
    if labels_nothing and not class_map.entry.absent_names:
        raise ConfigError(
            'it labels none of the classes, so it would teach nothing. If its images '
            "show none of them either, give it absent='all'."
        )
    return gaps


def _has_negatives(dataset: object, class_map: ClassMap, heads: Sequence[Head]) -> bool:
    """Return whether an object of an unknown class may be taught as not being there."""
    leaf, naming, *_ = (class_map.labelled or class_map.leaves)[0]
    if naming.target == 'keypoints':  # one that a source lacks has no weight already
        return False
    if naming.target in ('boxes', 'pixels') or leaf.format.is_multi_label(leaf.dataset):
        return True
    if any(head.rule and head.rule.has_negatives for head in heads):
        return True
    if naming.target is not None:
        return False
    return bool(fields_of(first_sample(dataset)) & {'gt_instances', 'gt_sem_seg'})


def check_rules(
    model: nn.Module,
    heads: Sequence[Head],
    findings: Sequence[Finding],
    needs: Needs,
    trained: Sequence[str] = (),
) -> None:
    """Refuse a model with a head or a loss that cannot allow for the ``findings``.

    ``trained`` has the paths that get weights from elsewhere; ``''`` means all.
    """
    # The model itself comes last, since a head is more likely to be what is new.
    for path, module, rule in [*heads[1:], heads[0]]:
        where = f'model.{path}' if path else 'the model'
        try:
            if rule is None:
                raise ConfigError('no rule is known for its loss.')
            rule.check(module, model, needs)
        except WrongSetting as error:
            is_trained = any(f'{path}.'.startswith(f'{p}.') or not p for p in trained)
            if not (isinstance(error, Untrained) and is_trained):
                raise ConfigError(f'{where}: {error}') from None
            log(f'{where} must have learnt this elsewhere: {error}')
        except ConfigError as error:
            raise refusal(
                findings,
                f'{where} ({type_name(module)}) cannot allow for that: {error}',
                f'teach the package this head or loss: {_HOW_TO_REGISTER}',
            ) from None


def refusal(findings: Sequence[Finding], obstacle: str, way_on: str) -> ConfigError:
    """Return the error that names the gaps, what is in their way, and the ways on."""
    found = [finding for finding in findings if finding.gaps]
    ways = []
    if lacking := [finding.title for finding in found if finding.gaps.unknown]:
        ways.append(
            f"give absent='all' to {' and '.join(lacking[:5])}"
            f'{" and the others" if len(lacking) > 5 else ""}: the classes that a '
            'dataset does not label then count as not being in its images'
        )
    if any(
        finding.class_map and finding.class_map.has_coarse_renames for finding in found
    ):
        ways.append('give each coarse label one name, or None, in labels')
    return ConfigError(
        f'{found[0].title} {found[0].describe()}, and {obstacle} You can\n'
        + '\n'.join(f'- {way}' for way in [*ways, way_on])
    )
