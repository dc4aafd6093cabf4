"""The training history: what each iteration of a job trained on, and with what loss.

Each rank writes a file of JSON lines into the job's log folder. The first line is a
``Header``, and each further line a ``Stretch`` of iterations. Iterations count from 1,
as in the log.
"""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..utils.errors import CheckpointError

HISTORY_VERSION = 1
#: The name of the loss of a batch that joins several sources.
JOINT = '(all sources)'


@dataclass(frozen=True)
class Header:
    """What holds for a whole job.

    Args:
        start: The iterations that were done before it.
        seed, ranks: The run's seed, and its world size.
        config: The config's file, if it had one.
        folder: The current folder, from which the config's paths lead.
        combine: As in ``JointMix``; ``None`` if each batch is a step.
        pass_lengths: The batches in a pass of each source; ``None`` for a stream.
        presharded: The sources of which each rank holds another part.
    """

    start: int
    seed: int
    ranks: int
    config: str | None
    folder: str
    combine: str | None
    pass_lengths: Mapping[str, int | None]
    presharded: list[str]
    version: int = HISTORY_VERSION


class Losses(NamedTuple):
    """A source's losses in a stretch. ``None`` stands for one that is not finite."""

    mean: float | None
    highest: float | None
    highest_at: int


@dataclass
class Stretch:
    """Consecutive iterations of one epoch. Other ranks than 0 keep only the losses.

    Args:
        first: The first iteration.
        last: The last that was finished.
        epoch: The epochs that were done before it.
        losses: By source.
        draws: For each iteration that was begun, and each of its batches: the source's
            place in ``Header.pass_lengths``, and the batch's number in that source.
        marks: For the iterations in which a source first occurs, ``mark_of`` each step.
        samples, rates: At ``last``, each source's samples and the learning rates.
        is_saved: Whether a checkpoint was begun at ``last``.
    """

    first: int
    last: int
    epoch: int
    losses: dict[str, Losses] = field(default_factory=dict)
    draws: list[list[tuple[int, int]]] = field(default_factory=list)
    marks: dict[int, list[tuple[int, int]]] = field(default_factory=dict)
    samples: dict[str, int] = field(default_factory=dict)
    rates: dict[str, float] = field(default_factory=dict)
    is_saved: bool = False


def as_line(record: Header | Stretch) -> str:
    """Return a line of a history file."""
    is_stretch = isinstance(record, Stretch)
    fields = {k: v for k, v in vars(record).items() if not is_stretch or v or v == 0}
    return json.dumps(fields, separators=(',', ':')) + '\n'


def history_file(folder: Path, rank: int) -> Path:
    """Return the file of one rank in a job's log folder."""
    return folder / (
        f'train_history.rank{rank}.jsonl' if rank else 'train_history.jsonl'
    )


def replay_command(folder: Path, config: str | None, iteration: int) -> str:
    """Return the command that draws an iteration of the job in the log ``folder``."""
    dump = folder / 'vis_data' / 'config.py'  # which has the job's --cfg-options too
    words = dump if dump.is_file() else config or 'CONFIG', '--work-dir', folder
    return shlex.join(['omni-check', *map(str, words), '--iter', str(iteration)])


class TrainHistory:
    """Reads the history in a job's log folder, a line at a time.

    Attributes:
        broken_lines: The places of the lines that could not be read, as after a kill.
    """

    def __init__(self, folder: Path, header: Header) -> None:
        self.folder, self.header = folder, header
        self.broken_lines: set[tuple[int, int]] = set()

    @classmethod
    def find(cls, folder: Path) -> TrainHistory | None:
        """Return a job's history; ``None`` for a stock loop, or an earlier release."""
        fields = next(_records(history_file(folder, 0)), None)
        if not fields or 'version' not in fields:
            return None
        if fields['version'] > HISTORY_VERSION:
            raise CheckpointError(f'{folder} is from a later mmext_omni. Upgrade it.')
        return cls(folder, Header(**fields))

    @property
    def ranks(self) -> list[int]:
        """The ranks whose files are here. Those of other machines may not be."""
        names = (file.name for file in self.folder.glob('train_history.rank*.jsonl'))
        found = (re.fullmatch(r'train_history\.rank(\d+)\.jsonl', n) for n in names)
        return [0, *sorted(int(match[1]) for match in found if match)]

    def stretches(self, rank: int = 0) -> Iterator[Stretch]:
        """Yield the stretches of one rank."""
        for number, fields in enumerate(_records(history_file(self.folder, rank))):
            if fields is None:
                self.broken_lines.add((rank, number))
            elif number:
                stretch = Stretch(**fields)
                stretch.losses = {n: Losses(*v) for n, v in stretch.losses.items()}
                stretch.marks = {int(at): v for at, v in stretch.marks.items()}
                yield stretch


def _records(path: Path) -> Iterator[dict[str, Any] | None]:
    if not path.is_file():
        return
    with path.open(encoding='utf-8-sig', errors='replace') as file:
        for line in filter(str.strip, file):
            try:
                yield json.loads(line)
            except json.JSONDecodeError:
                yield None
