"""What a plugin implements to take part in a run, and what it may ask of a loop.

A plugin is a model, a model wrapper or a mix that the user names in a config. The
rest of the package knows it only by these base classes::

    MultiTaskModel     a model that holds a model for each task       tasks/
    ShardedModel       a wrapper that divides a model among ranks     fsdp/
    Mix                chooses the sources; see mixing/base.py        automix/

A ``LossAdapter`` needs no naming. It is registered in ``LOSS_ADAPTERS``, and every run
asks it. Each of the four may give the loops a ``LoopExtension``.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

from mmengine.hooks import Hook
from mmengine.runner import BaseLoop, Runner
from torch import nn

from .compat.loops import loop_class
from .compat.runner import given_loop
from .utils.settings import Settings

if TYPE_CHECKING:
    from .evaluation.sets import EvalSet
    from .labels.building import BuiltDataset
    from .loading.train_loader import TrainLoader
    from .mixing import Mix
    from .sources.routes import Routes
    from .sources.train_spec import TrainSpec

HookType = TypeVar('HookType', bound='RunnerHook')
#: Writes a checkpoint to a path. On a rank that has no part in that, it does nothing.
Write = Callable[[str], None]
ContextFactory = Callable[[], AbstractContextManager[None]]


class LoopExtension:
    """A plugin's part in the loops. Each method does nothing unless it is overridden.

    The train loop calls the first five, in this order; its docstring shows where. The
    validation and test loops call the last two.
    """

    def on_build(self, spec: TrainSpec, mix: Mix) -> None:
        """Refuse settings that do not fit the plugin, before any dataset is built."""

    def on_loaded(self, cleanup: ExitStack) -> None:
        """Prepare the loaded model and optimizer. Put any undoing in ``cleanup``."""

    def on_start(self, loader: TrainLoader) -> None:
        """Get ready for the first iteration. A resumed run has been restored."""

    def committing(self, seed: int) -> AbstractContextManager[None]:
        """Wrap the commit of an iteration. No checkpoint is saved in the block.

        Args:
            seed: For any random numbers that the plugin draws in this iteration.
        """
        return nullcontext()

    def on_end(self) -> None:
        """Finish after the last iteration, before the hooks' ``after_train``."""

    def on_sets(self, names: Sequence[str]) -> None:
        """Prepare for the evaluation sets of these names, as their loop is built."""

    def evaluating(self, name: str | None) -> AbstractContextManager[None]:
        """Wrap the evaluation of one set. ``None`` names the main set."""
        return nullcontext()


class Plugin:
    """The base of a model, a wrapper or a mix that may extend the loops."""

    def loop_extension(self, runner: Runner) -> LoopExtension | None:
        """Return this plugin's part in the loops of ``runner``, if it has one."""
        return None


class LossAdapter(Plugin):
    """Fits a model's losses to what each dataset labels."""

    def for_set(self, model: nn.Module, built: BuiltDataset) -> ContextFactory:
        """Return the context in which a set's loss is computed, or refuse the set.

        Args:
            model: The model of the set's task.
            built: The set's dataset.
        """
        raise NotImplementedError


LOSS_ADAPTERS: list[LossAdapter] = []


class RunnerHook(Hook):
    """A hook that this package adds by itself, at most once for a Runner."""

    priority = 'HIGHEST'

    def __init__(self, runner: Runner) -> None:
        self.runner = runner

    def before_train_iter(
        self, runner: Runner, *args: object, **kwargs: object
    ) -> None:
        """Do nothing, without the second call that ``Hook`` makes."""

    def after_train_iter(self, runner: Runner, *args: object, **kwargs: object) -> None:
        """Do nothing, without the second call that ``Hook`` makes."""

    @classmethod
    def find(cls: type[HookType], runner: Runner) -> HookType | None:
        """Return the hook of this class that ``runner`` has, if any."""
        return next((hook for hook in runner.hooks if isinstance(hook, cls)), None)

    @classmethod
    def of(cls: type[HookType], runner: Runner) -> HookType:
        """Return the hook of this class, and register one if ``runner`` has none."""
        hook = cls.find(runner)
        if hook is None:
            hook = cls(runner)
            runner.register_hook(hook)
        return hook


class CheckpointWriter:
    """Takes a snapshot of the run. The checkpoint hook calls it at each save."""

    #: Whether every rank writes a part. The checkpoint is then a folder.
    needs_all_ranks = False

    def snapshot(self, **options: Any) -> Write:
        """Take the run's state now, and return the function that writes it.

        Args:
            **options: The arguments of ``Runner.save_checkpoint``.
        """
        raise NotImplementedError


class ShardedModel(Plugin):
    """A model wrapper under which each rank holds a share of the parameters."""

    def gathered(self) -> AbstractContextManager[None]:
        """Give each rank the whole model in a ``with`` block. A collective.

        In the block, a rank can run the model without the others.
        """
        raise NotImplementedError

    def autocast(self) -> AbstractContextManager[object]:
        """Cast inputs to the gathered parameters' precision, in a ``with`` block."""
        raise NotImplementedError

    def checkpoint_writer(self, runner: Runner, copies: bool) -> CheckpointWriter:
        """Return the writer of this model's checkpoints. A collective.

        Args:
            runner: The Runner.
            copies: Whether training goes on before a snapshot is written.
        """
        raise NotImplementedError


class MultiTaskModel(Plugin):
    """A model that holds a whole model for each task.

    Attributes:
        routes: The model's tasks, and the task that each source and set goes to.
    """

    routes: Routes

    @property
    def task_models(self) -> Mapping[str, Any]:
        """The model of each task, by the task's name."""
        raise NotImplementedError

    @property
    def tells_sources_apart(self) -> bool:
        """Whether the model needs to know which source a batch is from."""
        raise NotImplementedError

    def serving(self, name: str | None) -> AbstractContextManager[None]:
        """Ready a task's model for a source or a set, in a ``with`` block."""
        raise NotImplementedError

    def stand_ins(self) -> Mapping[nn.Module, Sequence[nn.Module]]:
        """Map a module to those outside the model's tree that run on its weights."""
        return {}

    @staticmethod
    def canonical_config(cfg: Settings) -> Settings:
        """Normalise the model's config, so that two configs can be compared."""
        return cfg


class OmniTrainLoop(BaseLoop):
    """What a hook or a plugin can ask of an Omni train loop, and of no stock one."""

    #: ``False`` in the preview's loop, which only goes through the schedule.
    loads_data = True
    #: What to undo when ``run`` ends, however it ends. Hooks may add to it.
    cleanup: ExitStack
    #: Whether the run validates.
    validates: bool

    @property
    def steps(self) -> int:
        """The calls of ``train_step`` so far, which ``accumulative_counts`` counts."""
        raise NotImplementedError

    @property
    def iterations_done(self) -> int:
        """``iter``, or one more while the hooks of ``after_train_iter`` run."""
        raise NotImplementedError


class OmniEvalLoop(BaseLoop):
    """What a hook or a plugin can ask of an Omni validation or test loop."""

    #: ``'val'`` or ``'test'``: which sets ``like`` takes from a config file.
    config_stage: str
    #: The sets that it scores, with the main set first.
    sets: Sequence[EvalSet]
    #: The entries of its ``sources``, by name.
    entries: Settings
    #: The factor of each key in its ``score``.
    score: Mapping[str, float]


def has_omni_training(runner: Runner) -> bool:
    """Return whether a Runner's train loop, built or not, trains on a plan."""
    kind = loop_class(given_loop(runner, 'train'))
    return issubclass(kind, OmniTrainLoop) and kind.loads_data


def when_training_ends(runner: Runner, undo: Callable[[], None]) -> None:
    """Call ``undo`` when an Omni train loop ends.

    A hook needs this to clean up after a failure, of which hooks are not told.
    """
    if isinstance(runner.train_loop, OmniTrainLoop):
        runner.train_loop.cleanup.callback(undo)


def gathered(model: nn.Module) -> AbstractContextManager[None]:
    """Give each rank the whole model in a ``with`` block, if the model is sharded."""
    return model.gathered() if isinstance(model, ShardedModel) else nullcontext()
