"""A model of several tasks, and the export of each as a plain one."""

from .fsdp import OmniFSDP
from .omni import OmniModel

__all__ = ['OmniFSDP', 'OmniModel']
