"""Turns one stream's bytes into finished lines, and the rows that are still being drawn."""

from __future__ import annotations

import codecs
import re
from collections import deque
from itertools import filterfalse

from distdebug.model import cells

MAX_LINE_CHARACTERS = 1 << 20
_MAX_ROWS = 128  # how far back up a stream can go
_MAX_JUMP = 1000  # cells to the right
_KEPT_STYLES = 8
_HIDE_CURSOR, _SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"
_DRAWING = r"\r|\x1b\[[0-9]{0,4}[A-GK]|\x1b\[0?J|\x1b\[\?25[lh]"
_UNFINISHED_CODE = re.compile(r"\x1b(\[[0-9;:?]*)?\Z")
_LONGEST_CODE = 64


class LineAssembler:
    """Owns the rows in which one stream moves its cursor, as progress bars do.

    The cursor never leaves the stream's own rows, so no rank can draw over another's output.
    """

    def __init__(self, is_for_terminal: bool = False) -> None:
        """A file cannot take a line back, and gets no mix of a row's old and new text."""
        self._is_for_terminal = is_for_terminal
        self._drawing = re.compile(_DRAWING + (r"|\x08" if is_for_terminal else ""))
        self._pieces = re.compile(rf"(\n|{self._drawing.pattern})")
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._code = ""  # the start of an escape code, whose rest has not been read yet
        self._finished: list[str] = []
        self._reopened: list[str] = []
        self._begin()

    def _begin(self) -> None:
        self._above: deque[str] = deque(maxlen=_MAX_ROWS)  # the latest finished lines
        self._rows = [""]
        self._row = 0
        self._column: int | None = None  # None is the end of the row
        self._climbed = 0  # rows that the cursor has gone up since the last text
        self._height = 1  # of the picture that is being drawn
        self._hides_cursor = False

    @property
    def unfinished(self) -> list[str]:
        rows = self._rows if self._is_for_terminal else [row for row in self._rows if row]
        return list(rows) if any(rows) else []

    def feed(self, data: bytes) -> list[str]:
        """Return the lines that these bytes finish."""
        text = self._code + self._decoder.decode(data)
        begun = _UNFINISHED_CODE.search(text[-_LONGEST_CODE:])
        self._code = begun[0] if begun else ""
        text = text.removesuffix(self._code)
        is_plain = len(self._rows) == 1 and self._column is None and self._height == 1
        if is_plain and not self._drawing.search(text):
            *self._finished, self._rows[0] = (self._rows[0] + text).split("\n")
            self._above.extend(self._finished[-_MAX_ROWS:])
            self._climbed = 0
        else:
            for place, piece in enumerate(self._pieces.split(text)):
                if place % 2:
                    self._move(piece)
                elif piece:
                    self._write(piece)
        if sum(map(len, self._rows)) > MAX_LINE_CHARACTERS:
            self._finish_all()
        return self._take_finished()

    def take_reopened(self) -> list[str]:
        """Return the finished lines that the cursor has gone back to. They are rows once more."""
        reopened, self._reopened = self._reopened, []
        return reopened

    def settle(self) -> list[str]:
        """Finish the rows above the cursor, since the process has printed on its other stream."""
        if self._is_for_terminal and not self._hides_cursor:
            self._finish_rows(self._row)
        return self._take_finished()

    def finish(self) -> list[str]:
        self._rows[self._row] += self._code + self._decoder.decode(b"", final=True)
        self._code = ""
        self._finish_all()
        return self._take_finished()

    def _write(self, text: str) -> None:
        row, self._climbed = self._rows[self._row], 0
        if self._column is None:
            self._rows[self._row] = row + text
            return
        if self._column == 0 and not (row and self._is_for_terminal):
            self._rows[self._row], self._column = text, None
            return
        end = self._column + cells.width(text)
        before, rest = _cells_before(row, self._column), _cells_from(row, end)
        self._rows[self._row] = before + text + rest
        self._column = end if rest else None

    def _move(self, code: str) -> None:
        if code == "\n":
            self._next_row()
        elif code == "\r":
            if self._column != 0 and self._rows[self._row]:
                self._height = 1  # a new picture begins, and its climb will tell how tall it is
            self._column = 0
        elif code == "\b":
            self._column = max(self._at() - 1, 0)
        elif code in (_HIDE_CURSOR, _SHOW_CURSOR):
            self._hides_cursor = code == _HIDE_CURSOR
            if not self._hides_cursor:
                self._finish_rows(self._row)
        elif code[-1] in "JK":
            self._erase(code[-1], int(code[2:-1] or 0))
        else:
            self._jump(code[-1], int(code[2:-1] or 0) or 1)

    def _next_row(self) -> None:
        """A new row at the bottom ends a picture, unless the cursor is hidden to draw more."""
        self._row += 1
        if is_new := self._row == len(self._rows):
            self._rows.append("")
        self._column = 0 if self._rows[self._row] else None
        if self._hides_cursor:
            self._finish_rows(self._row + 1 - self._height)
        elif is_new:
            self._finish_rows(self._row)
            self._height = 1

    def _jump(self, direction: str, count: int) -> None:
        column = self._at()
        if direction in "AF":
            self._climb(count)
        elif direction in "BE":
            self._row = min(self._row + count, len(self._rows) - 1)
        columns = {"C": column + min(count, _MAX_JUMP), "D": column - count, "E": 0, "F": 0}
        columns["G"] = min(count, _MAX_JUMP) - 1
        self._column = min(max(columns.get(direction, column), 0), MAX_LINE_CHARACTERS)

    def _climb(self, count: int) -> None:
        while count > self._row and self._above and len(self._rows) < _MAX_ROWS:
            line = self._above.pop()
            if self._is_for_terminal:
                self._reopened.append(line)
            self._rows.insert(0, line if self._is_for_terminal else "")
            self._row += 1
        count = min(count, self._row)
        self._row -= count
        self._climbed += count
        self._height = self._climbed + 1

    def _erase(self, kind: str, part: int) -> None:
        """`kind` is K for the row, or J for the rows below too. `part` is the code's number."""
        row, column = self._rows[self._row], self._column
        if part == 0 and column is not None:
            self._rows[self._row] = cells.split(row, column)[0] if column else ""
        elif part in (1, 2):
            self._column = column = self._at()
            rest = _cells_from(row, column + 1) if part == 1 else ""
            self._rows[self._row] = rest and " " * (column + 1) + rest
        if kind == "J":
            self._rows[self._row + 1 :] = [""] * (len(self._rows) - self._row - 1)

    def _at(self) -> int:
        return cells.width(self._rows[self._row]) if self._column is None else self._column

    def _finish_rows(self, count: int) -> None:
        """Finish the top rows. A picture's unused rows would only clutter a file."""
        if count <= 0:
            return
        rows, self._rows, self._row = self._rows[:count], self._rows[count:], self._row - count
        self._above.extend(rows)
        self._finished += rows if self._is_for_terminal else [row for row in rows if row] or [""]

    def _finish_all(self) -> None:
        if len(self._rows) > 1 or self._column is not None:  # a bar may have been rubbed out
            self._rows[self._row :] = filterfalse(cells.is_blank, self._rows[self._row :])
        if any(self._rows):
            self._finish_rows(len(self._rows))
        self._begin()

    def _take_finished(self) -> list[str]:
        finished, self._finished = self._finished, []
        return finished


def _cells_before(row: str, column: int) -> str:
    before = cells.split(row, column)[0] if column else ""
    return before + " " * (column - cells.width(before))


def _cells_from(row: str, column: int) -> str:
    """Return the rest of a row, in the colour that it had."""
    before, rest = cells.split(row, column)
    return rest and "".join(cells.STYLE.findall(before)[-_KEPT_STYLES:]) + rest
