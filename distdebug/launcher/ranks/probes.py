"""Queries all ranks at once. Each function returns the answers that have come by its deadline."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Set
from typing import TypeVar

from distdebug.launcher.ranks import last_calls
from distdebug.launcher.ranks.table import Process, ProcessTable
from distdebug.model.hang_evidence import HangEvidence, Thread
from distdebug.model.history import History
from distdebug.model.messages import to_rank, to_worker
from distdebug.model.messages.answers import Pulse, Usage
from distdebug.model.messages.from_rank import TransfersChecked
from distdebug.model.position import Position
from distdebug.model.snapshot import Snapshot
from distdebug.model.wire import Message

T = TypeVar("T", bound=Message)

_DEADLINE_SECONDS = 0.5
_EVIDENCE_DEADLINE_SECONDS = 0.45  # `status` must answer within a second
_POSITION_DEADLINE_SECONDS = 0.3
_USAGE_DEADLINE_SECONDS = 0.25


async def snapshots(table: ProcessTable, is_urgent: bool = True) -> dict[int, Snapshot]:
    answers = await _collect(table, to_rank.GetSnapshot(is_urgent), Snapshot)
    return last_calls.complete_snapshots(table, answers)


async def snapshots_if_unwinding(table: ProcessTable) -> dict[int, Snapshot]:
    """Snapshots of the ranks that are handling an exception. Other ranks do almost no work."""
    return await _collect(table, to_rank.GetSnapshotIfUnwinding(), Snapshot)


async def pulses(table: ProcessTable) -> dict[int, Pulse]:
    answers = await _collect(table, to_rank.GetPulse(), Pulse)
    for process in table:
        if process.rank in answers:
            process.last_pulse = (time.monotonic(), answers[process.rank])
    return answers


async def histories(table: ProcessTable, deadline: float) -> dict[int, History]:
    return await _collect(table, to_rank.GetHistory(), History, deadline)


async def workers_stacks(table: ProcessTable, ranks: Set[int]) -> dict[int, list[Thread]]:
    """The stacks of these ranks' DataLoader workers."""
    workers = sorted((w for w in table.workers if w.rank in ranks), key=lambda w: w.id)
    asked = {worker: worker.peer.ask(to_worker.GetStack(), Thread) for worker in workers}
    if asked:
        await asyncio.wait(asked.values(), timeout=_POSITION_DEADLINE_SECONDS)
    found: dict[int, list[Thread]] = {}
    for worker, answer in asked.items():
        if answer.done() and (thread := answer.result()) is not None:
            found.setdefault(worker.rank, []).append(
                thread._replace(name=f"worker {worker.id.worker}")
            )
    return found


async def usages(table: ProcessTable) -> dict[int, Usage]:
    return await _collect(table, to_rank.GetUsage(), Usage, _USAGE_DEADLINE_SECONDS)


async def positions(table: ProcessTable) -> dict[int, Position]:
    return await _collect(table, to_rank.GetPosition(), Position, _POSITION_DEADLINE_SECONDS)


async def transfers_checked(table: ProcessTable) -> dict[int, TransfersChecked]:
    return await _collect(table, to_rank.GetTransfersChecked(), TransfersChecked)


async def heartbeat(table: ProcessTable) -> None:
    await _collect(table, to_rank.Heartbeat(), to_rank.Heartbeat)


async def hang_evidence(table: ProcessTable) -> dict[int, HangEvidence]:
    """Each rank's hang evidence, which is partial for a rank that does not answer."""
    question = to_rank.GetHangEvidence()
    answers = await _collect(table, question, HangEvidence, _EVIDENCE_DEADLINE_SECONDS)
    return last_calls.complete_evidence(table, answers)


def silent_since(process: Process) -> float:
    """When the process's oldest unanswered question was asked, or now if there is none."""
    times = (at for answer, at in process.questions.values() if not answer.done())
    return min(times, default=time.monotonic())


async def _collect(
    table: ProcessTable, question: Message, kind: type[T], deadline: float = _DEADLINE_SECONDS
) -> dict[int, T]:
    now, fresh = time.monotonic(), {}
    for process in table:
        asked = process.questions.get(type(question))
        # One question at a time, so that a frozen rank collects no backlog and costs one wait.
        if asked is None or asked[0].done():
            asked = process.questions[type(question)] = (process.peer.ask(question, kind), now)
        if now - asked[1] < deadline:
            fresh[process.rank] = asked[0]
    if fresh:
        await asyncio.wait(fresh.values(), timeout=deadline)
    return {r: a.result() for r, a in fresh.items() if a.done() and a.result() is not None}
