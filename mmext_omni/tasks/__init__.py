"""The plugin for several tasks: ``OmniModel`` hands each batch to its task's model."""

from .model import OmniModel

__all__ = ['OmniModel']
