"""Finds installed fonts for the characters that matplotlib's own lack."""

from __future__ import annotations

from contextlib import suppress

from matplotlib import font_manager, rcParams


def families_for(text: str) -> list[str]:
    """The font families in effect, and after them any that ``text`` needs."""
    families = list(rcParams['font.family'])
    usual = font_manager.findfont(font_manager.FontProperties())
    lacking = _lacking(set(text) - set('\n\t'), usual)
    # Not from matplotlib's cache, which never learns of a font installed later.
    for path in sorted(font_manager.findSystemFonts()) if lacking else ():
        with suppress(OSError, RuntimeError):  # a kind of font that it cannot use
            if (left := _lacking(lacking, path)) != lacking:
                font_manager.fontManager.addfont(path)
                families.append(font_manager.get_font(path).family_name)
                lacking = left
    return families


def _lacking(characters: set[str], path: str) -> set[str]:
    font = font_manager.get_font(path)
    return {one for one in characters if not font.get_char_index(ord(one))}
