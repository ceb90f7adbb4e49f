"""Collects pasted text before the line editor sees it, and refuses what is over the limit."""

from __future__ import annotations

import re
from collections.abc import Callable

from distdebug.host.keyboard import MAX_LINE_BYTES
from distdebug.model.writing import encoded

START, END = "\x1b[200~", "\x1b[201~"  # a terminal puts these around a paste
CONTROL_C = "\x03"
_MARKS = re.compile(r"(\x1b\[20[01]~|[\r\n\x03])")
_UNFINISHED_MARK = re.compile(r"\x1b(\[(2(0[01]?)?)?)?\Z")
_FASTER_THAN_TYPING = 256  # characters in one read


class Pastes:
    """Owns the text of a paste until it ends, so that the editor draws it once or not at all.

    A terminal need not mark a paste. Text that comes faster than anyone types counts as one too.
    """

    def __init__(self, refuse: Callable[[], None]) -> None:
        self._refuse = refuse
        self._held: list[str] = []
        self._mark = ""  # the start of a mark, whose rest has not been read yet
        self._line_bytes = 0
        self._is_marked = False

    def feed(self, text: str) -> str:
        """Take what the terminal has sent, and return the keys for the editor."""
        text = self._mark + text
        begun = _UNFINISHED_MARK.search(text)
        self._mark = begun[0] if begun else ""
        return "".join(map(self._take, filter(None, _MARKS.split(text.removesuffix(self._mark)))))

    def pause(self) -> str:
        """Return the keys that were held back, now that nothing has come for a while."""
        if self._is_marked or self._line_bytes > MAX_LINE_BYTES:
            return ""
        mark, self._mark = self._mark, ""
        return self._release() + mark

    def _take(self, piece: str) -> str:
        if piece == START:
            self._is_marked = True
            return ""
        ends_line = piece in ("\r", "\n", CONTROL_C) and not self._is_marked
        if self._line_bytes > MAX_LINE_BYTES:
            if not (ends_line or piece in (END, CONTROL_C)):
                return ""
            self._line_bytes, self._is_marked = 0, False
            return CONTROL_C  # this drops the part of the line that the editor has
        if piece == END:
            self._is_marked = False
            return self._release()
        if ends_line:
            self._line_bytes = 0
            return self._release() + piece
        self._line_bytes += len(encoded(piece))
        if self._line_bytes > MAX_LINE_BYTES:
            self._held.clear()
            self._refuse()
        elif self._is_marked or self._held or len(piece) >= _FASTER_THAN_TYPING:
            self._held.append(piece)
        else:
            return piece
        return ""

    def _release(self) -> str:
        text, self._held = "".join(self._held), []
        return text and START + text + END
