"""The tables of mmpose's datasets, metrics and heads."""
