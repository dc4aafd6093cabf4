"""Reads the attributes of EasyCV's datasets, so that a ported dataset works."""


def is_split_by_rank(dataset: object) -> bool:
    """Return whether a dataset says that each rank has loaded only its own part."""
    return getattr(dataset, 'split_huge_listfile_byrank', False)
