"""The releases of torch that distdebug has been tested on."""

from __future__ import annotations

import re

OLDEST_TORCH, NEWEST_TORCH = (2, 4), (2, 16)


def numbers(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:3])


def untested_torch(version: str) -> str | None:
    """The warning for a torch release newer than any that was tested; otherwise None."""
    if numbers(version)[:2] <= NEWEST_TORCH:
        return None
    return (
        f"torch {version} is newer than {'.'.join(map(str, NEWEST_TORCH))}, the newest that this "
        "distdebug was tested on. If a hang goes unreported, update distdebug, or add "
        "--keep-timeouts"
    )
