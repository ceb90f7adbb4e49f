"""Lays out many writers' lines so that they never mix: for a terminal, or for a file or pipe."""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from distdebug.model import cells
from distdebug.model.process_id import ProcessId

Author = ProcessId | str  # a process of the job, or one of the two labels below
Source = tuple[Author, int]  # the number is the stream
Write = Callable[[int, str], None]

OURS = "distdebug: "
ANSWER = ""  # the prompt's lines have no label
_COLOURS = (36, 32, 33, 35, 34, 96, 92, 93, 95, 94)
_PARENTS_COLOUR = 95
_REMEMBERED_LINES = 256
_CONTROL = re.compile(
    rf"(?P<style>{cells.STYLE.pattern})|(?P<byte>[\udc80-\udcff])"
    rf"|{cells.CODE.pattern}|[\x00-\x08\x0a-\x1f\x7f-\x9f]"
)


def _colour_of(process: ProcessId) -> int:
    return _PARENTS_COLOUR if process.rank is None else _COLOURS[process.rank % len(_COLOURS)]


def label(author: Author) -> str:
    return author if isinstance(author, str) else f"[{author.label}] "


@dataclass
class _Partial:
    text: str = ""
    shown: str = ""
    ticks: int = 0


class PlainLayout:
    """Owns the unfinished lines of a file or pipe. Nothing can be redrawn, so they wait a while."""

    def __init__(self, write: Write) -> None:
        self._write = write
        self._partials: dict[Source, _Partial] = {}
        self._open: Source | None = None

    def show(self, source: Source, lines: list[str], unfinished: list[str]) -> None:
        prefix = label(source[0])
        if lines:
            shown = self._partials.pop(source, _Partial()).shown
            if shown and self._open == source and lines[0].startswith(shown):
                self._open = None
                self._write(source[1], lines[0][len(shown) :] + "\n")
                lines = lines[1:]
            elif shown and lines[0] == shown:
                lines = lines[1:]
        if lines:
            self.close_line()
            self._write(source[1], prefix + f"\n{prefix}".join(lines) + "\n")
        if unfinished:
            self._partials.setdefault(source, _Partial()).text = " ".join(filter(None, unfinished))

    def tick(self, patience: int) -> None:
        """Show the unfinished lines that have been held for more than `patience` ticks."""
        for source, partial in self._partials.items():
            partial.ticks += partial.text != partial.shown
            if partial.ticks <= patience:
                continue
            grew = bool(partial.shown) and partial.text.startswith(partial.shown)
            text = partial.text[len(partial.shown) :] if grew else partial.text
            if not (grew and self._open == source):
                self.close_line()
                text = label(source[0]) + text
            self._write(source[1], text)
            self._open, partial.shown, partial.ticks = source, partial.text, 0

    def close_line(self) -> None:
        if self._open is not None:
            self._write(self._open[1], "\n")
            self._open = None


class TerminalLayout:
    """Owns a terminal's bottom rows: one per unfinished line, below the lines that scroll."""

    def __init__(self, write: Write, colour: bool, size: Callable[[], os.terminal_size]) -> None:
        self._write = write
        self._colour = colour
        self._size = size
        self._live: dict[Source, list[str]] = {}
        self._drawn = 0
        # The lines that are known to stand right above the live rows.
        self._scrolled: deque[tuple[Source, str]] = deque(maxlen=_REMEMBERED_LINES)
        self.hides_unfinished = False  # while the prompt has the bottom row

    def show(
        self, source: Source, lines: list[str], unfinished: list[str], reopened: Sequence[str] = ()
    ) -> None:
        if unfinished:
            self._live[source] = unfinished
        else:
            self._live.pop(source, None)
        size = self._size()
        new = [(source, line) for line in lines]
        climb = max(self._drawn - 1, 0)
        for line in reopened:
            climb += self._take_back((source, line), new, size.lines - 1 - climb, size.columns)
        text = f"\x1b[{climb}A" if climb else ""
        text += "\r\x1b[J" if climb or self._drawn else ""
        text += "".join(self._render(*line) + "\n" for line in new)
        self._scrolled.extend(new)
        if self.hides_unfinished:  # the prompt's own line will come between
            self._scrolled.clear()
        rows = [] if self.hides_unfinished else self._live_rows(size)
        if rows:  # turn wrapping off, so that the count of rows to erase is right
            text += "\x1b[?7l" + "\n".join(rows) + "\x1b[?7h"
        self._drawn = len(rows)
        self._write(source[1], text)

    def _take_back(
        self, line: tuple[Source, str], new: list[tuple[Source, str]], reach: int, columns: int
    ) -> int:
        """Remove a finished line, and return how many more rows must be erased for that.

        The lines below it are moved to `new`, to be written again. A line that has scrolled off
        the terminal stays.
        """
        erased = 0
        if line not in new and line in self._scrolled:
            below = []
            for other in reversed(self._scrolled):
                erased += cells.height(self._render(*other), columns)
                below.append(other)
                if erased > reach:
                    return 0
                if other == line:
                    break
            new[:0] = reversed([self._scrolled.pop() for _ in below])
        if line in new:
            del new[-1 - new[::-1].index(line)]
        return erased

    def _live_rows(self, size: os.terminal_size) -> list[str]:
        shown = []
        for source, rows in self._live.items():
            rows = [cells.split(row, size.columns)[0] for row in rows]
            # With tqdm's position=rank, each bar has blank rows above it.
            if used := [place for place, row in enumerate(rows) if not cells.is_blank(row)]:
                shown += [self._render(source, row) for row in rows[used[0] : used[-1] + 1]]
        return shown[: max(1, size.lines - 1)]

    def forget_rows(self, author: Author) -> None:
        """Stop redrawing unfinished rows, since the terminal has echoed something after them."""
        self._live = {source: rows for source, rows in self._live.items() if source[0] != author}
        self._drawn = 0
        self._scrolled.clear()

    def tick(self, patience: int) -> None:
        """Do nothing: a terminal shows unfinished lines at once."""

    def close_line(self) -> None:
        """Do nothing: an unfinished row is finished when its stream ends."""

    def _render(self, source: Source, line: str) -> str:
        text = _CONTROL.sub(self._replace_control, line)
        if not self._colour or source[0] == ANSWER:
            return label(source[0]) + text
        style = 1 if isinstance(source[0], str) else _colour_of(source[0])
        reset = "\x1b[0m" if "\x1b" in text else ""
        return f"\x1b[{style}m{label(source[0])[:-1]}\x1b[0m {text}{reset}"

    def _replace_control(self, match: re.Match[str]) -> str:
        """Keep a rank's colours, and drop codes that could overwrite other ranks' lines."""
        if match["byte"]:
            return f"\\x{ord(match['byte']) - 0xDC00:02x}"
        return match["style"] if match["style"] and self._colour else ""
