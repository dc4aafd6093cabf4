"""What the toolboxes have in common, and the types of the rows of their tables."""
