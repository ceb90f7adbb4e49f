"""Watches how the ranks end, and decides when the job is over and who is to blame."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Set

from distdebug.diagnosis import joining, waits
from distdebug.launcher.probes import Probes
from distdebug.model.failure import Crash
from distdebug.model.snapshot import Claim, Snapshot
from distdebug.model.wire import Message
from distdebug.supervisor import blame
from distdebug.supervisor.blame import Ending, Verdict

# After a failure: time for the other ranks' news, which may hold the real cause.
SETTLE_SECONDS = 1.0
# ... and for the failed rank's own `finally` blocks and exit handlers.
CLEAN_UP_SECONDS = 5.0
# A rank that exits first may have done its part in a collective that is just finishing.
STRANDED_SECONDS = 5.0
_POLL_SECONDS = 0.25


class Outcome:
    def __init__(
        self,
        world_size: int,
        probes: Probes,
        stopped: Callable[[], Set[int]],
        say: Callable[[str], None],
    ) -> None:
        self._world_size = world_size
        self._probes = probes
        self._stopped = stopped
        self._say = say
        self._endings: dict[int, Ending] = {}  # in the order heard
        self._claims: dict[int, Claim] = {}
        self._conflict: Verdict | None = None
        self._stranded_since: dict[tuple[int, int], float] = {}
        self._changed = asyncio.Event()

    def hear(self, rank: int, message: Message) -> None:
        kind = message["kind"]
        if kind == "ended":
            crash = Crash(*message["crash"]) if message.get("crash") else None
            raised, held = message.get("raised", False), message.get("held", False)
            self._endings[rank] = Ending(rank, message["code"], crash, raised, held=held)
        elif kind in ("released", "parked"):
            self._endings[rank].held = False
        elif kind == "joined":
            self._claims.pop(rank, None)
        elif kind == "joining":
            self._claims[rank] = Claim(*message["claim"])
            if problem := joining.conflict(rank, self._claims, self._world_size):
                headline = f"init_process_group cannot work: {problem}"
                self._conflict = self._conflict or Verdict(rank, headline, 1)
            else:
                self._probes.peers[rank].reply(message)
        self._changed.set()

    def exited(self, rank: int, code: int) -> Ending:
        ending = self._endings.get(rank)
        if ending is None or (ending.code == 0 and code != 0):  # an exit handler can still fail
            self._endings.pop(rank, None)
            ending = self._endings[rank] = Ending(rank, code)
        ending.exited, ending.held = True, False
        self._claims.pop(rank, None)
        self._changed.set()
        return ending

    async def wait(self) -> Verdict | None:
        """None if every rank succeeded."""
        failed_at: float | None = None
        while self._conflict is None:
            self._changed.clear()
            exited = {rank for rank, ending in self._endings.items() if ending.exited}
            if len(exited) == self._world_size:
                return blame.judge(list(self._endings.values()), {})
            has_failed = any(ending.code != 0 for ending in self._endings.values())
            if any(ending.held for ending in self._endings.values()):
                failed_at = None
            elif has_failed:
                failed_at = failed_at or time.monotonic()
                if verdict := await self._judge(time.monotonic() - failed_at):
                    return verdict
            elif exited and (verdict := self._abandonment(exited, await self._snapshots())):
                return verdict
            with contextlib.suppress(asyncio.TimeoutError):
                timeout = _POLL_SECONDS * (1 if has_failed else 4) if self._endings else None
                await asyncio.wait_for(self._changed.wait(), timeout)
        return self._conflict

    async def _judge(self, waited: float) -> Verdict | None:
        if waited < SETTLE_SECONDS:
            return None
        snapshots = await self._snapshots()
        verdict = blame.judge(list(self._endings.values()), snapshots)
        assert verdict is not None
        culprit = self._endings.get(verdict.rank)
        if culprit is not None and culprit.exited:
            return verdict
        # Peers that lose a rank while the user steps through its clean-up must not end the look.
        if verdict.rank in self._stopped() or any(e.held for e in self._endings.values()):
            return None
        if waited < CLEAN_UP_SECONDS:
            self._say(
                f"the job has failed; rank {verdict.rank} gets {CLEAN_UP_SECONDS:g} s to clean up"
            )
            return None
        return verdict

    def _abandonment(self, exited: Set[int], snapshots: dict[int, Snapshot]) -> Verdict | None:
        """No connection breaks before the ranks have met, and NCCL may never notice one."""
        now = time.monotonic()
        found = waits.stranded(exited, snapshots, self._world_size)
        waiting = [(rank, snapshots[rank].progress) for rank in found]
        self._stranded_since = {key: self._stranded_since.get(key, now) for key in waiting}
        for (rank, _), since in self._stranded_since.items():
            wait = snapshots[rank].blocked_in
            if wait is not None and now - since >= STRANDED_SECONDS:
                first = next(gone for gone in self._endings if gone in found[rank])
                victims = {other for other in found if snapshots[other].blocked_in == wait}
                return blame.abandoned(first, victims, wait.name)
        return None

    async def _snapshots(self) -> dict[int, Snapshot]:
        snapshots = await self._probes.snapshots()
        return {rank: snapshot for rank, snapshot in snapshots.items() if rank not in self._endings}
