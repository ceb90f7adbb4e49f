"""Watches for hangs, reports each once, and answers `status`."""

from __future__ import annotations

import asyncio
import dataclasses
import os
import time
from collections.abc import Callable

from distdebug.diagnosis import explanations, hangs, history_text, status_text
from distdebug.diagnosis.status_text import Status
from distdebug.launcher.monitors import histories
from distdebug.launcher.monitors.sampler import Sampler
from distdebug.launcher.ranks import probes
from distdebug.launcher.ranks.table import Process, ProcessTable, State
from distdebug.model.hang_evidence import LONG_WAIT_SECONDS
from distdebug.model.history import History
from distdebug.model.messages.from_rank import FormedGroup, UsesTorch
from distdebug.model.spec import JobSpec
from distdebug.model.wire import Reply

_PULSE_SECONDS = 0.4
_RANKS_A_SECOND = 200  # limits the pulses, so that watching a large job stays cheap
_STATUS_HISTORY_SECONDS = 0.3
_CPU_WINDOW_SECONDS = 0.15
_LAUNCHER_SUSPENDED_SECONDS = 5.0


class HangMonitor:
    """Owns one run's current hang, and what has been reported about it."""

    def __init__(
        self,
        spec: JobSpec,
        table: ProcessTable,
        sampler: Sampler,
        say: Callable[[str], None],
        is_over: Callable[[], bool],
        may_be_failing: Callable[[], bool],
        on_hang: Callable[[str, str], None],
        while_hung: Callable[[str], None],
    ) -> None:
        """`on_hang` gets a report's headline, and the option that ends the job over it, if any."""
        self._spec = spec
        self._table = table
        self._sampler = sampler
        self._say = say
        self._is_over = is_over
        self._may_be_failing = may_be_failing
        self._on_hang = on_hang
        self._while_hung = while_hung
        self._hang: Status | None = None
        self._report: Status = {}  # the last report, which has the cause too
        self._reported: set[tuple[int, int]] = set()  # waits, by rank and progress
        self._reported_kind = ""
        self._may_be_apart = spec.world_size > 1

    @property
    def is_deadlocked(self) -> bool:
        return self._hang is not None and self._hang["verdict"]["kind"] == hangs.DEADLOCK

    def handle_uses_torch(self, process: Process, message: UsesTorch, reply: Reply) -> None:
        process.uses_torch = True

    def handle_formed_group(self, process: Process, message: FormedGroup, reply: Reply) -> None:
        self._may_be_apart = False

    async def run(self) -> None:
        """Watch for hangs until the job fails or is ended. Later waits are only consequences."""
        pause = max(_PULSE_SECONDS, self._spec.world_size / _RANKS_A_SECOND)
        while not self._is_over():
            before = time.monotonic()
            await asyncio.sleep(pause)
            pulses = await probes.pulses(self._table)
            was_suspended = time.monotonic() - before > pause + _LAUNCHER_SUSPENDED_SECONDS
            if was_suspended or any(pulse.is_paused for pulse in pulses.values()):
                self._sampler.note_pause()
            if any(pulse.trains_alone for pulse in pulses.values()):
                self.warn_if_apart("are training, but have not formed")
            # Ask for evidence early, since a rank needs two readings to tell whether it is busy.
            if (
                any(
                    max(pulse.still_for, pulse.idle_for) >= LONG_WAIT_SECONDS / 2
                    for pulse in pulses.values()
                )
                or self._table.ranks(lambda p: p.pid) - pulses.keys()
                or self._table.ranks(lambda p: p.state is State.EXITING)
            ):
                await self._diagnose()
            else:
                self._note_no_hang()
        self._hang = None

    async def status(self, history: int = 0) -> Status:
        """`history` is how many of each rank's latest calls to add."""
        pids = {process.rank: process.pid for process in self._table}
        usages, ranks = await asyncio.gather(
            self._sampler.usages(_CPU_WINDOW_SECONDS), self._sampler.sample(with_stacks=True)
        )
        verdict = self._judge(ranks)
        is_wanted = history or verdict.kind in hangs.HANGS
        deadline = histories.REPORT_SECONDS if history else _STATUS_HISTORY_SECONDS
        known = await histories.collect(self._table, deadline) if is_wanted else {}
        found = await self._explained(verdict, ranks, known)
        for rank in found["ranks"]:
            if history and rank["rank"] in known:
                rank["history"] = history_text.as_json(known[rank["rank"]], history)
            cpu, memory = usages.get(rank["rank"], (None, None))
            rank.update(pid=pids.get(rank["rank"]), cpu_percent=cpu, memory_bytes=memory)
        return {**found, "pid": os.getpid(), "run_id": self._spec.run_id}

    def report_current_hang(self) -> None:
        if self._hang is not None:
            is_known = self._report and self._hang["verdict"]["kind"] == self._reported_kind
            self._say("\n".join(status_text.in_short(self._report if is_known else self._hang)))

    def warn_if_apart(self, what: str = "ran, but never formed") -> None:
        size = self._spec.world_size
        if self._may_be_apart and len(self._table.ranks(lambda p: p.uses_torch)) == size:
            self._may_be_apart = False
            self._say(
                f"warning: the {size} ranks {what} one process group of {size}, so each works "
                "alone. Call init_process_group, or turn on your framework's distributed mode "
                f"(Lightning: devices={size}; accelerate or Trainer on the CPU: "
                "ACCELERATE_USE_CPU=true)"
            )

    def _judge(self, ranks: dict[int, hangs.Rank]) -> hangs.Verdict:
        return hangs.judge(ranks, stall_after=self._spec.hang_after)

    async def _explained(
        self, verdict: hangs.Verdict, ranks: dict[int, hangs.Rank], known: dict[int, History]
    ) -> Status:
        if verdict.kind not in hangs.HANGS:
            return self._as_json(verdict, ranks)
        loading = {r for r in verdict.culprits if explanations.waits_for_a_batch(ranks[r])}
        for rank, workers in (await probes.workers_stacks(self._table, loading)).items():
            evidence = ranks[rank].evidence._replace(workers=workers)
            ranks[rank] = dataclasses.replace(ranks[rank], evidence=evidence)
        return self._as_json(hangs.with_cause(verdict, ranks, known), ranks)

    def _ending_option(self, verdict: hangs.Verdict, ranks: dict[int, hangs.Rank]) -> str:
        """A job that stalls may still pass, unless its own timeout would have ended it."""
        is_fatal = verdict.kind != hangs.STALL or any(map(hangs.has_timed_out, ranks.values()))
        if self._spec.exit_on_hang and is_fatal:
            return "--exit-on-hang"
        return "--exit-on-stall" if self._spec.exit_on_stall else ""

    def _as_json(self, verdict: hangs.Verdict, ranks: dict[int, hangs.Rank]) -> Status:
        found = explanations.as_json(verdict, ranks)
        hosts = {process.rank: process.host for process in self._table}
        for rank in found["ranks"]:
            rank["host"] = hosts.get(rank["rank"]) or None
        return found

    async def _diagnose(self) -> None:
        ranks = await self._sampler.sample(with_stacks=False)
        verdict = self._judge(ranks)
        if self._may_be_failing():
            return
        if verdict.kind not in hangs.HANGS:
            waiting = {
                (r, rank.evidence.progress) for r, rank in ranks.items() if rank.evidence.waits
            }
            # A rank that is being killed falls silent first.
            is_known = all(rank.state != hangs.UNRESPONSIVE for rank in ranks.values())
            self._note_no_hang(has_moved=is_known and not waiting & self._reported)
            return
        earlier, self._hang = self._hang, self._as_json(verdict, ranks)
        waits = {(rank, ranks[rank].evidence.progress) for rank in verdict.waiters or ranks}
        if waits & self._reported:  # the same hang, which more ranks may have joined
            self._reported |= waits
        else:
            self._reported, self._reported_kind = set(), ""
        is_long = verdict.seconds >= self._spec.hang_after
        if verdict.kind == hangs.DEADLOCK:
            is_due = self._reported_kind != hangs.DEADLOCK
        else:
            is_new_kind = self._reported_kind == hangs.STALL != verdict.kind
            is_due = (is_new_kind or not self._reported_kind) and is_long
        if verdict.kind == hangs.STALL and self._ending_option(verdict, ranks):
            is_due = True  # again, now that a lifted timeout has run out
        # Ranks are not sampled at one instant, so a verdict must be reached more than once.
        if is_due and earlier and earlier["verdict"]["kind"] == verdict.kind:
            ranks = await self._sampler.sample(with_stacks=True)
            if (confirmed := self._judge(ranks)).kind == verdict.kind:
                known = await histories.collect(self._table, histories.REPORT_SECONDS)
                self._hang = self._report = await self._explained(confirmed, ranks, known)
                self._reported, self._reported_kind = waits, verdict.kind
                self.report_current_hang()
                self._on_hang(
                    status_text.headline(self._hang), self._ending_option(confirmed, ranks)
                )
        # A stall may end by itself, so it does not pause a scripted prompt.
        if self._reported_kind not in ("", hangs.STALL) and (
            verdict.kind == hangs.DEADLOCK or is_long
        ):
            self._while_hung(verdict.kind)

    def _note_no_hang(self, has_moved: bool = True) -> None:
        self._hang = None
        if has_moved and self._reported:
            has_survivor = self._table.ranks(lambda p: p.pid) & {r for r, _ in self._reported}
            self._reported, self._reported_kind = set(), ""
            if has_survivor and not self._is_over():
                self._say("that wait has ended, and the job goes on")
