"""The tables of mmdet's datasets, metrics and heads."""
