"""Small helpers that know nothing of sources, plans or checkpoints."""
