"""Collects the ranks' histories, and adds what they show to the report of a failed run."""

from __future__ import annotations

import dataclasses
import os
import signal
import time

from distdebug.diagnosis import causes
from distdebug.launcher.ranks import probes
from distdebug.launcher.ranks.table import Process, ProcessTable
from distdebug.model import history
from distdebug.model.history import History
from distdebug.model.messages.from_rank import HISTORY
from distdebug.model.ranks import group_ranks, name_ranks
from distdebug.supervisor.blame import Failure

REPORT_SECONDS = 3.0
_PLACES_NAMED = 6


async def collect(table: ProcessTable, deadline: float) -> dict[int, History]:
    """Each rank's answer, or else its file, which lacks the calls that C++ has started."""
    answers = await probes.histories(table, deadline)
    found = {process.rank: answers.get(process.rank) or _from_file(process) for process in table}
    return {rank: each for rank, each in sorted(found.items()) if each is not None}


async def explained(failure: Failure, table: ProcessTable) -> Failure:
    culprit = None if failure.rank is None else table.of_rank(failure.rank)
    if culprit is None:
        return failure
    if failure.signal == signal.SIGKILL:
        return dataclasses.replace(failure, notes=(*failure.notes, *_last_seen(culprit)))
    is_mismatch = bool(culprit.ending and culprit.ending.crash and culprit.ending.crash.is_mismatch)
    if not (is_mismatch or failure.waiters):
        return failure
    histories = await collect(table, REPORT_SECONDS)
    if is_mismatch:
        passed = {rank for rank, own in histories.items() if causes.is_in_backward(own)}
        return _as_mismatch(failure, causes.explain(histories, passed, set()))
    cause = causes.explain(histories, set(), {culprit.rank})
    places = list(group_ranks(failure.waiters).items())[:_PLACES_NAMED]
    notes = [f"{name_ranks(ranks, 'was', 'were')} waiting at {at}" for at, ranks in places if at]
    notes += [_how_it_left(culprit, histories.get(culprit.rank)), *causes.unequal_pairs(histories)]
    return dataclasses.replace(
        failure, notes=(*failure.notes, *notes, *([cause.text] if cause else ()))
    )


def _as_mismatch(failure: Failure, cause: causes.Cause | None) -> Failure:
    """gloo aborts the rank that receives more data than it expects, whichever rank is wrong."""
    note = f"gloo aborted rank {failure.rank}, which may be only the receiver of the wrong data"
    what = cause.text if cause else "the ranks' tensors have different sizes"
    return dataclasses.replace(
        failure,
        rank=cause.culprits[0] if cause and cause.culprits else failure.rank,
        headline=f"mismatched collectives: {what}",
        notes=(note,),
        evidence_from=failure.rank,
    )


def _how_it_left(process: Process, own: History | None) -> str:
    ending = process.ending
    how = f"exited at {ending.exit_place}" if ending and ending.exit_place else "ran to its end"
    last = causes.last_call(own) if own else ""
    text = f"rank {process.rank} {how if ending else 'has left its group'}"
    return f"{text}; its last call was {last}" if last else text


def _last_seen(process: Process) -> list[str]:
    seen_at, pulse = process.last_pulse
    if pulse is None:
        return []
    at = f" at {pulse.place}" if pulse.place else ""
    memory = f", with {pulse.resident_bytes >> 20} MiB of memory" if pulse.resident_bytes else ""
    ago = (process.ended_at or time.monotonic()) - seen_at
    return [f"rank {process.rank} was last seen{at}{memory}, {ago:.1f} s before it died"]


def _from_file(process: Process) -> History | None:
    if (file := process.shared_files.get(HISTORY)) is not None:
        return history.decode(os.pread(file.fileno(), history.FILE_BYTES, 0))
    # A rank on this machine makes its file at its first call.
    return process.final_history or (None if process.host else History())
