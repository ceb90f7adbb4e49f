"""Questions to all ranks at once. What comes in time is returned; the silent are left out."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping
from typing import Any

from distdebug.launcher.ranks.last_calls import LastCallFiles
from distdebug.model.hang_evidence import HangEvidence
from distdebug.model.snapshot import Snapshot
from distdebug.model.wire import Message
from distdebug.supervisor.peer import Peer

_DEADLINE_SECONDS = 0.5
_SURVEY_DEADLINE_SECONDS = 0.45  # `status` has a second in all
_USAGE_DEADLINE_SECONDS = 0.25


class Probes:
    def __init__(self) -> None:
        self.peers: dict[int, Peer] = {}
        self.last_calls = LastCallFiles()
        self._asked: dict[str, dict[int, tuple[asyncio.Future[Message], float]]] = {}

    async def snapshots(self, is_urgent: bool = True) -> dict[int, Snapshot]:
        """Those that are not urgent cost a running job less, and see a wait a second later."""
        answers = await self._snapshots("snapshot", is_urgent=is_urgent)
        return self.last_calls.complete_snapshots(answers, *self._silent_and_ended(answers))

    async def snapshots_if_unwinding(self) -> dict[int, Snapshot]:
        """Only of ranks that are handling an exception. It costs the others next to nothing."""
        return await self._snapshots("snapshot_if_unwinding")

    async def pulses(self) -> dict[int, Message]:
        return await self._collect("pulse", "pulse", _DEADLINE_SECONDS)

    async def usages(self) -> dict[int, list[Any]]:
        """Each rank's clock, its CPU time and its memory."""
        return await self._collect("usage", "usage", _USAGE_DEADLINE_SECONDS)

    async def heartbeat(self) -> None:
        await self._collect("heartbeat", "", _DEADLINE_SECONDS)

    async def surveys(self) -> dict[int, HangEvidence]:
        """That of a silent rank is partial."""
        found = await self._collect("survey", "survey", _SURVEY_DEADLINE_SECONDS)
        answers = {rank: HangEvidence.from_wire(fields) for rank, fields in found.items()}
        return self.last_calls.complete_surveys(answers, *self._silent_and_ended(answers))

    def silent_since(self, rank: int) -> float:
        """When the oldest question that a rank has not answered was asked; else now."""
        questions = (asked[rank] for asked in self._asked.values() if rank in asked)
        return min((at for reply, at in questions if not reply.done()), default=time.monotonic())

    def _silent_and_ended(self, answers: Mapping[int, object]) -> tuple[set[int], set[int]]:
        ended = {rank for rank, peer in self.peers.items() if peer.closed.is_set()}
        return self.peers.keys() - answers.keys() - ended, ended

    async def _snapshots(self, question: str, **fields: Any) -> dict[int, Snapshot]:
        found = await self._collect(question, "snapshot", _DEADLINE_SECONDS, **fields)
        return {rank: Snapshot.from_wire(fields) for rank, fields in found.items()}

    async def _collect(
        self, question: str, field: str, deadline: float, **fields: Any
    ) -> dict[int, Any]:
        now, asked = time.monotonic(), self._asked.setdefault(question, {})
        for rank, peer in self.peers.items():
            # One question at a time, so that a frozen rank collects no backlog and costs one wait.
            if rank not in asked or asked[rank][0].done():
                asked[rank] = (peer.ask(question, **fields), now)
        fresh = {rank: reply for rank, (reply, at) in asked.items() if now - at < deadline}
        if fresh:
            await asyncio.wait(fresh.values(), timeout=deadline)
        return {
            rank: reply.result()[field]
            for rank, reply in fresh.items()
            if reply.done() and field in reply.result()
        }
