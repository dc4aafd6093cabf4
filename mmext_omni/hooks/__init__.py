"""The hooks, one a file."""

from .checkpoint import OmniCheckpointHook

__all__ = ['OmniCheckpointHook']
