"""The train loops: one implementation, counted in epochs or in iterations."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from mmengine.device import get_device
from mmengine.registry import LOOPS
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop, Runner
from torch import nn

from ..agreement import SameOnAllRanks
from ..checkpointing.finite import FiniteWeights
from ..checkpointing.signals import exiting_on_signal
from ..compat.dataloader import stop_persistent_workers
from ..compat.distributed import reducing_every_head
from ..compat.loops import draw_as_stock_loop
from ..compat.modules import norm_layers
from ..compat.optim import accumulation
from ..compat.runner import runner_calling, seeds_differ_by_rank, shared_seed
from ..context import using_source
from ..errors import blame, check_count, check_keys
from ..hashing import derive_key, hash_at
from ..hooks.atomic import AtomicCheckpointHook
from ..hooks.checkpoint import OmniCheckpointHook
from ..hooks.classes import ClassesHook
from ..hooks.config import ConfigHook
from ..hooks.history import EvalHistoryHook
from ..hooks.monitors import MonitorCheckHook
from ..hooks.resume import ResumeHook
from ..hooks.sharding import ShardingHook
from ..hooks.stock_waits import StockWaitsHook
from ..hooks.tasks import TasksHook
from ..hooks.work_dir import WorkDirHook
from ..loading.training import TrainingFeed
from ..loading.view import MainView
from ..mixing import MIXES, AutoMix, Mix
from ..mixing.amounts import Amounts
from ..planning.plan import Plan
from ..planning.state import PlanState
from ..planning.summary import format_origins, format_table, summarize
from ..seeding import seed_everything
from ..settings import Settings
from ..sources.config_files import keep_order_in_dumps, read_for
from ..sources.origins import origins_of
from ..sources.recipes import Followers
from ..sources.routes import Routed, routes_of
from ..sources.training import build_sources, replacement_of_main, training_entries
from ..toolboxes.common.models import unwrapped
from .base import DEFAULT_MIX, BaseTrainLoop, loader_length
from .log_lines import LogLines
from .logs import TrainLogs, WeightLines
from .probing import Prober
from .steps import SourceSteps
from .stock_loops import map_stock_loops

_CHECK_WEIGHTS_EVERY = 100  # iterations, and before each save
# Where in an iteration the generators are seeded. Its steps count up from 0.
_MOMENTS = dict(
    before_train_iter=-1,
    before_train_epoch=-2,
    after_train_epoch=-3,
    before_val=-4,
    before_train=-5,
    after_train=-6,
    probes=-7,
)


class _OmniTrainLoop(BaseTrainLoop):
    """Trains on several sources, through one plan and one pool of workers."""

    def __init__(
        self,
        runner: Runner,
        dataloader: object,
        *,
        sources: Settings | Sequence[object] | None = None,
        source_order: Sequence[str] | None = None,
        classes: str | Sequence[str] | Settings | None = None,
        mix: Settings | Mix | None = None,
        main_name: str = 'main',
        epoch_length: int | None = None,
        source_key: str | None = None,
        strict_resume: bool = True,
        device_prefetch: bool = False,
        flat_log_keys: bool = False,
        resume_schedule: str | None = None,
        norm_statistics: str | None = None,
        **stock_args: Any,
    ) -> None:
        self._check_stock_args(stock_args)
        self._config = ConfigHook.of(runner)
        mix = DEFAULT_MIX if mix is None else mix
        built_mix = MIXES.build(mix)  # first, since datasets take time
        AtomicCheckpointHook.take_over(runner)
        self._sharding = ShardingHook()
        self._sharding.join(runner, built_mix)
        entries = training_entries(
            main_name, dataloader, sources, source_order, partial(read_for, runner)
        )
        if isinstance(model := unwrapped(runner.model), Routed):
            model.take_sources(list(entries))
        if runner_calling(Runner.train) is runner:  # a kill may come while they load
            WorkDirHook.of(runner).enter(runner)
        saves = any(isinstance(hook, OmniCheckpointHook) for hook in runner.hooks)
        with exiting_on_signal() if saves else nullcontext():
            self._classes = keeper = ClassesHook.of(runner)
            open_classes = partial(keeper.start_training, entries, classes)
            seed, routes = shared_seed(runner), routes_of(model)
            built = build_sources(
                entries,
                seed,
                routes,
                open_classes,
                are_joint=built_mix.combine is not None,
                has_norms=bool(norm_layers(model)),
            )
            map_stock_loops(runner, 'val')
        self._plan = plan = Plan(built, built_mix, epoch_length)
        state = PlanState(plan, mix, strict_resume, source_order is not None)
        device = get_device() if device_prefetch else None
        self._feed = TrainingFeed(
            plan, state, Followers(entries, plan.sources), source_key, device
        )
        self._origins = origins_of(entries)
        self._log_lines = LogLines(runner, plan.sources, flat_log_keys)
        length = loader_length(plan, runner, stock_args.get('max_iters'))
        self._view = MainView(self._feed, length)
        super().__init__(runner, self._view, **stock_args)
        plan.bind(self.max_iters, shared_seed(runner))
        self._learner = SourceSteps(runner, plan, norm_statistics)
        keep_order_in_dumps(runner, 'train_cfg', list(plan.sources)[1:])
        per_epoch = length if self.by_epoch else None
        self._resume = ResumeHook(
            runner, self._feed, per_epoch, resume_schedule, self._learner.norms
        )
        self._stock_waits = StockWaitsHook()
        self._weights_check = SameOnAllRanks('set_weights')
        self._weight_lines = WeightLines(runner.logger)

    def _check_stock_args(self, args: Settings) -> None:
        """Refuse now what the stock loop would meet only once datasets are built."""
        ours = _OmniTrainLoop.__init__.__kwdefaults__ or {}
        theirs = list(inspect.signature(super(BaseTrainLoop, self).__init__).parameters)
        with blame('train_cfg'):
            check_keys('key', args, [*theirs[2:], *ours])
            for key in {'max_epochs', 'max_iters', 'val_interval'} & set(args):
                check_count(key, args[key], minimum=int(key == 'val_interval'))

    @property
    def dataloader(self) -> MainView:
        """A view of main. A DataLoader assigned here replaces main, on a new pass."""
        return self._view

    @dataloader.setter
    def dataloader(self, loader: object) -> None:
        if loader is not self._view:
            classes, seed = self._classes.classes, shared_seed(self.runner)
            main = classes.training.sources[0]
            self._feed.replace_main(replacement_of_main(main, loader, seed, classes))

    @property
    def datasets(self) -> dict[str, Any]:
        """Each source's dataset by name; ``None`` for a ready loader that has none."""
        sources = {**self._plan.sources, self._plan.main.name: self._feed.main}
        return {name: source.dataset for name, source in sources.items()}

    @property
    def steps(self) -> int:
        """The calls of ``train_step`` so far."""
        return self._plan.cursor.steps

    @property
    def iterations_done(self) -> int:
        return self._plan.cursor.iteration

    def restart_workers(self) -> None:
        """Make a change to a dataset take effect at the next iteration."""
        self._feed.restart_workers()

    def set_weights(self, weights: Amounts | str) -> None:
        """Replace the weights of a ``WeightedMix``, and any schedule or caps.

        They hold from the next iteration, or the end of a held window. Call it on
        every rank, with the same weights.

        Args:
            weights: In any form that ``WeightedMix`` takes.
        """
        shares = self._plan.weighted_mix.to_shares(weights).tolist()
        named, first = dict(zip(self._plan.sources, shares)), self._feed.next_iteration
        self._weights_check.announce(f'{named} from iteration {first}')
        self._feed.set_shares(shares)
        self._weight_lines.add(first, named)

    def run(self) -> nn.Module:
        """Train, from the start or from the resumed checkpoint."""
        with self.cleanup, reducing_every_head(self.runner.model):
            self.cleanup.enter_context(self._log_lines.shaping())
            self.cleanup.callback(self._stop_workers)
            self._start()
            self.cleanup.enter_context(self._resume.ranks.joining_saves())
            self.cleanup.enter_context(self._resume.gradients.joining_saves())
            self._call_hooks('before_train')
            self._classes.report(self.runner)  # with the sets of hooks
            self._resume.ranks.hooks.hand_over()
            self._finite = FiniteWeights(self.runner)
            self._go_through(self._resume.state.validated_at)
            self._feed.close()
            if self._prober is not None:
                self._prober.finish()
            self._call_hooks('after_train')
        return self.runner.model

    def _start(self) -> None:
        runner, plan, wrapper = self.runner, self._plan, self.runner.optim_wrapper
        plan.combination.check_optimizer(wrapper)
        self.validates = runner.val_loop is not None
        self._sharding.shard(runner)
        self._feed.state.may_be_resized = self._classes.resized_sources
        self._feed.state.replaced = self._config.other_data
        self._resume.join(runner)
        EvalHistoryHook.of(runner)
        MonitorCheckHook.join(runner)
        TasksHook.join(runner)
        self._stock_waits.join(runner)
        keep_order_in_dumps(runner, 'train_cfg', list(plan.sources)[1:])

        # Only now is the seed final: a resume restores it after the loop is built.
        seed = shared_seed(runner)
        rank = runner.rank if seeds_differ_by_rank(runner) else 0
        self._key = derive_key(seed, 'model', rank)
        self._window = accumulation(wrapper)
        plan.bind(self.max_iters, seed, self._window)
        plan.rewind_samplers(seed)

        stop = max(self.max_iters, self._iter)
        total = self.steps + plan.count_steps(stop)
        counts = self._feed.steps_trained, total
        if counts != (self._iter, self.max_iters):  # the Runner's guess
            wrapper.initialize_count_status(runner.model, *counts)

        self._logs = TrainLogs(runner.message_hub, self._feed)
        self._logs.count(plan.sources)
        self._prober: Prober | None = None
        if isinstance(plan.mix, AutoMix):
            self._prober = Prober(runner, self._feed, plan.mix, self._logs)
        table = format_table(summarize(plan, stop)) + format_origins(self._origins)
        runner.logger.info(
            f'{type(plan.mix).__name__}: {self.max_iters:,} iterations, {total:,} '
            f'steps, on {runner.world_size} rank(s)\n{table}'
        )

    def _run_iterations(self, start: int, stop: int) -> None:
        self.runner.model.train()
        super()._run_iterations(start, stop)
        if not self._feed.is_persistent:
            self._feed.close_pool()

    def _run_iteration(self, batch_idx: int, epoch_end: int) -> None:
        runner, feed, combination = self.runner, self._feed, self._plan.combination
        if not self.by_epoch:
            runner.model.train()
        steps = feed.begin(self.max_iters if feed.is_persistent else epoch_end)
        first = next(steps)
        source, batch = combination.present(first)
        self._seed(_MOMENTS['before_train_iter'])
        with using_source(source):
            runner.call_hook('before_train_iter', batch_idx=batch_idx, data_batch=batch)

        logs, window = [], self.steps // self._window
        for number, step in enumerate(itertools.chain([first], steps)):
            if number < feed.begun:  # before the checkpoint
                continue
            self._seed(number)
            logs.append(combination.train(step, self._learner, runner.optim_wrapper))
            feed.begun += 1
        names = self._commit()
        if self.steps // self._window > window:
            self._weights_check.settle()

        self._logs.count(names)
        given = dict(data_batch=batch, outputs=self._logs.outputs(logs))
        with using_source(source):
            runner.call_hook('after_train_iter', batch_idx=batch_idx, **given)
        self._logs.adopt_new_keys()
        if (self._iter + 1) % _CHECK_WEIGHTS_EVERY == 0:
            self._finite.check(together=True)

    def _commit(self) -> set[str]:
        """With what its probes tell, so that no checkpoint falls between the two."""
        if (prober := self._prober) is None:
            return self._feed.commit()
        reading = prober.measure(self._bits(_MOMENTS['probes']))
        names = self._feed.commit()
        if reading is not None:
            prober.apply(reading)
        return names

    def _validate(self) -> None:
        self._seed(_MOMENTS['before_val'])
        with self._stock_waits.wait:
            self.runner.val_loop.run()

    def _call_hooks(self, stage: str) -> None:
        self._seed(_MOMENTS[stage])
        self.runner.call_hook(stage)

    def _seed(self, moment: int) -> None:
        seed_everything(self._bits(moment))

    def _bits(self, moment: int) -> int:
        return hash_at(hash_at(self._key, self._iter), moment)

    def _stop_workers(self) -> None:
        self._feed.close()
        loop = self.runner.val_loop  # any loop: mmagic's has several `dataloaders`
        for loader in (
            getattr(loop, 'dataloader', None),
            *getattr(loop, 'dataloaders', ()),
        ):
            stop_persistent_workers(loader)


@LOOPS.register_module()
class OmniEpochTrainLoop(_OmniTrainLoop, EpochBasedTrainLoop):
    """``EpochBasedTrainLoop`` over several sources.

    Args:
        runner: The Runner.
        dataloader: ``train_dataloader``, which is the main source.
        max_epochs: The length of the run.
        sources: Further dataloader dicts, by name or as a list. Each may have
            ``like``, ``labels``, ``loss_weight`` and ``max_bad_samples``.
        source_order: Their names, if not in the order of ``sources``.
        classes: The model's classes: ``'union'`` for those of all sources, a list, or
            a dict with one of those for each task. Defaults to main's.
        mix: A config from ``MIXES``. Defaults to ``RatioMix`` with all ones.
        main_name: The name of the main source.
        epoch_length: Iterations per epoch, in place of the mix's default.
        source_key: Also put the source's name in each batch, under this key.
        strict_resume: Refuse to resume a source whose size or global batch has
            changed. If ``False``, it starts a new pass.
        resume_schedule: Whose learning rate a resume follows: ``'checkpoint'`` or
            ``'config'``. By default, a resume under another schedule is refused.
        norm_statistics: The source whose running statistics BatchNorm keeps, or
            ``'all'`` to average over the sources. Defaults to main, or to the target
            of an ``AutoMix``.
        device_prefetch: Copy the next batch to the GPU while this one trains.
        flat_log_keys: Send this package's keys to the vis backends without a slash.
        val_begin, val_interval, dynamic_intervals: As for the stock loop.
    """

    def __init__(
        self, runner: Runner, dataloader: object, max_epochs: int, **options: Any
    ) -> None:
        super().__init__(runner, dataloader, max_epochs=max_epochs, **options)


@LOOPS.register_module()
class OmniIterTrainLoop(_OmniTrainLoop, IterBasedTrainLoop):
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
