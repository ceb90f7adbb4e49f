"""Reads Linux's /proc. An entry is empty if its process has just ended, or on another system."""

from __future__ import annotations

import contextlib


def text(name: str) -> str:
    with contextlib.suppress(OSError), open(f"/proc/{name}", errors="replace") as file:
        return file.read()
    return ""


def stat(process: str) -> list[str]:
    """The fields of a process's or a thread's `stat` from the third on, which is its state."""
    return text(f"{process}/stat").rpartition(")")[2].split() or [""]
