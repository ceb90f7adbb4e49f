"""Questions to all ranks at once. What comes in time is returned; the silent are left out."""

from __future__ import annotations

import asyncio
import time

from distdebug.model.snapshot import Snapshot
from distdebug.model.wire import Message
from distdebug.supervisor.peer import Peer

_DEADLINE_SECONDS = 0.5


class Probes:
    def __init__(self) -> None:
        self.peers: dict[int, Peer] = {}
        self._asked: dict[int, tuple[asyncio.Future[Message], float]] = {}

    async def snapshots(self) -> dict[int, Snapshot]:
        now = time.monotonic()
        for rank, peer in self.peers.items():
            # One question at a time, so that a frozen rank collects no backlog and costs one wait.
            if rank not in self._asked or self._asked[rank][0].done():
                self._asked[rank] = (peer.ask("snapshot"), now)
        fresh = {r: reply for r, (reply, at) in self._asked.items() if now - at < _DEADLINE_SECONDS}
        if fresh:
            await asyncio.wait(fresh.values(), timeout=_DEADLINE_SECONDS)
        return {
            rank: Snapshot.from_wire(reply.result()["snapshot"])
            for rank, reply in fresh.items()
            if reply.done() and "snapshot" in reply.result()
        }
