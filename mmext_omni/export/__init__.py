"""Writes one task of a run as a plain config and checkpoint, for ``omni-export``."""
