"""The hooks, one a file."""

from .checkpoint import OmniCheckpointHook
from .evaluate import OmniEvalHook

__all__ = ['OmniCheckpointHook', 'OmniEvalHook']
