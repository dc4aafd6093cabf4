"""The train loops: one implementation, counted in epochs or in iterations."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from mmengine.device import get_device
from mmengine.registry import LOOPS
from mmengine.runner import BaseLoop, EpochBasedTrainLoop, IterBasedTrainLoop, Runner
from torch import nn

from ..agreement import SameOnAllRanks
from ..compat.dataloader import stop_persistent_workers
from ..compat.distributed import reducing_every_head
from ..compat.loops import draw_as_stock_loop, validation_is_due
from ..compat.optim import accumulation
from ..compat.runner import seeds_differ_by_rank, shared_seed
from ..context import using_source
from ..errors import blame, check_count, check_keys
from ..evaluation.history import EvalHistoryHook
from ..hashing import derive_key, hash_at
from ..loading.config import build_main
from ..loading.cursor import Cursor
from ..loading.feed import Feed
from ..loading.loader import PooledDataLoader
from ..loading.pool import pool_options
from ..loading.seeding import preserve_generators, seed_everything
from ..loading.summary import format_table, summarize
from ..loading.view import MainView
from ..mixing.amounts import Amounts
from .logs import TrainLogs
from .planning import DEFAULT_MIX, build_plan, loader_length
from .resume import ResumeHook
from .steps import check_optimizer, present, run_step

# Where in an iteration the generators are seeded. Steps count up from 0.
_HOOKS, _EPOCH_START, _EPOCH_END, _VALIDATION, _RUN_START, _RUN_END = range(-1, -7, -1)


class _OmniTrainLoop(BaseLoop):
    """Trains on several sources, through one plan and one pool of workers.

    Takes all arguments of the stock loop, and these:

    Args:
        sources: Dataloader dicts besides ``train_dataloader``, by name or as a list.
        mix: A config from ``MIXES``. Defaults to ``RatioMix`` with all ones.
        main_name: The name of the source that ``train_dataloader`` describes.
        epoch_length: Iterations per epoch, in place of the mix's default.
        source_key: Also put the source's name in each batch, under this key.
        strict_resume: Refuse to resume a source whose size or global batch has
            changed. If ``False``, it starts a new pass.
        device_prefetch: Copy the next batch to the GPU while this one trains.
    """

    _epoch: int
    _iter: int
    max_iters: int
    stop_training: bool

    def __init__(
        self,
        runner: Runner,
        dataloader: Any,
        *,
        sources: Mapping[str, Any] | Sequence[Any] | None = None,
        mix: Any = None,
        main_name: str = 'main',
        epoch_length: int | None = None,
        source_key: str | None = None,
        strict_resume: bool = True,
        device_prefetch: bool = False,
        **stock_args: Any,
    ) -> None:
        _check_stock_args(stock_args, super().__init__)
        self._plan = plan = build_plan(
            runner, dataloader, sources, mix, main_name, epoch_length
        )
        device = get_device() if device_prefetch else None
        if isinstance(dataloader, PooledDataLoader):
            device = device or dataloader.device
        self._feed = Feed(plan, pool_options(plan.main.loader), source_key, device)
        length = loader_length(plan, runner, stock_args.get('max_iters'))
        self._view = MainView(self._feed, length)
        super().__init__(runner, self._view, **stock_args)
        plan.bind(self.max_iters, shared_seed(runner))

        cursor = Cursor(plan, DEFAULT_MIX if mix is None else mix)
        by_epoch = isinstance(self, EpochBasedTrainLoop)
        self._resume = ResumeHook(
            runner, cursor, length if by_epoch else None, strict_resume
        )
        self._weights_check = SameOnAllRanks('set_weights')
        #: What to undo when ``run`` ends, however it ends. Hooks may add to it.
        self.cleanup = ExitStack()

    @property
    def dataloader(self) -> MainView:
        """A view of main. A DataLoader assigned here replaces main, on a new pass."""
        return self._view

    @dataloader.setter
    def dataloader(self, loader: Any) -> None:
        if loader is not self._view:
            with preserve_generators():
                main = build_main(
                    self._plan.main.name, loader, shared_seed(self.runner)
                )
            self._feed.replace_main(main)

    @property
    def steps(self) -> int:
        """The steps made so far, which is what ``accumulative_counts`` counts."""
        return self._plan.steps

    def restart_workers(self) -> None:
        """Make a change to a dataset take effect at the next iteration."""
        self._feed.restart_workers()

    def set_weights(self, weights: Amounts | str) -> None:
        """Replace the weights of a ``WeightedMix``, and any schedule or caps.

        They hold from the next iteration, or the end of a held window. Call it on
        every rank, with the same weights.
        """
        shares = self._plan.weighted_mix.to_shares(weights).tolist()
        named = dict(zip(self._plan.sources, shares))
        first = self._feed.next_iteration_number
        self._weights_check.announce(f'{named} from iteration {first}')
        self._plan.set_shares(shares)
        self._feed.replan()
        listed = ', '.join(f'{name}: {share:.1%}' for name, share in named.items())
        self.runner.logger.info(f'Source weights from iteration {first}: {listed}')

    def run(self) -> nn.Module:
        """Train, from the start or from the resumed checkpoint."""
        with self.cleanup, reducing_every_head(self.runner.model):
            self.cleanup.callback(self._stop_workers)
            self._start()
            self._call_hook('before_train', _RUN_START)
            self._train()
            self._feed.close()
            self._call_hook('after_train', _RUN_END)
        return self.runner.model

    def _start(self) -> None:
        runner, plan = self.runner, self._plan
        check_optimizer(plan.mix, runner.optim_wrapper)
        if self._resume not in runner.hooks:
            runner.register_hook(self._resume)
        EvalHistoryHook.of(runner)
        self._resume.restore(runner, plan.iteration)

        # Only now is the seed final: a resume restores it after the loop is built.
        seed = shared_seed(runner)
        rank = runner.rank if seeds_differ_by_rank(runner) else 0
        self._key = derive_key(seed, 'model', rank)
        self._window = accumulation(runner.optim_wrapper)
        plan.bind(self.max_iters, seed, self._window)
        self._feed.start(seed)

        stop = max(self.max_iters, self._iter)
        total = plan.steps + plan.mix.count_steps(self._iter, stop, plan.memory)
        if (plan.steps, total) != (self._iter, self.max_iters):  # the Runner's guess
            runner.optim_wrapper.initialize_count_status(
                runner.model, plan.steps, total
            )

        self._logs = TrainLogs(runner.message_hub, plan)
        self._logs.count(plan.sources)
        table = format_table(summarize(plan, stop))
        runner.logger.info(
            f'{type(plan.mix).__name__}: {self.max_iters:,} iterations, {total:,} '
            f'steps, on {runner.world_size} rank(s)\n{table}'
        )

    def _train(self) -> None:
        raise NotImplementedError

    def _run_iteration(self, batch_idx: int, horizon: int) -> None:
        runner, mix = self.runner, self._plan.mix
        steps = self._feed.next_iteration(horizon)
        first = next(steps)
        source, batch = present(first, mix.combine)
        key = hash_at(self._key, self._iter)
        steps_before = self._plan.steps

        seed_everything(hash_at(key, _HOOKS))
        with using_source(source):
            runner.call_hook('before_train_iter', batch_idx=batch_idx, data_batch=batch)
        logs = []
        for number, step in enumerate(itertools.chain([first], steps)):
            seed_everything(hash_at(key, number))
            logs.append(run_step(step, mix, runner.model, runner.optim_wrapper))
            self._logs.count(step.sources)
        if self._plan.steps // self._window > steps_before // self._window:
            self._weights_check.settle()
        outputs = self._logs.outputs(logs)
        with using_source(source):
            runner.call_hook(
                'after_train_iter',
                batch_idx=batch_idx,
                data_batch=batch,
                outputs=outputs,
            )
        self._logs.adopt_new_keys()
        self._iter += 1

    def _validate_if_due(self) -> None:
        if validation_is_due(self) and self.runner.val_loop is not None:
            self._seed(_VALIDATION)
            self.runner.val_loop.run()

    def _catch_up_on_validation(self) -> None:
        """Checkpoints are written before the validation that follows them."""
        if self._resume.validated_at != self._iter:
            self._validate_if_due()

    def _call_hook(self, name: str, moment: int) -> None:
        self._seed(moment)
        self.runner.call_hook(name)

    def _seed(self, moment: int) -> None:
        seed_everything(hash_at(hash_at(self._key, self._iter), moment))

    def _stop_workers(self) -> None:
        self._feed.close()
        if self.runner.val_loop is not None:
            stop_persistent_workers(self.runner.val_loop.dataloader)


def _check_stock_args(args: Mapping[str, Any], stock_init: Callable[..., None]) -> None:
    """Refuse now what the stock loop would meet only after the datasets are built."""
    ours = _OmniTrainLoop.__init__.__kwdefaults__ or {}
    theirs = list(inspect.signature(stock_init).parameters)[2:]
    with blame('train_cfg'):
        check_keys('key', args, [*theirs, *ours])
        for key in {'max_epochs', 'max_iters', 'val_interval'} & set(args):
            check_count(key, args[key], minimum=int(key == 'val_interval'))


@LOOPS.register_module()
class OmniEpochTrainLoop(_OmniTrainLoop, EpochBasedTrainLoop):
    """``EpochBasedTrainLoop`` over several sources. Arguments: see its base."""

    def __init__(
        self, runner: Runner, dataloader: Any, max_epochs: int, **options: Any
    ) -> None:
        super().__init__(runner, dataloader, max_epochs=max_epochs, **options)

    def _train(self) -> None:
        if self._iter == self._epoch * len(self._view):
            self._catch_up_on_validation()
        while self._epoch < self.max_epochs and not self.stop_training:
            self.run_epoch()
            self._validate_if_due()

    def run_epoch(self) -> None:
        """Train to the end of the current epoch."""
        self._call_hook('before_train_epoch', _EPOCH_START)
        self.runner.model.train()
        start = self._epoch * len(self._view)
        stop = start + len(self._view)
        while self._iter < stop:
            horizon = self.max_iters if self._feed.is_persistent else stop
            self._run_iteration(self._iter - start, horizon)
        if not self._feed.is_persistent:
            self._feed.close_pool()
        self._call_hook('after_train_epoch', _EPOCH_END)
        self._epoch += 1


@LOOPS.register_module()
class OmniIterTrainLoop(_OmniTrainLoop, IterBasedTrainLoop):
    """``IterBasedTrainLoop`` over several sources. Arguments: see its base."""

    def __init__(
        self, runner: Runner, dataloader: Any, max_iters: int, **options: Any
    ) -> None:
        super().__init__(runner, dataloader, max_iters=max_iters, **options)
        draw_as_stock_loop(self)

    def _train(self) -> None:
        self._call_hook('before_train_epoch', _EPOCH_START)
        self._catch_up_on_validation()
        while self._iter < self.max_iters and not self.stop_training:
            self.runner.model.train()
            self._run_iteration(self._iter, self.max_iters)
            self._validate_if_due()
        self._call_hook('after_train_epoch', _EPOCH_END)
