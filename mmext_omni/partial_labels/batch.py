"""What each image of a batch lacks, and the two changes of logits that allow for it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

#: The logit of a class that cannot be seen. Its probability is 0, in fp16 too.
UNSEEN = -1e4


@dataclass(frozen=True)
class Gaps:
    """What one dataset's annotations lack, of all that the model learns.

    Args:
        unknown: The classes that may be in its images without a label.
        coarse: For each label that stands for several classes, those classes.
        lacks_masks: Whether its objects have boxes, and no masks.
    """

    unknown: frozenset[int] = frozenset()
    coarse: Mapping[int, frozenset[int]] = field(default_factory=dict)
    lacks_masks: bool = False

    def __bool__(self) -> bool:
        return bool(self.unknown or self.coarse or self.lacks_masks)

    def without_coarse_labels(self) -> Gaps:
        """Return the gaps, if what has a coarse label counts as unlabelled."""
        return replace(
            self, unknown=self.unknown.union(*self.coarse.values()), coarse={}
        )


class Tables(NamedTuple):
    """A batch's gaps as tensors, for S sources, C logits and G coarse labels."""

    #: (images,) The place of each image's source, or (1,) for a batch of one source.
    source: Tensor
    #: (S, C) Whether a class is unknown in a source.
    unknown: Tensor
    #: (S, C + 1) The row of ``members`` for a source's label. The last is for void.
    group: Tensor
    #: (G + 1, C) The classes of each coarse label. Row 0 is empty, for other labels.
    members: Tensor


class BatchGaps:
    """The gaps of each image in a batch.

    Its methods take ``logits`` with the classes on axis 1. ``images`` is the image of
    each row of ``logits``; it may be ``None`` if the rows go image by image, equally
    many for each.

    Args:
        by_image: The gaps of each image, or just one entry if all have the same.

    Attributes:
        sources: The distinct gaps in the batch.
        blend: What Mixup or CutMix made of the batch; see ``classification.py``.
    """

    def __init__(self, by_image: Sequence[Gaps]) -> None:
        self.sources = [g for n, g in enumerate(by_image) if by_image.index(g) == n]
        self.is_mixed = len(self.sources) > 1
        self._by_image = by_image if self.is_mixed else self.sources
        self._tables: dict[tuple[int, torch.device, bool], Tables] = {}
        self.has_coarse_labels = any(gaps.coarse for gaps in self.sources)
        self.blend: tuple[Tensor, Tensor] | None = None

    def of_image(self, image: int) -> Gaps:
        """Return the gaps of one image."""
        return self._by_image[image if self.is_mixed else 0]

    @cached_property
    def without_coarse_labels(self) -> BatchGaps:
        """The same batch, in which what has a coarse label counts as unlabelled."""
        return BatchGaps([gaps.without_coarse_labels() for gaps in self._by_image])

    def unknown(self, logits: Tensor, images: Tensor | None = None) -> Tensor:
        """Return where a class is unknown, in a shape that broadcasts to ``logits``."""
        tables = self.tables(logits)
        unknown = tables.unknown[self._source_of_rows(tables, logits, images)]
        return unknown.view(*unknown.shape, *[1] * (logits.ndim - 2))

    def hide_unknown(
        self, logits: Tensor, where: Tensor, images: Tensor | None = None
    ) -> Tensor:
        """Take the unknown classes out of ``logits``, at the places in ``where``."""
        return logits.masked_fill(
            where.unsqueeze(1) & self.unknown(logits, images), UNSEEN
        )

    def pool(
        self,
        logits: Tensor,
        labels: Tensor,
        images: Tensor | None = None,
        with_background: bool = False,
    ) -> Tensor:
        """Where a label is coarse, move all its classes' logits into its own.

        That becomes their log-sum-exp. So under a softmax the label has the sum of
        their probabilities, and under a sigmoid the sum of their odds.

        Args:
            logits, images: See the class.
            labels: The label at each place: ``logits``' shape, less its classes.
            with_background: The last logit is the background's, which is a coarse
                label for itself and the unknown classes.
        """
        if not (self.has_coarse_labels or with_background):
            return logits
        tables, count = self.tables(logits, with_background), logits.shape[1]
        source = self._source_of_rows(tables, logits, images)
        labels = labels.masked_fill((labels < 0) | (labels > count), count)
        group = tables.group[source.view(-1, *[1] * (labels.ndim - 1)), labels]
        # In the logits' own layout, which makes each pass over both much faster.
        is_member = torch.empty_like(logits, dtype=torch.bool)
        is_member.copy_(tables.members[group].movedim(-1, 1))
        return _Pool.apply(logits, is_member, labels.clamp(max=count - 1).unsqueeze(1))

    def tables(self, logits: Tensor, with_background: bool = False) -> Tables:
        """Return the gaps as tensors that fit ``logits``."""
        key = logits.shape[1], logits.device, with_background
        if key not in self._tables:
            tables = self._make_tables(logits.shape[1], with_background)
            self._tables[key] = Tables(*(table.to(logits.device) for table in tables))
        return self._tables[key]

    def _make_tables(self, count: int, with_background: bool) -> Tables:
        def flags(classes: frozenset[int]) -> Tensor:
            indices = torch.tensor(sorted(classes), dtype=torch.long)
            return torch.zeros(count, dtype=torch.bool).index_fill(0, indices, True)

        group = torch.zeros(len(self.sources), count + 1, dtype=torch.long)
        members = [flags(frozenset())]
        for source, gaps in enumerate(self.sources):
            coarse = dict(gaps.coarse)
            if with_background and gaps.unknown:
                coarse[count - 1] = gaps.unknown | {count - 1}
            for label, classes in coarse.items():
                group[source, label] = len(members)
                members.append(flags(classes))
        return Tables(
            torch.tensor([self.sources.index(gaps) for gaps in self._by_image]),
            torch.stack([flags(gaps.unknown) for gaps in self.sources]),
            group,
            torch.stack(members),
        )

    def _source_of_rows(
        self, tables: Tables, logits: Tensor, images: Tensor | None
    ) -> Tensor:
        if not self.is_mixed:
            return tables.source
        if images is not None:
            return tables.source[images]
        return tables.source.repeat_interleave(len(logits) // len(tables.source))


class _Pool(torch.autograd.Function):
    """Moves the logits at ``is_member`` into that of ``label``, as their log-sum-exp.

    On a segmentor's logits, autograd's own backward takes much longer.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, is_member: Tensor, label: Tensor) -> Tensor:
        exact = logits.to(torch.promote_types(logits.dtype, torch.float32))
        log_shares = exact.add(~is_member, alpha=UNSEEN).log_softmax(1)
        is_coarse = is_member.gather(1, label)
        # For each member, log-sum-exp = its logit - log(its share).
        total = exact.gather(1, label) - is_coarse * log_shares.gather(1, label)
        ctx.save_for_backward(log_shares, is_member, is_coarse, label)
        hidden = logits.masked_fill(is_member, UNSEEN)
        return hidden.scatter_(1, label, total.to(logits.dtype))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        log_shares, is_member, is_coarse, label = ctx.saved_tensors
        of_total = is_coarse * gradient.gather(1, label)
        # Not a product with 0, since some losses have a NaN gradient at UNSEEN.
        others = gradient.masked_fill(is_member, 0)
        shares = log_shares.softmax(1).to(gradient.dtype)
        return others.addcmul_(shares, of_total), None, None
