"""Raises the launcher's limit on open files to fit the number of ranks."""

from __future__ import annotations

import resource

from distdebug.model.errors import UsageError

_AT_START = resource.getrlimit(resource.RLIMIT_NOFILE)


def allow(ranks: int, each: int) -> int:
    """Raise the soft limit to fit `each` files for each rank, twice over if possible.

    Returns the soft limit that the process started with.
    """
    soft, hard = _AT_START
    needed = ranks * each + 128
    if soft != resource.RLIM_INFINITY and soft < 2 * needed:
        if hard != resource.RLIM_INFINITY and hard < needed:
            raise UsageError(
                f"{ranks} ranks need {needed} open files; raise `ulimit -n` from {hard}"
            )
        wanted = 2 * needed if hard == resource.RLIM_INFINITY else min(2 * needed, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return soft
