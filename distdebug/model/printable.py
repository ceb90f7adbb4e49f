"""Escapes control characters, so that a terminal does not run users' text as commands."""

from __future__ import annotations


def printable(line: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)
