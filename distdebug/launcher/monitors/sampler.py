"""Finds out what each rank is doing, even a rank that cannot answer."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Mapping

from distdebug.diagnosis import hangs
from distdebug.diagnosis.hangs import Rank
from distdebug.launcher.ranks import probes
from distdebug.launcher.ranks.ownership import Ownership
from distdebug.launcher.ranks.table import Process, ProcessTable, State
from distdebug.model.hang_evidence import HangEvidence
from distdebug.model.process_id import ProcessId
from distdebug.supervisor import faults, usage

_STACK_SECONDS = 0.1
_STUCK_SECONDS = 1.5
_FINISHED = (State.KEEPING_STORE, State.EXITED)


class Sampler:
    """Turns the table and the ranks' answers into the states that a diagnosis starts from."""

    def __init__(
        self,
        table: ProcessTable,
        ownership: Ownership,
        held: Callable[[], Mapping[int, str]],
        read_stack: Callable[[ProcessId], str],
    ) -> None:
        """`held` gives the ranks that wait for the user, each with a reason or an empty text."""
        self._table = table
        self._ownership = ownership
        self._held = held
        self._read_stack = read_stack
        self._paused_at = 0.0

    async def usages(self, window: float) -> dict[int, tuple[float | None, int | None]]:
        """Each rank's percent of a core over the next `window` seconds, and its resident bytes."""
        before = await self._ownership.usages(self._table)
        await asyncio.sleep(window)
        after = await self._ownership.usages(self._table) if before else {}
        return {
            rank: (usage.percent(before[rank], after[rank]), after[rank].resident_bytes)
            for rank in before.keys() & after
        }

    def note_pause(self) -> None:
        """Restart the clocks of all waits: time spent waiting for the user is no part of a hang."""
        self._paused_at = time.monotonic()

    async def sample(self, with_stacks: bool) -> dict[int, Rank]:
        """Classify every rank. `with_stacks` signals silent ranks: use it only to show stacks."""
        evidence = await probes.hang_evidence(self._table)
        if with_stacks:
            answering = {rank for rank, each in evidence.items() if not each.is_partial}
            silent_ones = [p for p in self._table if p.pid and p.rank not in answering]
            found, _ = await asyncio.gather(
                probes.positions(self._table), self._dump_stacks(silent_ones)
            )
            evidence |= {
                r: evidence[r]._replace(position=found[r]) for r in answering & found.keys()
            }
        held = self._held()
        if held or any(each.is_paused for each in evidence.values()):
            self.note_pause()
        silent = HangEvidence(is_partial=True)
        ranks = range(self._table.world_size)
        return {rank: self._classify(rank, evidence.get(rank, silent), held) for rank in ranks}

    def _classify(self, rank: int, evidence: HangEvidence, held: Mapping[int, str]) -> Rank:
        now, answered = time.monotonic(), not evidence.is_partial
        if (process := self._table.of_rank(rank)) is None:
            return Rank(hangs.STARTING, detail="not joined", has_answered=False)
        if process.state in _FINISHED:
            is_keeping = process.state is State.KEEPING_STORE
            detail = "keeps the store for the other ranks" if is_keeping else process.exit_note
            return Rank(
                hangs.FINISHED, evidence if answered else HangEvidence(), 0, detail, answered
            )
        if process.state is State.LOST:
            return Rank(hangs.LOST, detail="its machine no longer answers", has_answered=False)
        if process.pid is None:
            return Rank(hangs.STARTING, has_answered=False)
        since_pause, silent_since = now - self._paused_at, probes.silent_since(process)
        if not answered:
            dumped_in, stack = process.stack_dump
            stack = stack if dumped_in == silent_since else []
            evidence = evidence._replace(stack=stack, still_for=now - silent_since)
        if rank in held or evidence.is_paused:
            return Rank(hangs.PAUSED, evidence, 0, held.get(rank, ""), answered)
        silent_for = min(now - silent_since, since_pause)
        if not answered and self._ownership.is_suspended(process):
            return Rank(hangs.SUSPENDED, evidence, max(silent_for, 0), "stopped by a signal", False)
        if evidence.waits:
            detail = "" if answered else "it holds the GIL, and so does not answer"
            seconds = min(evidence.still_for, since_pause)
            return Rank(hangs.WAITING, evidence, seconds, detail, answered)
        if process.state is State.EXITING:
            seconds = min(now - process.state_since, since_pause)
            return Rank(hangs.EXITING, evidence, seconds, "its script has ended", answered)
        if not answered:
            detail = "not answering (native code may hold the GIL)"
            return Rank(hangs.UNRESPONSIVE, evidence, silent_for, detail, False)
        return Rank(hangs.RUNNING, evidence._replace(idle_for=min(evidence.idle_for, since_pause)))

    async def _dump_stacks(self, silent: list[Process]) -> None:
        asked = [p for p in silent if p.state not in _FINISHED and self._is_safe_to_signal(p)]
        for process in asked:
            self._read_stack(process.id)  # discard a dump that came too late for the last request
            self._ownership.request_stack_dump(process)
        if asked:
            await asyncio.sleep(_STACK_SECONDS)
        for process in asked:
            if stack := faults.parse_stack(self._read_stack(process.id)):
                process.stack_dump = (probes.silent_since(process), stack)

    def _is_safe_to_signal(self, process: Process) -> bool:
        """On Python 3.11, faulthandler can crash a thread that it interrupts in a Python call.

        A rank that is merely late with its answer may be running Python, so it gets no signal.
        """
        if self._ownership.is_suspended(process):
            return False
        silent_for = time.monotonic() - probes.silent_since(process)
        return silent_for >= _STUCK_SECONDS or self._ownership.is_asleep(process)
