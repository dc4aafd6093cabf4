"""The command line: train, test and vis_lr."""
