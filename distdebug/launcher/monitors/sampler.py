"""Finds out what state each rank is in, also one that cannot answer."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from distdebug.diagnosis import hangs
from distdebug.diagnosis.hangs import Rank
from distdebug.launcher.ranks.probes import Probes
from distdebug.model.hang_evidence import HangEvidence
from distdebug.model.snapshot import Frame
from distdebug.model.spec import JobSpec
from distdebug.model.wire import STACK_SIGNAL, Message
from distdebug.supervisor import faults, usage

_STACK_SECONDS = 0.1


class Sampler:
    def __init__(
        self,
        spec: JobSpec,
        probes: Probes,
        held: Callable[[], Mapping[int, str]],
        read_stack: Callable[[int], str],
    ) -> None:
        """`held` gives the ranks that wait for the user, each with a reason or none."""
        self._spec = spec
        self._probes = probes
        self._held = held
        self._read_stack = read_stack
        self.pids: dict[int, int] = {}  # under `serve`, another machine's: never signal those
        self.hosts: dict[int, str] = {}
        self.remote: dict[int, socket.socket] = {}  # urgent data on one raises SIGURG in its rank
        self._lost: set[int] = set()
        self._ended_at: dict[int, float] = {}
        self._finished: dict[int, str] = {}
        self._paused_at = 0.0
        # Since when a rank is silent, and where.
        self._dumps: dict[int, tuple[float, list[Frame]]] = {}

    @property
    def has_ended_scripts(self) -> bool:
        return bool(self._ended_at.keys() - self._finished.keys())

    def hear(self, rank: int, message: Message) -> None:
        kind = message["kind"]
        if kind == "ready":
            self.pids[rank] = message["pid"]
        elif kind == "ended":
            self._ended_at[rank] = time.monotonic()
        elif kind == "linger":
            self._finished[rank] = "keeps the store for the other ranks"

    def rank_exited(self, rank: int, how: str) -> None:
        self.pids.pop(rank, None)
        self._finished[rank] = how

    def note_guest(self, rank: int, host: str) -> None:
        self.hosts[rank] = host
        self._lost.discard(rank)
        self._finished.pop(rank, None)
        self._ended_at.pop(rank, None)

    def rank_lost(self, rank: int) -> None:
        self.pids.pop(rank, None)
        self._lost.add(rank)

    async def usages(self, window: float) -> dict[int, tuple[float | None, int | None]]:
        """Percent of a core over the next `window` seconds, and resident bytes."""
        pids = dict(self.pids)
        before = await self._read_usages(pids)
        await asyncio.sleep(window)
        after = await self._read_usages(pids) if before else {}
        return {r: (usage.percent(before[r], after[r]), after[r][2]) for r in before.keys() & after}

    async def _read_usages(self, pids: Mapping[int, int]) -> Mapping[int, Sequence[Any]]:
        if self._spec.is_served:
            return await self._probes.usages()
        return {rank: found for rank, pid in pids.items() if (found := usage.read(pid))}

    def note_pause(self) -> None:
        """Time spent waiting for the user is no part of a hang."""
        self._paused_at = time.monotonic()

    async def observe(self, with_stacks: bool) -> dict[int, Rank]:
        """A silent rank's stack costs it a signal, so that is sent only when it will be shown."""
        surveys = await self._probes.surveys()
        if with_stacks:
            answering = {rank for rank, survey in surveys.items() if not survey.is_partial}
            await self._dump_stacks(self.pids.keys() - answering - self._finished.keys())
        held = self._held()
        if held or any(survey.is_paused for survey in surveys.values()):
            self.note_pause()
        silent = HangEvidence(is_partial=True)
        ranks = range(self._spec.world_size)
        return {rank: self._classify(rank, surveys.get(rank, silent), held) for rank in ranks}

    def _classify(self, rank: int, survey: HangEvidence, held: Mapping[int, str]) -> Rank:
        now, answered = time.monotonic(), not survey.is_partial
        if rank in self._finished:
            last = survey if answered else HangEvidence()
            return Rank(hangs.FINISHED, last, 0, self._finished[rank], answered)
        if rank in self._lost:
            return Rank(hangs.LOST, detail="its machine no longer answers", has_answered=False)
        if rank not in self.pids:
            detail = "" if rank in self._probes.peers else "not joined"
            return Rank(hangs.STARTING, detail=detail, has_answered=False)
        since_pause, silent_since = now - self._paused_at, self._probes.silent_since(rank)
        if not answered:
            dumped_in, stack = self._dumps.get(rank, (0.0, []))
            stack = stack if dumped_in == silent_since else []
            survey = survey._replace(stack=stack, still_for=now - silent_since)
        if rank in held or survey.is_paused:
            return Rank(hangs.PAUSED, survey, 0, held.get(rank, ""), answered)
        silent_for = min(now - silent_since, since_pause)
        if not answered and self._is_suspended(rank):
            return Rank(hangs.SUSPENDED, survey, max(silent_for, 0), "stopped by a signal", False)
        if survey.waits:
            detail = "" if answered else "it holds the GIL, and so does not answer"
            return Rank(hangs.WAITING, survey, min(survey.still_for, since_pause), detail, answered)
        if rank in self._ended_at:
            seconds = min(now - self._ended_at[rank], since_pause)
            return Rank(hangs.EXITING, survey, seconds, "its script has ended", answered)
        if not answered:
            detail = "not answering (native code may hold the GIL)"
            return Rank(hangs.UNRESPONSIVE, survey, silent_for, detail, False)
        return Rank(hangs.RUNNING, survey)

    def _is_suspended(self, rank: int) -> bool:
        return not self._spec.is_served and usage.is_suspended(self.pids[rank])

    async def _dump_stacks(self, silent: set[int]) -> None:
        asked = [rank for rank in silent if not self._is_suspended(rank)]
        for rank in asked:
            self._read_stack(rank)  # one that came too late
            with contextlib.suppress(OSError):
                if not self._spec.is_served:
                    os.kill(self.pids[rank], getattr(signal, STACK_SIGNAL))
                elif rank in self.remote:
                    self.remote[rank].send(b"!", socket.MSG_OOB)
        if asked:
            await asyncio.sleep(_STACK_SECONDS)
        for rank in asked:
            if stack := faults.parse_stack(self._read_stack(rank)):
                self._dumps[rank] = (self._probes.silent_since(rank), stack)
