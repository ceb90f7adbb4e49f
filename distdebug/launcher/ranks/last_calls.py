"""Completes the ranks' answers with their last NCCL calls, also for ranks that cannot answer."""

from __future__ import annotations

import os
from collections.abc import Mapping

from distdebug.diagnosis.last_calls import Counts, is_unfinished
from distdebug.launcher.ranks.table import Process, ProcessTable
from distdebug.model import last_calls
from distdebug.model.hang_evidence import HangEvidence
from distdebug.model.last_calls import LastCalls
from distdebug.model.messages.from_rank import LAST_CALLS
from distdebug.model.snapshot import Snapshot


def read(process: Process) -> LastCalls:
    if (file := process.shared_files.get(LAST_CALLS)) is None:
        return LastCalls([], {})
    size = last_calls.SLOTS * last_calls.SLOT_BYTES
    return last_calls.decode(os.pread(file.fileno(), size, 0))


def complete_snapshots(table: ProcessTable, answers: Mapping[int, Snapshot]) -> dict[int, Snapshot]:
    """Add the waits that last calls reveal. A silent rank is included only if it waits."""
    found = dict(answers)
    for rank, (awaited, issued) in _of_silent_ranks(table, answers).items():
        found[rank] = Snapshot(
            stack=tuple(filter(None, (record.started_at for record in awaited[-1:]))),
            progress=sum(issued.values()),
            issued=issued,
            last_calls=tuple(record.as_operation() for record in awaited),
        )
    if any(snapshot.last_calls for snapshot in found.values()):
        counts = _counts(table, answers)
        for rank, snapshot in found.items():
            if waits := tuple(c for c in snapshot.last_calls if is_unfinished(c, rank, counts)):
                found[rank] = snapshot._replace(blocked_in=waits[0], gpu_queue=waits)
    return {r: snapshot for r, snapshot in found.items() if r in answers or snapshot.blocked_in}


def complete_evidence(
    table: ProcessTable, answers: Mapping[int, HangEvidence]
) -> dict[int, HangEvidence]:
    """Add the waits that last calls reveal. Each silent rank gets partial evidence."""
    found = dict(answers)
    for rank, (awaited, issued) in _of_silent_ranks(table, answers).items():
        found[rank] = HangEvidence(
            progress=sum(issued.values()), issued=issued, last_calls=awaited, is_partial=True
        )
    if any(evidence.last_calls for evidence in found.values()):
        counts = _counts(table, answers)
        for rank, evidence in found.items():
            calls = [
                c for c in evidence.last_calls if is_unfinished(c.as_operation(), rank, counts)
            ]
            if calls:
                found[rank] = evidence._replace(waits=calls[:1], is_sure=False)
    return found


def left_unmatched(table: ProcessTable) -> dict[int, Snapshot]:
    """The ranks whose scripts have ended with a GPU operation that an exited peer never matched.

    The host did not wait for that operation, but CUDA does, and so the process cannot exit.
    """
    final = {p.rank: Counts(read(p).issued, True) for p in table if p.ending and p.ending.exited}
    found = {}
    for process in (p for p in table if p.ending and not p.ending.exited):
        for record in reversed(read(process).awaited):
            call = record.as_operation()
            if is_unfinished(call, process.rank, final):
                stack = tuple(filter(None, [record.started_at]))
                found[process.rank] = Snapshot(stack, blocked_in=call)
    return found


def _of_silent_ranks(table: ProcessTable, answers: Mapping[int, object]) -> dict[int, LastCalls]:
    return {p.rank: read(p) for p in table if p.is_connected and p.rank not in answers}


def _counts(
    table: ProcessTable, answers: Mapping[int, Snapshot | HangEvidence]
) -> dict[int, Counts]:
    ended = {p.rank: Counts(read(p).issued, is_final=True) for p in table if not p.is_connected}
    return {rank: Counts(answer.issued) for rank, answer in answers.items()} | ended
