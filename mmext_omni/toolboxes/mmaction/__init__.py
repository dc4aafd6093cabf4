"""The tables of mmaction2's datasets, metrics and heads."""
