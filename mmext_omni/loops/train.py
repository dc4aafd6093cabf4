"""The train loops: one implementation, counted in epochs or in iterations."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

from mmengine.hooks import Hook
from mmengine.registry import LOOPS
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop, Runner
from torch import nn

from ..checkpointing.atomic_hook import AtomicCheckpointHook
from ..checkpointing.checkpoint_hook import OmniCheckpointHook
from ..checkpointing.config_hook import ConfigHook
from ..checkpointing.divergence import FiniteWeights
from ..checkpointing.lr_schedule import ResumedSchedule
from ..checkpointing.resume_hook import ResumeHook
from ..checkpointing.signals import exiting_on_signal
from ..checkpointing.work_dir_hook import WorkDirHook
from ..compat.dataloader import stop_persistent_workers
from ..compat.distributed import reducing_every_head
from ..compat.loops import draw_as_stock_loop, set_progress
from ..compat.modules import norm_layers
from ..compat.optim import accumulation
from ..compat.runner import runner_calling, seeds_differ_by_rank, shared_seed
from ..distributed.store import SameOnAllRanks
from ..extension import LoopExtension
from ..labels.classes_hook import ClassesHook
from ..labels.config import replacement_of_main
from ..loading.train_loader import TrainLoader
from ..loading.view import MainView
from ..loading.waits import ValWaitHook
from ..mixing import MIXES, Mix
from ..mixing.amounts import Amounts
from ..mixing.combine import Step, StepLogs
from ..planning.plan import Plan
from ..planning.summary import format_origins, format_table, origins_of, summarize
from ..sources.config_files import keep_order_in_dumps, read_for
from ..sources.pipeline_sync import PipelineSync
from ..sources.routes import routes_of
from ..sources.source import Source
from ..sources.train_sources import build_sources
from ..sources.train_spec import TrainSpec
from ..utils.context import using_source
from ..utils.errors import check_count, check_keys, error_context
from ..utils.hashing import derive_key, hash_at
from ..utils.seeding import seed_everything
from ..utils.settings import Settings
from .base import BaseTrainLoop, loader_length
from .history_hook import TrainHistoryHook
from .hooks import add_training_hooks, log_added_hooks
from .log_lines import LogLines
from .logs import TrainLogs, WeightLines
from .mode_switches import calling_hook, showing_stock_dataloader, switching_hooks
from .steps import SourceSteps
from .stock_loops import map_stock_loops

_CHECK_WEIGHTS_EVERY = 100  # iterations, and before each save
# Where in an iteration the generators are seeded. Its steps count up from 0.
_SEED_PHASES = dict(
    before_train_iter=-1,
    before_train_epoch=-2,
    after_train_epoch=-3,
    before_val=-4,
    before_train=-5,
    after_train=-6,
    committing=-7,
)


class _TrainLoop(BaseTrainLoop):
    """Trains on several sources, through one plan and one pool of workers.

    ``plugins`` are the ``LoopExtension`` of the wrapper, the model, the mix and each
    ``LossAdapter``. A run, whose epochs and validations follow ``BaseTrainLoop``::

        plugins.on_build()
        build the sources and the plan
        ... the Runner builds the optimizer, and loads the checkpoint if there is one
        plugins.on_loaded()
        restore the checkpoint's state      # only on a resume; see below
        plugins.on_start()
        hooks.before_train()
        for each iteration:
            steps = loader.begin()          # the plan's next draws, loaded ahead
            hooks.before_train_iter()
            for step in steps:
                seed the generators from (seed, iteration, step)
                model.train_step(step)      # as the mix's Combination says
                history.note(its loss)      # and reports one that is not finite
            with plugins.committing():
                loader.commit()             # the cursor moves past the iteration
            hooks.after_train_iter()        # checkpoints are saved here
        plugins.on_end()
        hooks.after_train()

    A resume::

        the Runner loads the weights, the optimizer and the schedulers
            ClassesHook refuses other classes
            ConfigHook lists the config's changes, and recomputes best scores
        ResumeHook.start() moves the cursor, and seeks each stream
            chooses the checkpoint's schedule, or replays the config's
            makes the calls that schedulers and EMAs were still owed
            puts back the gradients of an unfinished accumulation window
        hooks.before_train()
        hooks that switch modes, or set rates by a formula, see the past run again
        each hook gets its state
        validate, if the checkpoint was saved just before a validation
        skip those steps of the first iteration that had been trained on

    Attributes:
        spec: The keys of ``train_cfg`` that are not the stock loop's.
    """

    def __init__(self, runner: Runner, dataloader: object, **train_cfg: Any) -> None:
        self.spec = spec = TrainSpec.parse(train_cfg)
        stock_args = TrainSpec.stock_arguments(train_cfg)
        self._check_stock_args(stock_args)
        mix = MIXES.build(spec.mix_config)  # before the datasets, which take time
        self._schedule = ResumedSchedule(runner, spec.resume_schedule)
        self._extensions = add_training_hooks(runner, mix)
        self._committers = [
            extension
            for extension in self._extensions
            if type(extension).committing is not LoopExtension.committing
        ]
        ConfigHook.of(runner).schedule = self._schedule
        AtomicCheckpointHook.take_over(runner)
        for extension in self._extensions:
            extension.on_build(spec, mix)

        entries = spec.entries(dataloader, partial(read_for, runner))
        sources = self._build_sources(runner, entries, mix)
        self._plan = plan = Plan(sources, mix, spec.epoch_length)
        self._loader = TrainLoader(plan, spec, PipelineSync(entries, plan.sources))
        mapped = ClassesHook.of(runner).classes.source_maps
        self._origins = origins_of(entries, unmapped=entries.keys() - mapped.keys())
        length = loader_length(plan, runner, stock_args.get('max_iters'))
        self._view = MainView(self._loader, length)
        super().__init__(runner, self._view, **stock_args)

        plan.bind(self.max_iters, shared_seed(runner))
        self._source_steps = SourceSteps(runner, plan, spec.norm_statistics)
        keep_order_in_dumps(runner, 'train_cfg', list(plan.sources)[1:])
        self._weights_check = SameOnAllRanks('set_weights')
        self._weight_lines = WeightLines(runner.logger)

    def _check_stock_args(self, args: Settings) -> None:
        """Check the stock loop's arguments now, before the datasets are built."""
        stock_init = super(BaseTrainLoop, self).__init__
        _, _, *stock_keys = inspect.signature(stock_init).parameters
        with error_context('train_cfg'):
            check_keys('key', args, [*stock_keys, *TrainSpec.key_names()])
            for key in {'max_epochs', 'max_iters', 'val_interval'} & set(args):
                check_count(key, args[key], minimum=1 if key == 'val_interval' else 0)

    def _build_sources(
        self, runner: Runner, entries: Settings, mix: Mix
    ) -> list[Source]:
        if runner_calling(Runner.train) is runner:  # a kill may come while they load
            WorkDirHook.of(runner).enter(runner)
        saves = any(isinstance(hook, OmniCheckpointHook) for hook in runner.hooks)
        with exiting_on_signal() if saves else nullcontext():
            sources = build_sources(
                entries,
                shared_seed(runner),
                routes_of(runner.model),
                partial(
                    ClassesHook.of(runner).start_training, entries, self.spec.classes
                ),
                are_joint=mix.combine is not None,
                has_norms=bool(norm_layers(runner.model)),
            )
            map_stock_loops(runner, 'val')
        return sources

    @property
    def dataloader(self) -> MainView:
        """A view of main. A DataLoader assigned here replaces main, on a new pass."""
        return self._view

    @dataloader.setter
    def dataloader(self, loader: object) -> None:
        if loader is not self._view:
            classes = ClassesHook.of(self.runner).classes
            seed = shared_seed(self.runner)
            main = classes.training.sources[0]
            self._loader.replace_main(replacement_of_main(main, loader, seed, classes))
            self._loader.replaced_by.update(calling_hook(self.runner))

    @property
    def datasets(self) -> dict[str, Any]:
        """Each source's dataset by name; ``None`` for a ready loader that has none."""
        sources = {**self._plan.sources, self._plan.main.name: self._loader.main}
        return {name: source.dataset for name, source in sources.items()}

    @property
    def steps(self) -> int:
        """The calls of ``train_step`` so far."""
        return self._plan.cursor.steps

    @property
    def iterations_done(self) -> int:
        return self._plan.cursor.iteration

    @property
    def loader(self) -> TrainLoader:
        """The loader of all sources, which holds the plan."""
        return self._loader

    def train_step(self, step: Step) -> StepLogs:
        """Train on ``step``, without seeding, calling hooks or moving the plan."""
        wrapper = self.runner.optim_wrapper
        return self._plan.combination.train(step, self._source_steps, wrapper)

    def seed_of_step(self, iteration: int, number: int, rank: int) -> int:
        """Return what seeds the generators of ``rank`` for a step of an iteration."""
        return hash_at(hash_at(self._key_of(rank), iteration), number)

    def _key_of(self, rank: int) -> int:
        rank = rank if seeds_differ_by_rank(self.runner) else 0
        return derive_key(shared_seed(self.runner), 'model', rank)

    def restart_workers(self) -> None:
        """Make a change to a dataset take effect at the next iteration."""
        self._loader.restart_workers()

    def set_weights(self, weights: Amounts | str) -> None:
        """Replace the weights of a ``WeightedMix``, and any schedule or caps.

        They hold from the next iteration, or the end of a held window. Call it on
        every rank, with the same weights.

        Args:
            weights: In any form that ``WeightedMix`` takes.
        """
        shares = self._plan.weighted_mix.to_shares(weights).tolist()
        named = dict(zip(self._plan.sources, shares))
        first = self._loader.next_iteration
        self._weights_check.announce(f'{named} from iteration {first}')
        self._loader.set_shares(shares)
        self._weight_lines.add(first, named)

    def run(self) -> nn.Module:
        """Train, from the start or from the resumed checkpoint."""
        runner, resume = self.runner, ResumeHook.of(self.runner)
        with self.cleanup, reducing_every_head(runner.model):
            log_lines = LogLines(runner, self._plan.sources, self.spec.flat_log_keys)
            self.cleanup.enter_context(log_lines.shaping())
            self.cleanup.callback(self._stop_workers)
            self._plan.combination.check_optimizer(runner.optim_wrapper)
            self.validates = runner.val_loop is not None
            for extension in self._extensions:
                extension.on_loaded(self.cleanup)
            self._restore(resume)
            self._bind_to_run()
            for extension in self._extensions:
                extension.on_start(self._loader)
            self._history = TrainHistoryHook.of(runner)
            self._history.start(self._loader, self.cleanup)
            self._log_start()

            self.cleanup.enter_context(showing_stock_dataloader(runner))
            with self._loader.catching_up() if self._iter else nullcontext():
                self._call_hooks('before_train')
                ClassesHook.of(runner).report(runner)  # only now, with hooks' sets
                hooks = switching_hooks(runner, self._loader.replaced_by)
                self.repeat_epochs(range(self._epoch), hooks)
                resume.restore_hooks()
            self._finite = FiniteWeights(runner)
            self._run_epochs(resume.validated_at)
            self._loader.close()
            for extension in self._extensions:
                extension.on_end()
            self._call_hooks('after_train')
        return runner.model

    def repeat_epochs(self, epochs: range, hooks: Mapping[str, Sequence[Hook]]) -> None:
        """Call the ``hooks`` of each stage as these ``epochs`` did."""
        now, length = (self._epoch, self._iter), len(self._view)
        for epoch in epochs:
            for stage, of_stage in hooks.items():
                epochs_done = epoch + (stage == 'after_train_epoch')
                set_progress(self, epoch, epochs_done * length)
                self._seed(stage, self._iter)
                for hook in of_stage:
                    getattr(hook, stage)(self.runner)
                    self._loader.apply_changes()
        set_progress(self, *now)

    def _restore(self, resume: ResumeHook) -> None:
        runner, config = self.runner, ConfigHook.of(self.runner)
        config.dataset_digests()  # before any hook swaps a dataset
        self._loader.state.may_be_resized = ClassesHook.of(runner).resized_sources
        self._loader.state.replaced = config.other_data
        resume.start(self._loader, self._schedule, self._source_steps.norms)
        keep_order_in_dumps(runner, 'train_cfg', list(self._plan.sources)[1:])

    def _bind_to_run(self) -> None:
        """Give the plan the final seed, and the optimizer the number of steps."""
        runner, plan, wrapper = self.runner, self._plan, self.runner.optim_wrapper
        seed = shared_seed(runner)  # which a resume restores after the loop is built
        self._key = self._key_of(runner.rank)
        self._window = accumulation(wrapper)
        plan.bind(self.max_iters, seed, self._window)
        plan.rewind_samplers(seed)

        stop = max(self.max_iters, self._iter)
        self._total_steps = self.steps + plan.count_steps(stop)
        counts = self._loader.steps_trained, self._total_steps
        if counts != (self._iter, self.max_iters):  # the Runner's guess
            wrapper.initialize_count_status(runner.model, *counts)
        self._logs = TrainLogs(runner.message_hub, self._loader)
        self._logs.count(plan.sources)

    def _log_start(self) -> None:
        runner, plan = self.runner, self._plan
        summary = summarize(plan, max(self.max_iters, self._iter))
        log_added_hooks(runner)
        runner.logger.info(
            f'{type(plan.mix).__name__}: {self.max_iters:,} iterations, '
            f'{self._total_steps:,} steps, on {runner.world_size} rank(s)\n'
            f'{format_table(summary)}{format_origins(self._origins)}'
        )

    def _run_iterations(self, start: int, stop: int) -> None:
        self.runner.model.train()
        super()._run_iterations(start, stop)
        if not self._loader.is_persistent:
            self._loader.close_pool()

    def _run_iteration(self, batch_idx: int, epoch_end: int) -> None:
        runner, loader, combination = self.runner, self._loader, self._plan.combination
        if not self.by_epoch:
            runner.model.train()
        steps = loader.begin(self.max_iters if loader.is_persistent else epoch_end)
        steps = self._history.begin(steps)
        first = next(steps)
        source, batch = combination.present(first)
        key = hash_at(self._key, self._iter)
        seed_everything(hash_at(key, _SEED_PHASES['before_train_iter']))
        with using_source(source):
            runner.call_hook('before_train_iter', batch_idx=batch_idx, data_batch=batch)

        logs = []
        for number, step in enumerate(itertools.chain([first], steps)):
            if number < loader.steps_in_iteration:  # trained on before the checkpoint
                continue
            seed_everything(hash_at(key, number))
            logs.append(self.train_step(step))
            self._history.note(step, logs[-1])
            loader.steps_in_iteration += 1
        has_updated = (
            self.steps % self._window + loader.steps_in_iteration >= self._window
        )
        names = self._commit(key)
        self._history.end()
        if has_updated:
            self._weights_check.settle()

        self._logs.count(names)
        outputs = self._logs.outputs(logs)
        with using_source(source):
            runner.call_hook(
                'after_train_iter',
                batch_idx=batch_idx,
                data_batch=batch,
                outputs=outputs,
            )
        self._logs.adopt_new_keys()
        if (self._iter + 1) % _CHECK_WEIGHTS_EVERY == 0:
            self._finite.check(together=True)

    def _commit(self, key: int) -> set[str]:
        if not self._committers:
            return self._loader.commit()
        seed = hash_at(key, _SEED_PHASES['committing'])
        with ExitStack() as stack:
            for extension in self._committers:
                stack.enter_context(extension.committing(seed))
            return self._loader.commit()

    def _validate(self) -> None:
        self._seed('before_val', self._iter)
        waits = ValWaitHook.find(self.runner)
        with waits.wait if waits else nullcontext():
            self.runner.val_loop.run()

    def _call_hooks(self, stage: str) -> None:
        iteration = self._iter
        if stage == 'before_train_epoch':  # which a resume repeats inside an epoch
            iteration = self._epoch * len(self._view) if self.by_epoch else 0
        self._seed(stage, iteration)
        with self._loader.catching_up() if iteration < self._iter else nullcontext():
            self.runner.call_hook(stage)

    def _seed(self, phase: str, iteration: int) -> None:
        seed_everything(hash_at(hash_at(self._key, iteration), _SEED_PHASES[phase]))

    def _stop_workers(self) -> None:
        self._loader.close()
        loop = self.runner.val_loop  # any loop: mmagic's has several `dataloaders`
        main_loader = getattr(loop, 'dataloader', None)
        for loader in (main_loader, *getattr(loop, 'dataloaders', ())):
            stop_persistent_workers(loader)


@LOOPS.register_module()
class OmniEpochTrainLoop(_TrainLoop, EpochBasedTrainLoop):
    """``EpochBasedTrainLoop`` over several sources.

    Args:
        runner: The Runner.
        dataloader: ``train_dataloader``, which is the main source.
        max_epochs: The length of the run.
        **options: The keys of ``TrainSpec``, such as ``sources``, ``mix`` and
            ``classes``, and those of the stock loop, such as ``val_interval``.
    """

    def __init__(
        self, runner: Runner, dataloader: object, max_epochs: int, **options: Any
    ) -> None:
        super().__init__(runner, dataloader, max_epochs=max_epochs, **options)


@LOOPS.register_module()
class OmniIterTrainLoop(_TrainLoop, IterBasedTrainLoop):
    """``IterBasedTrainLoop`` over several sources.

    Args:
        runner: The Runner.
        dataloader: ``train_dataloader``, which is the main source.
        max_iters: The length of the run.
        **options: The further arguments of ``OmniEpochTrainLoop``.
    """

    def __init__(
        self, runner: Runner, dataloader: object, max_iters: int, **options: Any
    ) -> None:
        super().__init__(runner, dataloader, max_iters=max_iters, **options)
        draw_as_stock_loop(self)
