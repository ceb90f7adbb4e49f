"""Prints without a Screen: for commands that run no job, and when standard error is full."""

from __future__ import annotations

import contextlib
import os

from distdebug.model.printable import printable
from distdebug.model.streams import STDERR, STDOUT
from distdebug.model.writing import encoded, is_out_of_space, write_all

has_lost_errors = False  # standard error was full, so the exit code must not be 0


def answer(text: str) -> None:
    """Print a command's result. Raises OSError if any of it cannot be written."""
    write_all(STDOUT, encoded(text + "\n"))


def say(text: str) -> None:
    try:
        write_all(STDERR, _line(text))
    except OSError as error:
        if is_out_of_space(error):
            report_full_stderr(error)


def report_full_stderr(error: OSError) -> None:
    """Say so once: on the terminal if there is one, or else on standard output."""
    global has_lost_errors
    if has_lost_errors:
        return
    has_lost_errors = True
    line = _line(f"cannot write to standard error ({error.strerror}), so messages are lost")
    try:
        with open(os.open("/dev/tty", os.O_WRONLY), "wb") as terminal:
            terminal.write(line)
    except OSError:
        with contextlib.suppress(OSError):
            write_all(STDOUT, line)


def _line(text: str) -> bytes:
    return encoded(f"distdebug: {printable(text)}\n")
