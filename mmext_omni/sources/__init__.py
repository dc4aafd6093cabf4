"""From a dataloader dict, or a ready loader, to a ``Source``."""
