"""Records in the weights whose settings each task ran with, and holds a load to that.

Before 0.3, every task ran on the main task's module, with its strides. The same config
now builds the task's own, on which those weights would give wrong results.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from mmengine.runner import Runner

from ..compat.runner import runner_calling, will_resume
from ..utils.errors import CheckpointError, log
from .cures import like_main_line
from .differences import listed_differences
from .module_view import buffer_dict, key_of
from .tying import Ties

#: The record's name in the model.
RECORD = 'own_settings'


class TrainedSettings:
    """For each task with tied weights: 1 if it has its own settings, 0 if main's.

    Attributes:
        record: Those, as buffers. So they reach an EMA and a published checkpoint too.
    """

    def __init__(self, ties: Ties) -> None:
        self._ties = ties
        self.tasks = [task for task, paths in ties.paths.items() if paths]
        self.record = buffer_dict(
            {t: torch.tensor(float(t not in ties.like_main)) for t in self.tasks}
        )

    def check(self, state: dict[str, Any], prefix: str, held: Collection[str]) -> None:
        """Refuse a ``state`` that ran with other settings, and put this record in it.

        Args:
            state, prefix: What is being loaded.
            held: The tasks whose trained weights it holds.
        """
        ties, ran_like_main = self._ties, []
        differing = [t for t in self.tasks if t in held and ties.differences[t]]
        for task in self.tasks:
            key = f'{prefix}{RECORD}.{key_of(task)}'
            if task in differing and not state.get(key, 0):
                ran_like_main.append(task)
            state[key] = self.record.state_dict()[key_of(task)]
        for task in differing:
            if (task in ran_like_main) != (task in ties.like_main):
                return self._report(task, ran_like_main)

    def _report(self, task: str, ran_like_main: list[str]) -> None:
        own, mains = 'its own settings', "the main task's settings"
        then, now = (mains, own) if task in ran_like_main else (own, mains)
        paths = ' and '.join(self._ties.paths[task])
        message = (
            f'In the checkpoint, task {task!r} ran its {paths} with {then}, and now it '
            f'has {now}. Its config differs from the main task: '
            f'{listed_differences(self._ties.differences[task])}. To run it as it was '
            f'trained, pass --cfg-options model.like_main=[{",".join(ran_like_main)}], '
            'or add this line at the end of the config that has the OmniModel:\n'
            + like_main_line(ran_like_main)
        )
        runner = runner_calling(Runner.train)
        if runner is None or will_resume(runner):
            raise CheckpointError(message)
        log(message)  # a new run may well start from weights of another design
