"""Watches for hangs, tells of each once, and answers `status`."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable

from distdebug.diagnosis import explanations, hangs, status_text
from distdebug.diagnosis.status_text import Status
from distdebug.launcher.monitors.sampler import Sampler
from distdebug.launcher.ranks.probes import Probes
from distdebug.model.hang_evidence import LONG_WAIT_SECONDS
from distdebug.model.spec import JobSpec
from distdebug.model.wire import Message

_PULSE_SECONDS = 0.4
_RANKS_A_SECOND = 200  # so that a large job's watch stays cheap
_CPU_WINDOW_SECONDS = 0.15
_LAUNCHER_SUSPENDED_SECONDS = 5.0


class HangMonitor:
    def __init__(
        self,
        spec: JobSpec,
        probes: Probes,
        observer: Sampler,
        say: Callable[[str], None],
        is_over: Callable[[], bool],
        may_be_failing: Callable[[], bool],
        on_hang: Callable[[str], None],
        while_hung: Callable[[str], None],
    ) -> None:
        self._spec = spec
        self._probes = probes
        self._observer = observer
        self._say = say
        self._is_over = is_over
        self._may_be_failing = may_be_failing
        self._on_hang = on_hang
        self._while_hung = while_hung
        self._hang: Status | None = None
        self._reported: set[tuple[int, int]] = set()  # waits, by rank and progress
        self._reported_kind = ""
        self._using_torch: set[int] = set()
        self._may_be_apart = spec.world_size > 1

    @property
    def is_deadlocked(self) -> bool:
        return self._hang is not None and self._hang["verdict"]["kind"] == hangs.DEADLOCK

    def hear(self, rank: int, message: Message) -> None:
        self._observer.hear(rank, message)
        if message["kind"] == "uses_torch":
            self._using_torch.add(rank)
        elif message["kind"] == "formed":
            self._may_be_apart = False

    async def run(self) -> None:
        """The waits of a job that is ending are consequences, and are left alone."""
        pause = max(_PULSE_SECONDS, self._spec.world_size / _RANKS_A_SECOND)
        while not self._is_over():
            before = time.monotonic()
            await asyncio.sleep(pause)
            pulses = await self._probes.pulses()
            was_suspended = time.monotonic() - before > pause + _LAUNCHER_SUSPENDED_SECONDS
            if was_suspended or any(pulse["is_paused"] for pulse in pulses.values()):
                self._observer.note_pause()
            if any(pulse["trains_alone"] for pulse in pulses.values()):
                self.warn_if_apart("are training, but have not formed")
            # Surveys start early, since one tells whether a rank is busy only against the last.
            if (
                any(pulse["still_for"] >= LONG_WAIT_SECONDS / 2 for pulse in pulses.values())
                or self._observer.pids.keys() - pulses.keys()
                or self._observer.has_ended_scripts
            ):
                await self._look()
            else:
                self._note_no_hang()
        self._hang = None

    async def status(self) -> Status:
        pids = dict(self._observer.pids)
        usages, ranks = await asyncio.gather(
            self._observer.usages(_CPU_WINDOW_SECONDS), self._observer.observe(with_stacks=True)
        )
        found = self._as_json(hangs.judge(ranks), ranks)
        for rank in found["ranks"]:
            cpu, memory = usages.get(rank["rank"], (None, None))
            rank.update(pid=pids.get(rank["rank"]), cpu_percent=cpu, memory_bytes=memory)
        return {**found, "pid": os.getpid(), "run_id": self._spec.run_id}

    def tell_of_current_hang(self) -> None:
        if self._hang is not None:
            self._say("\n".join(status_text.in_short(self._hang)))

    def warn_if_apart(self, what: str = "ran, but never formed") -> None:
        size = self._spec.world_size
        if self._may_be_apart and len(self._using_torch) == size:
            self._may_be_apart = False
            self._say(
                f"warning: the {size} ranks {what} one process group of {size}, so each works "
                "alone. Call init_process_group, or turn on your framework's distributed mode "
                f"(Lightning: devices={size}; accelerate or Trainer on the CPU: "
                "ACCELERATE_USE_CPU=true)"
            )

    def _as_json(self, verdict: hangs.Verdict, ranks: dict[int, hangs.Rank]) -> Status:
        found = explanations.as_json(verdict, ranks)
        for rank in found["ranks"]:
            rank["host"] = self._observer.hosts.get(rank["rank"]) or None
        return found

    async def _look(self) -> None:
        ranks = await self._observer.observe(with_stacks=False)
        verdict = hangs.judge(ranks)
        if self._may_be_failing():
            return
        if verdict.kind not in hangs.HANGS:
            waiting = {(r, rank.survey.progress) for r, rank in ranks.items() if rank.survey.waits}
            # A rank that is being killed falls silent first.
            is_known = all(rank.state != hangs.UNRESPONSIVE for rank in ranks.values())
            self._note_no_hang(has_moved=is_known and not waiting & self._reported)
            return
        earlier, self._hang = self._hang, self._as_json(verdict, ranks)
        waits = {(rank, ranks[rank].survey.progress) for rank in verdict.waiters or ranks}
        if waits & self._reported:  # the same hang, which more ranks may have joined
            self._reported |= waits
        else:
            self._reported, self._reported_kind = set(), ""
        is_long = verdict.seconds >= self._spec.hang_after
        if verdict.kind == hangs.DEADLOCK:
            is_due = self._reported_kind != hangs.DEADLOCK
        else:
            is_due = not self._reported_kind and is_long
        # Ranks are not surveyed at one instant, so a verdict must be reached more than once.
        if is_due and earlier and earlier["verdict"]["kind"] == verdict.kind:
            ranks = await self._observer.observe(with_stacks=True)
            if (confirmed := hangs.judge(ranks)).kind == verdict.kind:
                self._reported, self._reported_kind = waits, verdict.kind
                self._hang = self._as_json(confirmed, ranks)
                self.tell_of_current_hang()
                self._on_hang(status_text.headline(self._hang))
        if self._reported_kind and (verdict.kind == hangs.DEADLOCK or is_long):
            self._while_hung(verdict.kind)

    def _note_no_hang(self, has_moved: bool = True) -> None:
        self._hang = None
        if has_moved and self._reported:
            has_survivor = any(rank in self._observer.pids for rank, _ in self._reported)
            self._reported, self._reported_kind = set(), ""
            if has_survivor and not self._is_over():
                self._say("that wait has ended, and the job goes on")
