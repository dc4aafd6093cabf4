"""What wraps or joins the user's models: several tasks, sharding, and probes."""

from .omni import OmniModel
from .sharding.wrapper import OmniFSDP

__all__ = ['OmniFSDP', 'OmniModel']
