"""Lines up text in columns, for a terminal."""

import unicodedata
from collections.abc import Sequence


def aligned(rows: Sequence[Sequence[str] | None]) -> str:
    """The first column to the left and the others to the right. None stands for a rule."""
    shown = [None if row is None else list(map(_printable, row)) for row in rows]
    widths = [max(map(_width, column)) for column in zip(*filter(None, shown), strict=True)]
    return "\n".join(_line(row or ["-" * width for width in widths], widths) for row in shown)


def _printable(text: str) -> str:
    """A newline or a terminal's escape code in a name is shown, not obeyed."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _width(text: str) -> int:
    wide = sum(unicodedata.east_asian_width(char) in "WF" for char in text)
    return len(text) + wide - sum(unicodedata.combining(char) > 0 for char in text)


def _line(cells: list[str], widths: list[int]) -> str:
    gaps = [" " * (width - _width(cell)) for cell, width in zip(cells, widths, strict=True)]
    return "  ".join([cells[0] + gaps[0], *map(str.__add__, gaps[1:], cells[1:])])
