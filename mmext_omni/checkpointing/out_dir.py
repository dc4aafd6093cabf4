"""Tries the folder for checkpoints, before training has cost anything."""

from __future__ import annotations

import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mmengine.dist import broadcast_object_list, get_rank, is_main_process

from ..errors import ConfigError
from ..ranks import failing_together


def check_writable(out_dir: str, is_local: bool, by_every_rank: bool) -> None:
    """Refuse now a folder in which the first save would fail. A collective."""
    if not is_local:
        if by_every_rank:
            raise ConfigError(
                f'a sharded checkpoint cannot go to {out_dir}. Give the hook an '
                'out_dir on a file system that all ranks share.'
            )
        return
    with ExitStack() as stack:
        trial = [None]
        with failing_together():
            if is_main_process():
                trial = [stack.enter_context(_trial_file(out_dir)).name]
        broadcast_object_list(trial)
        with failing_together():
            if by_every_rank and not Path(str(trial[0])).exists():
                raise ConfigError(
                    f'rank {get_rank()} does not see the {out_dir} of rank 0, in which '
                    'it would write its share. Use a file system that all ranks share.'
                )


def _trial_file(out_dir: str) -> Any:
    try:
        Path(out_dir).mkdir(parents=True, exist_ok=True)
        return tempfile.NamedTemporaryFile(dir=out_dir, prefix='.trial')
    except OSError as error:
        raise ConfigError(
            f"cannot write checkpoints to {out_dir} ({error}). Mend the hook's out_dir."
        ) from error
