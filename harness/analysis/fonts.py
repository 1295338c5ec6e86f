"""Fonts for names in scripts that matplotlib's own lacks, such as Chinese and Japanese."""

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

DEFAULT = "DejaVu Sans"


def families_for(text: str) -> tuple[list[str], set[str]]:
    """The installed families that it takes to draw `text`, and the characters that none of them has."""
    families, missing = [DEFAULT], _lacks(font_manager.findfont(DEFAULT), set(text))
    for path in sorted(font_manager.findSystemFonts()) if missing else []:
        try:
            left, font = _lacks(path, missing), FT2Font(path)
            if left != missing and font.scalable and "lastresort" not in font.family_name.lower().replace(" ", ""):
                font_manager.fontManager.addfont(path)  # which matplotlib's cache may be too old to know
                families, missing = [*families, font.family_name], left
        except (OSError, RuntimeError):  # a font that cannot be read, or that is only bitmaps
            continue
        if not missing:
            break
    return families, missing


def _lacks(path: str, characters: set[str]) -> set[str]:
    font = FT2Font(path)
    return {character for character in characters if not font.get_char_index(ord(character))}
