"""The plugin for large models: ``OmniFSDP`` divides a model among the ranks."""

from .wrapper import OmniFSDP

__all__ = ['OmniFSDP']
