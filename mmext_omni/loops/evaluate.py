"""The validation and test loops: one implementation, over several sets."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from mmengine.registry import LOOPS
from mmengine.runner import Runner, TestLoop, ValLoop

from ..compat.log_buffers import Gauge
from ..evaluation.class_scores import ClassScores
from ..evaluation.engine import EvalCallback, EvalEngine, Metrics
from ..evaluation.history import KeyClaims
from ..evaluation.history_hook import EvalHistoryHook
from ..evaluation.output_paths import separate_output_paths, separating_pictures
from ..evaluation.score import add_score, read_score
from ..evaluation.set_builder import SetBuilder
from ..evaluation.sets import EvalSet
from ..extension import OmniEvalLoop
from ..labels.classes_hook import ClassesHook
from ..loading.view import LoaderView
from ..sources.config_files import keep_order_in_dumps
from ..sources.names import name_entries
from ..sources.set_entries import RESERVED_NAMES, title_of
from ..utils.seeding import preserve_generators
from ..utils.settings import Settings
from ..utils.tensors import scalars_of
from .hooks import add_evaluation_hooks


class _SetsLoop(OmniEvalLoop, EvalCallback):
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
        score: Mapping[str, float] | None = None,
    ) -> None:
        self._extensions = add_evaluation_hooks(runner)
        self.score = read_score(score)
        self.compute_loss = compute_loss
        options = fp16, compute_loss, broadcast_bn_buffer, collect_device
        self._engine = EvalEngine(self._stage, 'predict', *options)
        self.entries = entries = name_entries(sources, RESERVED_NAMES, source_order)
        main = dict(dataloader=dataloader, evaluator=evaluator)
        classes = ClassesHook.of(runner).classes
        builder = SetBuilder(runner, self.config_stage, main, entries, classes)
        self.sets = [builder.build_main()]
        # The generators are preserved, so that adding a set leaves the initial weights
        # alone.
        with preserve_generators():
            self.sets += builder.build_others()
            for extension in self._extensions:
                extension.on_sets(list(entries))
        self._engine.check(runner.model, self.sets)
        keep_order_in_dumps(runner, f'{self._stage}_cfg', list(entries))
        claims = KeyClaims()
        for eval_set in self.sets:
            claims.claim(title_of(eval_set.name), eval_set.key_families())
        # A set is read once for each of its branches.
        readings: list[EvalSet] = []
        for eval_set in self.sets:
            branches = self._engine.branches(runner.model, eval_set)
            readings += [eval_set] * max(len(branches), 1)
        self._all_sets = _AllSets(readings)
        super().__init__(runner, self._all_sets, self.sets[0].evaluator, fp16)
        self.sets[0].describe_to_evaluator()  # over what the stock loop has just set
        self._show(self.sets[0])

    def run(self) -> Metrics:
        """Evaluate every set."""
        runner, stage = self.runner, self._stage
        runner.call_hook(f'before_{stage}')
        runner.call_hook(f'before_{stage}_epoch')
        runner.model.eval()
        self._batch_idx = 0
        main, *others = self.sets
        # Only now, since a test script adds to the main evaluator once it is built.
        for other in others:
            separate_output_paths(
                main.evaluator, other.evaluator, other.name or '', stage == 'test'
            )
        metrics = self._engine.run(runner.model, self.sets, callback=self)
        add_score(metrics, self.score)
        self._exempt_from_smoothing(metrics)
        runner.call_hook(f'after_{stage}_epoch', metrics=metrics)
        runner.call_hook(f'after_{stage}')
        return metrics

    @contextmanager
    def evaluating(self, eval_set: EvalSet) -> Iterator[None]:
        try:
            with ExitStack() as stack:
                for extension in self._extensions:
                    stack.enter_context(extension.evaluating(eval_set.name))
                stack.enter_context(separating_pictures(self.runner, eval_set.name))
                self._show(eval_set)
                yield
        finally:
            self._show(self.sets[0])

    def _show(self, eval_set: EvalSet) -> None:
        """Show hooks the loader, evaluator and metainfo of ``eval_set``."""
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

    def take_class_scores(self, scores: ClassScores) -> None:
        EvalHistoryHook.of(self.runner).class_scores.update(scores)

    def _exempt_from_smoothing(self, metrics: Metrics) -> None:
        """Keep the log from smoothing these metrics.

        It would show a key with ``loss`` in it as the mean of ten results.
        """
        scalars = self.runner.message_hub.log_scalars
        for key, number in scalars_of(metrics).items():
            if re.search(self.runner.log_processor.mean_pattern, key):
                scalars[f'{self._stage}/{key}'] = Gauge(number)


class _AllSets(LoaderView):
    """``runner.val_dataloader``: as long as all sets, and otherwise the current set."""

    def __init__(self, sets: Sequence[EvalSet]) -> None:
        self._sets = sets
        self.source = sets[0].source

    def __len__(self) -> int:
        return sum(len(eval_set.shard) for eval_set in self._sets)

    def __iter__(self) -> Iterator[object]:
        return (batch for eval_set in self._sets for batch in eval_set.shard)

    def restart_workers(self) -> None:
        """End every set's persistent workers. The next evaluation starts new ones."""
        for eval_set in self._sets:
            eval_set.shard.close()


@LOOPS.register_module()
class OmniValLoop(_SetsLoop, ValLoop):
    """``ValLoop`` over several sets.

    Args:
        runner: The Runner.
        dataloader: ``val_dataloader``, which is the main set.
        evaluator: ``val_evaluator``.
        fp16: Run under autocast.
        sources: Further sets by name, each with ``like``, ``dataloader``,
            ``evaluator``, ``labels``, ``background``, ``absent`` and ``compete``.
            Without an evaluator, a set gets
            a copy of the main set's, which follows the set's own annotations.
        source_order: The sets' names, if not in the order of ``sources``.
        compute_loss: Report each set's loss too, from a second forward pass.
        broadcast_bn_buffer: Use rank 0's BatchNorm statistics on every rank.
        collect_device: ``'cpu'`` or ``'gpu'``, in place of each metric's own choice.
        score: A factor for some of the keys. Their weighted sum is added as ``score``.
    """

    _stage = config_stage = 'val'


@LOOPS.register_module()
class OmniTestLoop(_SetsLoop, TestLoop):
    """``TestLoop`` over several sets.

    Args:
        runner: The Runner.
        dataloader: ``test_dataloader``, which is the main set.
        evaluator: ``test_evaluator``.
        fp16, sources, source_order, compute_loss: As for ``OmniValLoop``.
        broadcast_bn_buffer, collect_device, score: Likewise.
    """

    _stage = config_stage = 'test'


class ValidationAsTestLoop(OmniTestLoop):
    """The test loop of ``omni-test --val``, whose sets are those of a ``val_cfg``."""

    config_stage = 'val'
