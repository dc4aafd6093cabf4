"""``omni-check``: what a run will train on, and what one of its iterations did.

``overview.py`` and ``replay.py`` each fill a ``Page``. Both start the run as training
does (``start.py``), and take over just before its first iteration.
"""
