"""The tables of mmsegmentation's datasets, metrics and heads."""
