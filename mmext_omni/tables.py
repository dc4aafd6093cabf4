"""Turns a table of rich's into text for a log."""

from __future__ import annotations

from rich.console import Console
from rich.table import Table


def table_as_text(table: Table) -> str:
    """In plain text, at whatever width it needs."""
    console = Console(width=10_000, color_system=None, force_jupyter=False)
    with console.capture() as captured:
        console.print(table)
    return '\n'.join(map(str.rstrip, captured.get().splitlines()))
