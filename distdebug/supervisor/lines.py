"""Turns one stream's bytes into finished lines, and the rows that are still being drawn."""

from __future__ import annotations

import codecs
import re

MAX_LINE_CHARACTERS = 1 << 20
_MAX_ROWS = 512
_CURSOR_UP = "\x1b[A"  # how tqdm gets back from a nested bar
_MOVES = re.compile(r"(\n|\r|\x1b\[A)")


class LineAssembler:
    """Owns one stream's unfinished rows, which `\\r` and cursor-up can redraw, as tqdm does."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._rows = [""]
        self._row = 0
        self._returned = False  # after \r, the next text replaces the row
        self._escape = ""

    @property
    def unfinished(self) -> list[str]:
        return [row for row in self._rows if row]

    def feed(self, data: bytes) -> list[str]:
        text = self._escape + self._decoder.decode(data)
        kept = next((n for n in (2, 1) if text.endswith(_CURSOR_UP[:n])), 0)
        text, self._escape = text[: len(text) - kept], text[len(text) - kept :]
        if (
            len(self._rows) == 1
            and not self._returned
            and "\r" not in text
            and _CURSOR_UP not in text
        ):
            *finished, self._rows[0] = (self._rows[0] + text).split("\n")
        else:
            finished = self._draw(text)
        if len(self._rows[self._row]) > MAX_LINE_CHARACTERS or len(self._rows) > _MAX_ROWS:
            finished += self._take_rows()
        return finished

    def finish(self) -> list[str]:
        self._rows[self._row] += self._escape + self._decoder.decode(b"", final=True)
        self._escape = ""
        return self._take_rows()

    def _draw(self, text: str) -> list[str]:
        finished: list[str] = []
        for piece in _MOVES.split(text):
            if piece == "\r":
                self._returned = True
            elif piece == _CURSOR_UP:
                if self._row == 0:
                    self._rows.insert(0, "")
                else:
                    self._row -= 1
            elif piece == "\n":
                if self._row + 1 < len(self._rows):
                    self._row += 1
                else:
                    finished += self._take_rows() or [""]
            elif piece:
                self._rows[self._row] = piece if self._returned else self._rows[self._row] + piece
                self._returned = False
        return finished

    def _take_rows(self) -> list[str]:
        rows = self.unfinished
        self._rows, self._row, self._returned = [""], 0, False
        return rows
