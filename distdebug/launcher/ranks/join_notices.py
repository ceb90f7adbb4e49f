"""Tells the user which ranks have joined `serve`, which are missing, and which are lost."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from distdebug.launcher.ranks.table import Process, ProcessTable
from distdebug.model.ranks import group_ranks, name_ranks

_GATHER_SECONDS = 0.5


class Batch:
    """Collects ranks for a moment and reports them by host, since a host's ranks come together."""

    def __init__(self, say: Callable[[dict[str, list[int]]], None]) -> None:
        self._say = say
        self._pending: dict[int, str] = {}
        self._timer: asyncio.TimerHandle | None = None

    def add(self, process: Process) -> None:
        self._pending[process.rank] = process.host
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_GATHER_SECONDS, self.flush)

    def flush(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        pending, self._pending, self._timer = self._pending, {}, None
        if pending:
            self._say(group_ranks(pending))


def losses(say: Callable[[str], None]) -> Batch:
    def say_lost(by_host: dict[str, list[int]]) -> None:
        for host, ranks in by_host.items():
            say(f"lost {name_ranks(ranks)}: {host} no longer answers")

    return Batch(say_lost)


def arrivals(table: ProcessTable, say: Callable[[str], None]) -> Batch:
    def say_joined(by_host: dict[str, list[int]]) -> None:
        joined = (f"{name_ranks(ranks)} joined from {host}" for host, ranks in by_host.items())
        absent = table.absent()
        rest = f"waiting for {name_ranks(absent)}" if absent else "no rank is missing"
        say(f"{', '.join(joined)}; {rest}")

    return Batch(say_joined)
