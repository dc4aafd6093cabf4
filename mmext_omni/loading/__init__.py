"""From a plan to batches."""
