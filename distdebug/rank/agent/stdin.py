"""A sys.stdin that asks the launcher for each line, so that it never takes the prompt's input."""

from __future__ import annotations

import io
import sys
from typing import Any

from distdebug.model.messages.answers import Input
from distdebug.model.messages.from_rank import ReadInput
from distdebug.rank.core import channel
from distdebug.rank.core.patching import assign


class _Relayed(io.RawIOBase):
    name = "<stdin>"
    mode = "rb"

    def __init__(self, original: Any) -> None:
        self._original = original
        self._unread = b""

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 0

    def isatty(self) -> bool:
        return bool(self._original.isatty())

    def readinto(self, buffer: Any) -> int:
        if not self._unread:
            self._unread = (channel.ask(ReadInput(), Input) or Input("")).typed.encode("latin-1")
        data, self._unread = self._unread[: len(buffer)], self._unread[len(buffer) :]
        buffer[: len(data)] = data
        return len(data)


def relay() -> None:
    original = sys.stdin
    if original is not None:
        buffer = io.BufferedReader(_Relayed(original))
        relayed = io.TextIOWrapper(buffer, original.encoding, original.errors, newline="\n")
        assign(sys, stdin=relayed)
