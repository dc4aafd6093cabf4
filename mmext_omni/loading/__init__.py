"""From sources and a mix to batches: the plan, the pool and the loaders."""
