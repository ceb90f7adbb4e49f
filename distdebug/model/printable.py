"""Escapes control characters, so that a terminal does not run users' text as commands."""

from __future__ import annotations

import os
import shlex

_IN_DOLLAR_QUOTES = {"\\": "\\\\", "'": "\\'", "\n": "\\n", "\t": "\\t"}


def printable(line: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)


def shell_word(word: str) -> str:
    """Quote a word of a command that the user may paste into a shell. The result is printable."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(map(_escaped_for_shell, word)) + "'"


def _escaped_for_shell(character: str) -> str:
    if character in _IN_DOLLAR_QUOTES or character.isprintable():
        return _IN_DOLLAR_QUOTES.get(character, character)
    try:
        return "".join(f"\\{byte:03o}" for byte in os.fsencode(character))
    except UnicodeEncodeError:  # no file name or argument can hold it
        return printable(character)
