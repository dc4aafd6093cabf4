"""The validation and test loops: one implementation, over several sets."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

from mmengine.registry import LOOPS
from mmengine.runner import Runner, TestLoop, ValLoop

from ..compat.history import Gauge
from ..errors import ConfigError, blame, check_keys
from ..evaluation.claims import KeyClaims
from ..evaluation.outputs import scalars_of
from ..evaluation.routine import Metrics, Routine, Watcher
from ..evaluation.sets import (
    RESERVED_NAMES,
    EvalSet,
    SetsLoop,
    build_evaluator,
    build_source,
    title_of,
)
from ..hooks.history import EvalHistoryHook
from ..loading.view import LoaderView
from ..seeding import preserve_generators
from ..settings import Settings, arguments
from ..sources.names import keep_order_in_dumps, name_entries


class _OmniEvalLoop(SetsLoop, Watcher):
    """Scores the stock set and more, and reports them all at once."""

    _stage: str

    def __init__(
        self,
        runner: Runner,
        dataloader: object,
        evaluator: object,
        fp16: bool = False,
        *,
        sources: Settings | Sequence[object] | None = None,
        source_order: Sequence[str] | None = None,
        compute_loss: bool = False,
        broadcast_bn_buffer: bool = True,
        collect_device: str | None = None,
    ) -> None:
        options = fp16, compute_loss, broadcast_bn_buffer, collect_device
        self._routine = Routine(self._stage, 'predict', *options)
        entries = name_entries(sources, RESERVED_NAMES, source_order)
        with blame(title_of(None)):
            main = build_source(None, dataloader)
            built = build_evaluator(runner, evaluator)
        # Preserved, so that adding a set leaves the initial weights alone.
        with preserve_generators():
            self.sets = [EvalSet(None, main, built)] + [
                _build_set(runner, name, entry, dataloader, evaluator)
                for name, entry in entries.items()
            ]
        keep_order_in_dumps(runner, f'{self._stage}_cfg', list(entries))
        claims = KeyClaims()
        for eval_set in self.sets:
            claims.claim(title_of(eval_set.name), eval_set.key_families())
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
        self._all_sets.source = eval_set.source
        self.evaluator = eval_set.evaluator
        if eval_set.metainfo is not None:
            self.runner.visualizer.dataset_meta = eval_set.metainfo

    def before_batch(self, batch: object) -> None:
        stage = f'before_{self._stage}_iter'
        self.runner.call_hook(stage, batch_idx=self._batch_idx, data_batch=batch)

    def after_batch(self, batch: object, outputs: object) -> None:
        stage = f'after_{self._stage}_iter'
        self.runner.call_hook(
            stage, batch_idx=self._batch_idx, data_batch=batch, outputs=outputs
        )
        self._batch_idx += 1

    def _exempt_from_smoothing(self, metrics: Metrics) -> None:
        """The log would show a key with ``loss`` in it as the mean of ten results."""
        scalars = self.runner.message_hub.log_scalars
        for key, number in scalars_of(metrics).items():
            if re.search(self.runner.log_processor.mean_pattern, key):
                scalars[f'{self._stage}/{key}'] = Gauge(number)


def _build_set(
    runner: Runner,
    name: str,
    entry: object,
    main_loader: object,
    main_evaluator: object,
) -> EvalSet:
    with blame(title_of(name)):
        if not isinstance(entry, Mapping) or entry.get('dataloader') is None:
            raise ConfigError(
                f'give dict(dataloader=..., evaluator=...), not {entry!r}.'
            )
        check_keys('key', arguments(entry), ('dataloader', 'evaluator'))
        source = build_source(name, entry['dataloader'], main_loader)
        evaluator = build_evaluator(
            runner, entry.get('evaluator') or main_evaluator, fresh=True
        )
    return EvalSet(name, source, evaluator)


class _AllSets(LoaderView):
    """``runner.val_dataloader``: as long as all sets, and otherwise the current one."""

    def __init__(self, sets: Sequence[EvalSet]) -> None:
        self._sets = sets
        self.source = sets[0].source

    def __len__(self) -> int:
        return sum(len(eval_set.portion) for eval_set in self._sets)

    def __iter__(self) -> Iterator[object]:
        return (batch for eval_set in self._sets for batch in eval_set.portion)

    def restart_workers(self) -> None:
        """End every set's persistent workers. The next evaluation starts new ones."""
        for eval_set in self._sets:
            eval_set.portion.close()


@LOOPS.register_module()
class OmniValLoop(_OmniEvalLoop, ValLoop):
    """``ValLoop`` over several sets.

    Args:
        runner: The Runner.
        dataloader: ``val_dataloader``, which is the main set.
        evaluator: ``val_evaluator``.
        fp16: Run under autocast.
        sources: ``dict(dataloader=..., evaluator=...)`` for each further set, by name.
            Without an evaluator, a set gets a fresh one like the main set's.
        source_order: Their names, if not in the order of ``sources``.
        compute_loss: Report each set's loss too, from a second forward pass.
        broadcast_bn_buffer: Use rank 0's BatchNorm statistics on every rank.
        collect_device: ``'cpu'`` or ``'gpu'``, in place of each metric's own choice.
    """

    _stage = 'val'


@LOOPS.register_module()
class OmniTestLoop(_OmniEvalLoop, TestLoop):
    """``TestLoop`` over several sets.

    Args:
        runner: The Runner.
        dataloader: ``test_dataloader``, which is the main set.
        evaluator: ``test_evaluator``.
        fp16, sources, source_order, compute_loss, broadcast_bn_buffer,
            collect_device: As for ``OmniValLoop``.
    """

    _stage = 'test'
