"""The one evaluation routine, and the history of its results."""
