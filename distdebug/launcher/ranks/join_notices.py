"""Tells who has joined a run, who is missing, and who is lost."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from distdebug.model.ranks import group_ranks, name_ranks

_GATHER_SECONDS = 0.5


class Burst:
    """A machine's ranks come and go together, so they are gathered for a moment, by host."""

    def __init__(self, tell: Callable[[dict[str, list[int]]], None]) -> None:
        self._tell = tell
        self._untold: dict[int, str] = {}
        self._timer: asyncio.TimerHandle | None = None

    def add(self, rank: int, host: str) -> None:
        self._untold[rank] = host
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_GATHER_SECONDS, self.flush)

    def flush(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        untold, self._untold, self._timer = self._untold, {}, None
        if untold:
            self._tell(group_ranks(untold))


def losses(say: Callable[[str], None]) -> Burst:
    def tell(by_host: dict[str, list[int]]) -> None:
        for host, ranks in by_host.items():
            say(f"lost {name_ranks(ranks)}: {host} no longer answers")

    return Burst(tell)


class JoinNotices:
    def __init__(self, world_size: int, say: Callable[[str], None]) -> None:
        self._say = say
        self._missing = set(range(world_size))
        self.arrivals = Burst(self._tell)

    def add(self, rank: int, host: str) -> None:
        self._missing.discard(rank)
        self.arrivals.add(rank, host)
        if not self._missing:
            self.arrivals.flush()

    def _tell(self, by_host: dict[str, list[int]]) -> None:
        news = (f"{name_ranks(ranks)} joined from {host}" for host, ranks in by_host.items())
        rest = f"waiting for {name_ranks(self._missing)}" if self._missing else "no rank is missing"
        self._say(f"{', '.join(news)}; {rest}")
