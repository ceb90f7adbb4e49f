"""What a rank has imported, as it tells the launcher, so that a spare can do so beforehand."""

from __future__ import annotations

import os
from typing import Any, NamedTuple


class Preload(NamedTuple):
    """One import of a library by the script, and what the library could see at that time."""

    module: str
    file: str
    env: dict[str, str | None]  # what the script had changed; None for a variable that it removed
    path: list[str]
    argv: list[Any]  # a script can put anything there

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]


def file_version(file: str) -> list[int]:
    """Changes whenever the file is written or replaced. Empty if there is no such file."""
    try:
        found = os.stat(file)
    except (OSError, ValueError):
        return []
    return [found.st_mtime_ns, found.st_size, found.st_ino]
