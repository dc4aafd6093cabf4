"""What a checkpoint holds, how it is written, and how a run comes back from it."""
