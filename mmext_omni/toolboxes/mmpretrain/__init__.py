"""The tables of mmpretrain's datasets, metrics and heads."""
