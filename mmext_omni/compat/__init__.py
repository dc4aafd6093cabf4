"""Other projects' private names and version differences, each with its reason."""
