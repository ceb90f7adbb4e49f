"""Everything that the user reads: the ranks' labelled lines, and our own."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable

from distdebug.display.layouts import PlainLayout, TerminalLayout, Write
from distdebug.display.writer import Writer
from distdebug.model.streams import STDERR, STDOUT

_TICK_SECONDS = 0.5
_PATIENCE_TICKS = 3


class Screen:
    def __init__(
        self,
        on_pressure: Callable[[bool], None],
        on_error: Callable[[int, OSError], None],
        mirror_only: bool,
    ) -> None:
        self._writer = Writer(on_pressure, on_error)
        self._layouts = {stream: self._layout_for(stream) for stream in (STDOUT, STDERR)}
        if os.path.sameopenfile(STDOUT, STDERR):
            self._layouts[STDOUT] = self._layouts[STDERR]
        if mirror_only:  # an editor need not read an adapter's stderr, and a full pipe blocks
            self._layouts = dict.fromkeys(self._layouts, PlainLayout(lambda stream, text: None))
        self._mirror: PlainLayout | None = None
        self._mirrors_ranks = False
        self._tick()

    def mirror(self, write: Write | None, with_ranks: bool = False) -> None:
        """Copy our lines, and the ranks' if asked, to an editor's console."""
        self._mirror = PlainLayout(write) if write else None
        self._mirrors_ranks = with_ranks

    def show(self, rank: int, stream: int, lines: list[str], unfinished: list[str]) -> None:
        self._layouts[stream].show((rank, stream), lines, unfinished)
        if self._mirror and self._mirrors_ranks:
            self._mirror.show((rank, stream), lines, unfinished)

    def say(self, text: str, rank: int | None = None, mirrored: bool = True) -> None:
        """Our own line, or with a rank, a part of a report that quotes it."""
        self.show_unfinished()
        for layout in (self._layouts[STDERR], self._mirror if mirrored else None):
            if layout:
                layout.show((rank, STDERR), text.splitlines(), [])

    def show_unfinished(self, patience: int = 0) -> None:
        for layout in {*self._layouts.values(), self._mirror}:
            if layout:
                layout.tick(patience)

    async def flushed(self) -> None:
        for layout in self._layouts.values():
            layout.close_line()
        await self._writer.idle.wait()

    def _tick(self) -> None:
        self.show_unfinished(_PATIENCE_TICKS)
        asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)

    def _layout_for(self, stream: int) -> PlainLayout | TerminalLayout:
        if not os.isatty(stream) or os.environ.get("TERM") == "dumb":
            return PlainLayout(self._writer.write)
        return TerminalLayout(
            self._writer.write, not os.environ.get("NO_COLOR"), lambda: _height(stream)
        )


def _height(stream: int) -> int:
    try:
        return os.get_terminal_size(stream).lines or 24
    except OSError:
        return 24
