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
        self._asked: dict[str, dict[int, tuple[asyncio.Future[Message], float]]] = {}

    async def snapshots(self) -> dict[int, Snapshot]:
        return await self._collect("snapshot")

    async def snapshots_if_unwinding(self) -> dict[int, Snapshot]:
        """Only of ranks that are handling an exception. It costs the others next to nothing."""
        return await self._collect("snapshot_if_unwinding")

    async def _collect(self, question: str) -> dict[int, Snapshot]:
        now, asked = time.monotonic(), self._asked.setdefault(question, {})
        for rank, peer in self.peers.items():
            # One question at a time, so that a frozen rank collects no backlog and costs one wait.
            if rank not in asked or asked[rank][0].done():
                asked[rank] = (peer.ask(question), now)
        fresh = {rank: reply for rank, (reply, at) in asked.items() if now - at < _DEADLINE_SECONDS}
        if fresh:
            await asyncio.wait(fresh.values(), timeout=_DEADLINE_SECONDS)
        return {
            rank: Snapshot.from_wire(reply.result()["snapshot"])
            for rank, reply in fresh.items()
            if reply.done() and "snapshot" in reply.result()
        }
