"""Sends a batch of each source and set through the real model."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from mmengine.runner import Runner

from ..compat.optim import accumulation, without_optimizer_step
from ..evaluation.engine import eval_mode
from ..evaluation.outputs import split_off_losses
from ..mixing.combine import Step
from ..utils.context import using_source
from ..utils.tensors import as_scalar
from .datasets import Part
from .page import Cell, Page, Table

#: The rows of a batch that is tried. BatchNorm needs two, and more would take long.
ROWS_TRIED = 2
#: One source's gradient is pointed out if it is so many times that of another.
_UNEVEN = 100


class Pull(NamedTuple):
    """A step's loss, and the squared size of its gradient on each parameter."""

    loss: float | None
    squares: Mapping[str, float]

    def size(self, names: Sequence[str]) -> float:
        """Return the gradient's norm on the parameters of these ``names``."""
        return math.sqrt(sum(self.squares[name] for name in names))


def try_step(runner: Runner, step: Step) -> Pull:
    """Take the gradient of a training step, with its ``loss_weight``, and no update."""
    model, wrapper = runner.model, runner.optim_wrapper
    model.train()
    model.zero_grad()
    with without_optimizer_step(wrapper):
        logs = runner.train_loop.train_step(step)
    scaler = getattr(wrapper, 'loss_scaler', None)
    scale = (scaler.get_scale() if scaler else 1) / accumulation(wrapper)
    squares = {
        name: (parameter.grad.to_dense().double().norm().item() / scale) ** 2
        for name, parameter in model.named_parameters()
        if parameter.grad is not None
    }
    return Pull(as_scalar((logs.plain or {}).get('loss')), squares)


def try_set(runner: Runner, part: Part, batch: object) -> None:
    """Predict a set's batch, and hand the results to its metrics."""
    if (eval_set := part.eval_set) is None:
        return
    with (
        torch.no_grad(),
        eval_mode(runner.model),
        using_source(part.name),
        eval_set.being_scored(),
    ):
        stage = 'test' if part.kind == 'test set' else 'val'
        outputs, _ = split_off_losses(getattr(runner.model, f'{stage}_step')(batch))
        if eval_set.evaluator is not None:
            eval_set.evaluator.process(eval_set.for_metric(outputs), batch)


def add_pulls(page: Page, pulls: Mapping[Part, Pull]) -> None:
    """Add each source's loss and gradient, and point out those that are far apart."""
    (main, first), *_ = pulls.items()
    rows: list[list[Cell | str]] = []
    ratios = {}
    for part, pull in pulls.items():
        shared = [name for name in pull.squares if name in first.squares]
        size, mains = pull.size(shared), first.size(shared)
        if size and mains and math.isfinite(size / mains):
            ratios[part] = size / mains
        loss = '?' if pull.loss is None else f'{pull.loss:.4g}'
        whole = pull.size(list(pull.squares))
        is_sound = math.isfinite(whole + (pull.loss or 0))
        if not is_sound:
            page.warnings.append(
                f'On the first rows of {part.title}, the loss is {loss} and the '
                f"gradient's size is {whole:.3g}. In fp32, that would ruin the weights."
            )
        rows.append(
            [
                part.name or '',
                Cell(loss, '' if is_sound else 'odd'),
                f'{part.source.loss_weight:g}',
                f'{size:.3g}' if shared else 'none shared',
                f'{mains:.3g}' if shared else '',
                f'{ratios[part]:.3g}' if part in ratios else '',
            ]
        )
    headings = (
        *('source', 'loss', 'loss_weight', 'its gradient'),
        *(f"{main.name}'s gradient\non the same weights", 'ratio'),
    )
    note = (
        f'One step on up to {ROWS_TRIED} rows, at the starting weights. The gradient '
        f'is the norm on the weights that {main.name!r} trains too, with loss_weight.'
    )
    page.section('One step of each source').tables.append(
        Table('', headings, rows, [note])
    )
    page.warnings += _uneven(main, ratios)


def _uneven(main: Part, ratios: Mapping[Part, float]) -> Iterator[str]:
    # Of two that are far apart, it is the one further from main that should move.
    by_distance = sorted(ratios, key=lambda part: abs(math.log(ratios[part])))
    for number, part in enumerate(by_distance):
        ratio = ratios[part]
        for other in by_distance[:number]:
            if (factor := max(ratio / ratios[other], ratios[other] / ratio)) >= _UNEVEN:
                way = 'larger' if ratio > ratios[other] else 'smaller'
                yield (
                    f'The gradient of {part.title} on the shared weights is '
                    f'{factor:,.0f} times {way} than that of {other.title}. '
                    f'loss_weight={part.source.loss_weight / ratio:.2g} would even it '
                    f'with {main.title}.'
                )
                break
