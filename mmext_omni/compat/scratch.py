"""Lets a Runner come and go. mmengine keeps its logger and more, globally, for ever."""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from mmengine.logging import MessageHub, MMLogger
from mmengine.registry import DefaultScope
from mmengine.visualization import Visualizer


@contextmanager
def scratch_globals() -> Iterator[None]:
    """Log only errors inside, and then forget the global instances made there."""
    managers = MMLogger, MessageHub, DefaultScope, Visualizer
    before = [set(manager._instance_dict) for manager in managers]
    name = f'scratch_{uuid.uuid4().hex}'
    MMLogger.get_instance(name, log_level='ERROR')
    DefaultScope.get_instance(name, scope_name='mmengine')
    try:
        yield
    finally:
        for manager, names in zip(managers, before):
            for new in set(manager._instance_dict) - names:
                for handler in getattr(manager._instance_dict.pop(new), 'handlers', ()):
                    handler.close()
