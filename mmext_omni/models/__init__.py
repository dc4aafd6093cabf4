"""What wraps or joins the user's models: several tasks, sharding, and probes."""

from .fsdp import OmniFSDP
from .omni import OmniModel

__all__ = ['OmniFSDP', 'OmniModel']
