"""Finds the classes in which each task predicts, for its sets' ``labels``."""

from __future__ import annotations

from mmengine.runner import Runner

from ..compat.runner import built_train_loop
from ..errors import ConfigError
from ..settings import setting
from ..sources.labels import LabelMap, MainClasses, read_renames
from ..sources.routes import routes_of
from .sets import title_of


class TaskClasses:
    """They are those of its main source or, with no training, of its main set.

    Args:
        runner: The Runner.
        main_dataset: That of the stock set, if it is built.
    """

    def __init__(self, runner: Runner, main_dataset: object) -> None:
        self._routes, loop = routes_of(runner.model), built_train_loop(runner)
        trained = getattr(loop, 'datasets', {})
        #: By task: datasets with their titles, of which the first with classes counts.
        self._witnesses = {
            task: [(trained[lead], repr(lead))]
            for task in self._routes.tasks
            if (lead := self._routes.lead(task, trained)) is not None
        }
        in_training = setting(getattr(loop, 'dataloader', None), 'dataset')
        mains = [(in_training, 'main'), (main_dataset, 'main')]
        self._witnesses[self._routes.main] = mains
        self._known: dict[str, MainClasses] = {}

    def precedence(self, name: str, entry: object) -> tuple[bool, bool]:
        """Sorts first the sets that can best stand for their task."""
        return setting(entry, 'labels') is not None, name not in self._routes.tasks

    def match(
        self, name: str | None, dataset: object, labels: object
    ) -> LabelMap | None:
        """The map that a set's ``labels`` ask for."""
        if (task := self._routes.task_of(name)) not in self._witnesses:
            if read_renames(labels) is not None:
                raise ConfigError(
                    f'labels needs the classes of task {task!r}, which nothing tells '
                    "without training. Add a set of that task's own, with no labels."
                )
            self._witnesses[task] = [(dataset, repr(name))]
        if task not in self._known:  # only now, since it may read a large file
            for witness in self._witnesses[task]:
                self._known[task] = MainClasses(*witness)
                if self._known[task].names:
                    break
        return self._known[task].match(title_of(name), dataset, labels)
