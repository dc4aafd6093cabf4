"""What a check has found, and its form as a page and as a summary."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np
from PIL import Image

from ..utils.files import replacing

#: The longer side of a picture on the page, in pixels.
_SIDE = 640
_MOST_IN_SUMMARY = 8


class Picture(NamedTuple):
    """An image as a data URL, or ``None`` if there is only the ``caption``."""

    url: str | None
    caption: Sequence[str]


class Gallery(NamedTuple):
    """Pictures under a title."""

    title: str
    pictures: Sequence[Picture]
    notes: Sequence[str] = ()


class Cell(NamedTuple):
    """A table's cell. ``kind`` is ``'faint'`` or ``'odd'``, if it is to look so."""

    text: str
    kind: str = ''


class Table(NamedTuple):
    """Rows, each of which begins with its name. ``is_text`` aligns them to the left."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[Cell | str]]
    notes: Sequence[str] = ()
    is_text: bool = False


@dataclass
class Section:
    """A part of the page, with what it shows in this order."""

    title: str
    notes: list[str] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    plots: list[Picture] = field(default_factory=list)
    galleries: list[Gallery] = field(default_factory=list)


@dataclass
class Page:
    """The result of a check.

    Args:
        title: What was checked.
        problems: What training would refuse, or fail on.
        warnings: What training would accept, but is likely a mistake.
        notes: What was only sampled, changed or left out.
    """

    title: str
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)

    def section(self, title: str) -> Section:
        """Add an empty section, and return it."""
        self.sections.append(Section(title))
        return self.sections[-1]

    def write(self, path: Path) -> None:
        """Write the page as one HTML file that loads nothing else."""
        templates = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__, '.'),
            autoescape=True,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        # A file's name may hold bytes that are no UTF-8.
        with (
            replacing(path) as draft,
            draft.open('w', encoding='utf-8', errors='backslashreplace') as file,
        ):
            file.writelines(templates.get_template('page.html').generate(page=self))

    def summary(self) -> str:
        """Return every problem, and the first warnings and notes, for a terminal."""
        lines = [f'problem: {problem}' for problem in self.problems]
        for kind, texts in dict(warning=self.warnings, note=self.notes).items():
            lines += [f'{kind}: {text}' for text in texts[:_MOST_IN_SUMMARY]]
            if (more := len(texts) - _MOST_IN_SUMMARY) > 0:
                lines.append(f'{kind}: the page has {more:,} more.')
        counts = f'{len(self.problems)} problem(s), {len(self.warnings)} warning(s)'
        return '\n'.join([*lines, f'{self.title}: {counts}.'])


def as_url(pixels: np.ndarray) -> str:
    """Return an RGB image as a data URL, scaled down if it is large."""
    image, file = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((_SIDE, _SIDE))
    image.save(file, 'jpeg', quality=85)
    return data_url('image/jpeg', file.getvalue())


def data_url(kind: str, content: bytes) -> str:
    """Return a URL that holds a file of this media type."""
    return f'data:{kind};base64,{base64.b64encode(content).decode()}'
