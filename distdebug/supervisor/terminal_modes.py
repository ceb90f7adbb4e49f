"""Puts the terminal back if the launcher is killed while its prompt has the keyboard."""

from __future__ import annotations

import contextlib
import os
import termios
from typing import Any

from distdebug.model.streams import STDIN

_LOCAL_MODES = 3
_END_BRACKETED_PASTE = b"\x1b[?2004l\n"


def save() -> list[Any] | None:
    with contextlib.suppress(termios.error):
        return termios.tcgetattr(STDIN)
    return None


def restore(saved: list[Any] | None) -> None:
    """Restore the terminal, unless a shell already has it.

    A shell's line editor leaves ISIG on, and the prompt's does not, which tells the two apart.
    """
    with contextlib.suppress(termios.error, OSError):
        if saved and saved[_LOCAL_MODES] & ~termios.tcgetattr(STDIN)[_LOCAL_MODES] & termios.ISIG:
            termios.tcsetattr(STDIN, termios.TCSANOW, saved)
            os.write(STDIN, _END_BRACKETED_PASTE)
