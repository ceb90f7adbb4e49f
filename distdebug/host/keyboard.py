"""Shares standard input between the prompt and one rank. It is read only when one of them asks."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Iterator

from distdebug.model.streams import STDIN

MAX_LINE_BYTES = 1 << 20
_BACKGROUND_POLL_SECONDS = 0.2


class Keyboard:
    """The launcher's standard input, which serves one reader at a time."""

    def __init__(self) -> None:
        self.is_terminal = os.isatty(STDIN)
        self._unread = bytearray()
        self._turn = asyncio.Lock()
        self._is_free = asyncio.Event()
        self._is_free.set()
        self._wake: asyncio.Future[None] | None = None

    @property
    def is_in_foreground(self) -> bool:
        """Whether we may read the terminal. Reading it from the background would suspend us."""
        try:
            return os.tcgetpgrp(STDIN) == os.getpgrp()
        except OSError:  # a terminal, but not the one that controls this process
            return self.is_terminal

    async def read(self) -> bytes:
        """Return a line, or whatever a terminal delivers. The end of input gives empty bytes.

        A line that is over the limit comes in parts.
        """
        async with self._turn:
            while b"\n" not in self._unread and len(self._unread) <= MAX_LINE_BYTES:
                data = await self._receive()
                self._unread += data
                if not data or self.is_terminal:
                    break
            line = bytes(self._unread[: self._unread.find(b"\n") + 1 or None])
            del self._unread[: len(line)]
            return line

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        """Pause our own reads while a line editor reads the terminal directly."""
        self._is_free.clear()
        asyncio.get_running_loop().remove_reader(STDIN)
        self._wake_reader()
        try:
            yield
        finally:
            self._is_free.set()

    async def _receive(self) -> bytes:
        loop = asyncio.get_running_loop()
        while True:
            await self._is_free.wait()
            self._wake = loop.create_future()
            try:
                loop.add_reader(STDIN, self._wake_reader)
            except PermissionError:  # a file cannot be polled, but signals must get their turn
                loop.call_soon(self._wake_reader)
            try:
                await self._wake
            finally:
                if self._is_free.is_set():
                    loop.remove_reader(STDIN)
            if self.is_terminal and not self.is_in_foreground:
                await asyncio.sleep(_BACKGROUND_POLL_SECONDS)
            elif self._is_free.is_set():
                try:
                    return os.read(STDIN, 1 << 16)
                except BlockingIOError:
                    continue
                except OSError:  # the terminal has gone
                    return b""

    def _wake_reader(self) -> None:
        if self._wake is not None and not self._wake.done():
            self._wake.set_result(None)
