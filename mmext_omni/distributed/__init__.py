"""Lets ranks agree, through collectives or through the process group's store."""
