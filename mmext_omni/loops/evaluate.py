"""The validation and test loops: one implementation, over several sets."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mmengine.registry import LOOPS
from mmengine.runner import BaseLoop, Runner, TestLoop, ValLoop

from ..compat.history import Gauge
from ..errors import ConfigError, blame, check_keys
from ..evaluation.history import EvalHistoryHook
from ..evaluation.routine import Metrics, Routine, Watcher, as_scalar
from ..evaluation.sets import (
    RESERVED_NAMES,
    EvalSet,
    build_evaluator,
    build_loader,
    label_of,
)
from ..loading.config import name_entries
from ..loading.seeding import preserve_generators


class _OmniEvalLoop(BaseLoop, Watcher):
    """Scores the stock set and more, and reports them all at once.

    Takes all arguments of the stock loop, and these:

    Args:
        sources: ``dict(dataloader=..., evaluator=...)`` for each further set, by name.
            Without an evaluator, a set gets a fresh one like the main set's.
        compute_loss: Report each set's loss too, from a second forward pass.
        broadcast_bn_buffer: Use rank 0's BatchNorm statistics on every rank.
        collect_device: ``'cpu'`` or ``'gpu'``, in place of each metric's own choice.
    """

    _stage: str

    def __init__(
        self,
        runner: Runner,
        dataloader: Any,
        evaluator: Any,
        fp16: bool = False,
        *,
        sources: Mapping[str, Any] | Sequence[Any] | None = None,
        compute_loss: bool = False,
        broadcast_bn_buffer: bool = True,
        collect_device: str | None = None,
    ) -> None:
        self._routine = Routine(
            self._stage,
            'predict',
            fp16,
            compute_loss,
            broadcast_bn_buffer,
            collect_device,
        )
        with blame(label_of(None)):
            loader, built = build_loader(dataloader), build_evaluator(runner, evaluator)
        # Preserved, so that adding a set leaves the initial weights alone.
        with preserve_generators():
            self.sets = [EvalSet(None, loader, built)]
            for name, entry in name_entries(sources, RESERVED_NAMES).items():
                self.sets.append(_build_set(runner, name, entry, dataloader, evaluator))
        claims = EvalHistoryHook()
        for eval_set in self.sets:
            claims.claim(label_of(eval_set.name), eval_set.key_families())
        self._all_sets = _AllSets(self.sets)
        super().__init__(runner, self._all_sets, built, fp16)
        EvalHistoryHook.of(runner)

    def run(self) -> Metrics:
        """Evaluate every set."""
        runner, stage = self.runner, self._stage
        runner.call_hook(f'before_{stage}')
        runner.call_hook(f'before_{stage}_epoch')
        runner.model.eval()
        self._batch_idx = 0
        try:
            metrics = self._routine.run(runner.model, self.sets, watcher=self)
        finally:
            self.begin_set(self.sets[0])
        self._exempt_from_smoothing(metrics)
        runner.call_hook(f'after_{stage}_epoch', metrics=metrics)
        runner.call_hook(f'after_{stage}')
        return metrics

    def begin_set(self, eval_set: EvalSet) -> None:
        self._all_sets.current = eval_set
        self.evaluator = eval_set.evaluator
        if eval_set.metainfo is not None:
            self.runner.visualizer.dataset_meta = eval_set.metainfo

    def before_batch(self, batch: Any) -> None:
        stage = f'before_{self._stage}_iter'
        self.runner.call_hook(stage, batch_idx=self._batch_idx, data_batch=batch)

    def after_batch(self, batch: Any, outputs: Any) -> None:
        stage = f'after_{self._stage}_iter'
        self.runner.call_hook(
            stage, batch_idx=self._batch_idx, data_batch=batch, outputs=outputs
        )
        self._batch_idx += 1

    def _exempt_from_smoothing(self, metrics: Metrics) -> None:
        """The log would show a key with ``loss`` in it as the mean of ten results."""
        for key, value in metrics.items():
            smoothed = re.search(self.runner.log_processor.mean_pattern, key)
            if smoothed and (number := as_scalar(value)) is not None:
                self.runner.message_hub.log_scalars[f'{self._stage}/{key}'] = Gauge(
                    number
                )


def _build_set(
    runner: Runner, name: str, entry: Any, main_loader: Any, main_evaluator: Any
) -> EvalSet:
    with blame(label_of(name)):
        if not isinstance(entry, Mapping) or entry.get('dataloader') is None:
            raise ConfigError(
                f'give dict(dataloader=..., evaluator=...), not {entry!r}.'
            )
        check_keys('key', entry.keys() - {'_scope_'}, ('dataloader', 'evaluator'))
        loader = build_loader(entry['dataloader'], main_loader)
        evaluator = build_evaluator(
            runner, entry.get('evaluator') or main_evaluator, fresh=True
        )
    return EvalSet(name, loader, evaluator)


class _AllSets:
    """``runner.val_dataloader``: as long as all sets, and otherwise the current one."""

    def __init__(self, sets: Sequence[EvalSet]) -> None:
        self._sets = sets
        self.current = sets[0]

    def __len__(self) -> int:
        return sum(len(eval_set.share) for eval_set in self._sets)

    def __iter__(self) -> Iterator[Any]:
        return (batch for eval_set in self._sets for batch in eval_set.share)

    def __getattr__(self, name: str) -> Any:
        if name == 'current':  # asked while being copied
            raise AttributeError(name)
        if name == 'dataset':
            return getattr(self.current.loader, name, None)
        return getattr(self.current.loader, name)

    def restart_workers(self) -> None:
        """End every set's persistent workers. The next evaluation starts new ones."""
        for eval_set in self._sets:
            eval_set.share.close()


@LOOPS.register_module()
class OmniValLoop(_OmniEvalLoop, ValLoop):
    """``ValLoop`` over several sets. Arguments: see its base."""

    _stage = 'val'


@LOOPS.register_module()
class OmniTestLoop(_OmniEvalLoop, TestLoop):
    """``TestLoop`` over several sets. Arguments: see its base."""

    _stage = 'test'
