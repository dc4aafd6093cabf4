"""Reads ``train_cfg``, dataloader dicts and ready loaders, and builds sources."""
