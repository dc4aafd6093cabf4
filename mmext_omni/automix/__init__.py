"""The plugin that finds the sources' weights: ``AutoMix`` compares their gradients."""

from .mix import AutoMix

__all__ = ['AutoMix']
