"""The schedule that a run will follow: recording it, exporting it and drawing it."""

from .dry_loop import DryLRLoop
from .record import preview_schedule
from .schedule import Schedule

__all__ = ['DryLRLoop', 'Schedule', 'preview_schedule']
