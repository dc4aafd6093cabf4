"""The parts of mmengine's visualizer that have no public handle."""

from __future__ import annotations

import os

from mmengine.fileio import dump
from mmengine.visualization import BaseVisBackend, LocalVisBackend, Visualizer

from ..settings import Settings


def backends_of(visualizer: Visualizer) -> list[BaseVisBackend]:
    """Where it sends scalars and pictures."""
    return list(visualizer._vis_backends.values())


def write_line(
    backend: LocalVisBackend, line: Settings, file_path: str | None = None, **_: object
) -> None:
    """Add ``line``, as it is, to ``scalars.json`` and to the file beside it, if any.

    ``add_scalars`` would give it a ``step``, copy it, and encode it in Python for each
    file, which with many sources takes longer than the iterations between two lines.
    """
    text, ready = dump(line, file_format='json') + '\n', backend.experiment
    beside = [os.path.join(ready._save_dir, file_path)] if file_path else []
    for path in (*beside, ready._scalar_save_file):
        with open(path, 'a') as file:
            file.write(text)
