"""Measures and cuts a row of text by the cells that it takes on a terminal."""

from __future__ import annotations

import functools
import re
import unicodedata

STYLE = re.compile(r"\x1b\[[0-9;:]*m")
CODE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)")
_CODE_OR_CHARACTER = re.compile(rf"({CODE.pattern})|.", re.DOTALL)
# Latin letters, and the lines and blocks that bars are drawn with, need no look-up.
_MAY_NOT_TAKE_ONE_CELL = re.compile("[^\x00-\xac\xae-\u02ff\u2500-\u25fc]")
_SHORT_TEXT = 8192
_TAB_CELLS = 8


def width(text: str) -> int:
    """Escape codes take no cell, and a tab counts as one."""
    text = CODE.sub("", text) if "\x1b" in text else text
    others = () if text.isascii() else _MAY_NOT_TAKE_ONE_CELL.findall(text)
    return len(text) - len(others) + sum(map(_width_of, others))


def is_blank(text: str) -> bool:
    return not CODE.sub("", text).strip()


def split(text: str, cells: int) -> tuple[str, str]:
    """Cut the text before the first character that lies beyond so many cells."""
    if "\x1b" not in text and not _MAY_NOT_TAKE_ONE_CELL.search(text, 0, cells + 1):
        return text[:cells], text[cells:]
    if len(text) <= _SHORT_TEXT and width(text) <= cells:
        return text, ""
    for found in _CODE_OR_CHARACTER.finditer(text):
        if not found[1] and (taken := _width_of(found[0])):
            if cells <= 0:
                return text[: found.start()], text[found.start() :]
            cells -= taken
    return text, ""


def height(text: str, columns: int) -> int:
    """Return how many rows a line takes on a terminal that wraps it."""
    rows, column = 1, 0
    for character in CODE.sub("", text):
        if character == "\t":
            column = min(column + _TAB_CELLS - column % _TAB_CELLS, max(column, columns - 1))
        elif (column := column + _width_of(character)) > columns:
            rows, column = rows + 1, _width_of(character)
    return rows


@functools.lru_cache(maxsize=4096)
def _width_of(character: str) -> int:
    if unicodedata.category(character) in ("Mn", "Me", "Cf"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in ("W", "F") else 1
