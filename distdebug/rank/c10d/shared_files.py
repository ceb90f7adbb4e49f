"""Makes memory that the launcher can read even while the rank holds the GIL, or after it dies."""

from __future__ import annotations

import mmap
import os
import tempfile

from distdebug.model.messages.from_rank import SharedFile
from distdebug.rank.core import channel

_folder: str | None = None  # the job folder; None if the launcher may be on another machine


def share_in(job_folder: str | None) -> None:
    global _folder
    _folder = job_folder


def is_possible() -> bool:
    return _folder is not None


def create(kind: str, size: int) -> mmap.mmap:
    """Zeroed memory. If it cannot be shared, it is this process's own."""
    if _folder is not None and channel.setup is not None:
        with channel.degrading(f"share this rank's {kind} with the launcher"):
            descriptor, path = tempfile.mkstemp(prefix="shared", dir=_folder)
            with open(descriptor, "r+b"):
                os.posix_fallocate(descriptor, 0, size)  # a full disk would otherwise be a SIGBUS
                memory = mmap.mmap(descriptor, size)
            channel.send(SharedFile(kind, path))
            return memory
    return mmap.mmap(-1, size)
