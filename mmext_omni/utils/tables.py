"""Turns tables into text, for a log or for a CSV file."""

from __future__ import annotations

from rich.console import Console
from rich.table import Table


def as_csv_text(text: str) -> str:
    """Return a CSV cell that a spreadsheet shows as ``text``, and does not compute.

    >>> as_csv_text('=A1'), as_csv_text('car')
    ("'=A1", 'car')
    """
    return f"'{text}" if text.startswith(('=', '+', '-', '@', '\t', '\r')) else text


def table_as_text(table: Table) -> str:
    """Render ``table`` as plain text, at whatever width it needs."""
    console = Console(width=10_000, color_system=None, force_jupyter=False)
    with console.capture() as captured:
        console.print(table)
    return '\n'.join(map(str.rstrip, captured.get().splitlines()))
