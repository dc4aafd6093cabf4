"""The parts of mmengine's visualizer that have no public handle."""

from __future__ import annotations

from mmengine.visualization import BaseVisBackend, LocalVisBackend, Visualizer

from ..settings import Settings


def backends_of(visualizer: Visualizer) -> list[BaseVisBackend]:
    """Where it sends scalars and pictures."""
    return list(visualizer._vis_backends.values())


def write_without_step(backend: LocalVisBackend, line: Settings) -> None:
    """Add a line to ``scalars.json``. ``add_scalars`` would give it a ``step``."""
    backend.experiment._dump(line, backend._scalar_save_file, 'json')
