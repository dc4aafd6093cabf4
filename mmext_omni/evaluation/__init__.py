"""Scores a model on evaluation sets, and keeps the history of the results."""
