"""Writes to a file descriptor so that a full disk is never missed."""

from __future__ import annotations

import errno
import os
import select


def write_all(descriptor: int, data: bytes | memoryview) -> None:
    """The write that fills a disk is only cut short. It is the next one that fails."""
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(descriptor, view) :]
        except BlockingIOError:  # another process has made the descriptor non-blocking
            select.select([], [descriptor], [])


def is_out_of_space(error: OSError) -> bool:
    """Whether a disk is full, or a quota or `ulimit -f` is reached."""
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def encoded(text: str) -> bytes:
    """Encode text for output. Bytes that were not UTF-8 come out as they came in."""
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return text.encode(errors="backslashreplace")
