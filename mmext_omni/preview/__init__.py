"""The schedule that a run will follow: recording it, exporting it and drawing it."""

from .record import preview_schedule
from .schedule import Schedule

__all__ = ['Schedule', 'preview_schedule']
