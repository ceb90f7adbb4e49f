"""The imports that a rank reports to the launcher, so that a spare can make them in advance."""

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
    """A value that changes whenever the file is written or replaced. Empty for a missing file."""
    try:
        found = os.stat(file)
    except (OSError, ValueError):
        return []
    return [found.st_mtime_ns, found.st_size, found.st_ino]
