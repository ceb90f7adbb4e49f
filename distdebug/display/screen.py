"""Everything that the user reads: the ranks' labelled lines, and our own."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Callable, Sequence

from distdebug.display.layouts import ANSWER, OURS, Author, PlainLayout, TerminalLayout, Write
from distdebug.display.writer import Writer
from distdebug.model.cells import STYLE
from distdebug.model.printable import printable
from distdebug.model.streams import STDERR, STDIN, STDOUT

_TICK_SECONDS = 0.5
_PATIENCE_TICKS = 3


class Screen:
    """Owns standard output and error, and the copy of them that an editor's console gets."""

    def __init__(
        self,
        on_pressure: Callable[[bool], None],
        on_error: Callable[[OSError], None],
        mirror_only: bool,
    ) -> None:
        def note_pressure(is_full: bool) -> None:
            self._is_full, self._was_full = is_full, True
            on_pressure(is_full)

        self._is_full = self._was_full = False
        self._writer = Writer(note_pressure, on_error)
        self._layouts = {stream: self._layout_for(stream) for stream in (STDOUT, STDERR)}
        if os.path.sameopenfile(STDOUT, STDERR):
            self._layouts[STDOUT] = self._layouts[STDERR]
        if mirror_only:  # an editor need not read an adapter's stderr, and a full pipe blocks
            self._layouts = dict.fromkeys(self._layouts, PlainLayout(lambda stream, text: None))
        self._mirror: PlainLayout | None = None
        self._mirrors_ranks = False
        self._line_editor_write: Callable[[str], None] | None = None
        self.answer_stream = STDOUT
        self.answers_in_colour = False
        self.before_answer: Callable[[], None] = lambda: None
        self._tick()

    def mirror(self, write: Write | None, with_ranks: bool = False) -> None:
        """Copy our lines, and the ranks' if asked, to an editor's console."""
        self._mirror = PlainLayout(write) if write else None
        self._mirrors_ranks = with_ranks

    @property
    def redrawn_streams(self) -> set[int]:
        """The streams that go to a terminal, on which rows can be drawn again."""
        return {s for s, layout in self._layouts.items() if isinstance(layout, TerminalLayout)}

    def show(
        self,
        author: Author,
        stream: int,
        lines: list[str],
        unfinished: list[str],
        reopened: Sequence[str] = (),
    ) -> None:
        """`reopened` are lines, earlier ones or these, that have become unfinished again."""
        layout = self._layouts[stream]
        if isinstance(layout, TerminalLayout):
            layout.show((author, stream), lines, unfinished, reopened)
        else:
            layout.show((author, stream), lines, unfinished)
        if self._mirror and self._mirrors_ranks:
            self._mirror.show((author, stream), lines, unfinished)

    def say(self, text: str, author: Author = OURS, mirrored: bool = True) -> None:
        """Print a line of our own, or with an author, a part of a report that quotes a rank."""
        self.show_unfinished()
        lines = text.splitlines()
        if author == OURS:  # it may quote a path, or an exception's coloured message
            lines = [printable(STYLE.sub("", line).expandtabs()) for line in lines]
        for layout in (self._layouts[STDERR], self._mirror if mirrored else None):
            if layout:
                layout.show((author, STDERR), lines, [])

    def answer_on_terminal(self, is_wanted: bool) -> None:
        """Send the prompt's lines to the terminal, even if the job's output is redirected."""
        if not is_wanted or os.isatty(self.answer_stream):
            self.answers_in_colour = (
                is_wanted and self._is_styled(self.answer_stream) and _has_colour()
            )
            return
        try:
            stream = (
                STDERR
                if os.isatty(STDERR)
                else os.open(os.ttyname(STDIN), os.O_WRONLY | os.O_NOCTTY)
            )
        except OSError:  # another user's terminal, as after su
            stream = STDIN
        self.answer_stream = stream
        self._layouts.setdefault(stream, self._layout_for(stream))
        self.answer_on_terminal(True)

    def answer(self, lines: list[str]) -> None:
        self.before_answer()
        self._layouts[self.answer_stream].show((ANSWER, self.answer_stream), lines, [])

    def ask(self, prompt: str) -> None:
        """Print the prompt, on a terminal that cannot edit a line."""
        self._layouts[self.answer_stream].close_line()
        self._writer.write(self.answer_stream, prompt)

    async def lend(self, write: Callable[[str], None]) -> None:
        """Send the terminal's text through a line editor's `write`, until `take_back`."""
        self.before_answer()
        self._hide_unfinished(True)
        with contextlib.suppress(asyncio.TimeoutError):  # a pipe's reader may have stalled
            await asyncio.wait_for(self._writer.idle.wait(), _TICK_SECONDS)
        self._line_editor_write = write

    def take_back(self) -> None:
        self._line_editor_write = None
        self._hide_unfinished(False)

    def note_echo(self, reader: Author = OURS) -> bool:
        """Note that the terminal has echoed a line that a rank was reading, or else Ctrl-C.

        Returns whether the rank's unfinished line is on that terminal.
        """
        for layout in self._terminal_layouts():
            layout.forget_rows(reader)
        if reader == OURS:
            self._write(self.answer_stream, "\n")
        return isinstance(self._layouts[STDOUT], TerminalLayout)

    def _terminal_layouts(self) -> dict[TerminalLayout, int]:
        return {found: s for s, found in self._layouts.items() if isinstance(found, TerminalLayout)}

    def _hide_unfinished(self, is_hidden: bool) -> None:
        for layout, stream in self._terminal_layouts().items():
            layout.hides_unfinished = is_hidden
            layout.show((ANSWER, stream), [], [])

    def _write(self, stream: int, text: str) -> None:
        if self._line_editor_write is None:
            self._writer.write(stream, text)
        elif text:
            self._line_editor_write(text)

    def show_unfinished(self, patience: int = 0) -> None:
        for layout in {*self._layouts.values(), self._mirror}:
            if layout:
                layout.tick(patience)

    async def wait_for_room(self) -> None:
        """Wait while a slow reader has left much of our output unread."""
        if self._is_full:
            await self._writer.idle.wait()

    async def flushed(self) -> None:
        for layout in self._layouts.values():
            layout.close_line()
        await self._writer.idle.wait()

    def _tick(self) -> None:
        # Behind a slow reader, a line is unfinished only because we have not read the rest.
        if not self._was_full:
            self.show_unfinished(_PATIENCE_TICKS)
        self._was_full = self._is_full
        asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)

    def _layout_for(self, stream: int) -> PlainLayout | TerminalLayout:
        if not self._is_styled(stream):
            return PlainLayout(self._writer.write)
        return TerminalLayout(self._write, _has_colour(), lambda: size_of(stream))

    def _is_styled(self, stream: int) -> bool:
        return os.isatty(stream) and os.environ.get("TERM") != "dumb"


def _has_colour() -> bool:
    return not os.environ.get("NO_COLOR")


def size_of(stream: int) -> os.terminal_size:
    try:
        columns, rows = os.get_terminal_size(stream)
    except OSError:
        columns = rows = 0
    return os.terminal_size((columns or 80, rows or 24))
