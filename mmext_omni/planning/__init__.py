"""Turns sources and a mix into the plan. It loads no data, and starts no process."""
