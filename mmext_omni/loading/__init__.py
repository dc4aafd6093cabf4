"""Turns a plan into batches, through pools of worker processes."""
