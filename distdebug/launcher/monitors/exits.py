"""Watches how the ranks end, and decides when the job is over and who is to blame."""

from __future__ import annotations

import asyncio
import contextlib
import signal
import time
from collections.abc import Callable, Set

from distdebug.diagnosis import waits
from distdebug.launcher.ranks.probes import Probes
from distdebug.launcher.ranks.rendezvous import Rendezvous
from distdebug.model.failure import Crash
from distdebug.model.ranks import name_ranks
from distdebug.model.snapshot import Operation, Snapshot
from distdebug.model.spec import JobSpec
from distdebug.model.wire import Message
from distdebug.supervisor import blame
from distdebug.supervisor.blame import Ending, Failure

# After a failure: time for the other ranks' news, which may hold the real cause.
SETTLE_SECONDS = 1.0
# ... and for the failed rank's own `finally` blocks and exit handlers.
CLEAN_UP_SECONDS = 5.0
# A rank that exits first may have done its part in a collective that is just finishing.
STRANDED_SECONDS = 5.0
# A rank that takes an error into destroy_process_group has failed after this long without a peer.
DESTROYING_SECONDS = 2.0
_POLL_SECONDS = {"failed": 0.25, "ending": 0.5, "running": 3.0}


class ExitMonitor:
    def __init__(
        self,
        spec: JobSpec,
        probes: Probes,
        stopped: Callable[[], Set[int]],
        is_deadlocked: Callable[[], bool],
        say: Callable[[str], None],
    ) -> None:
        self._spec = spec
        self._probes = probes
        self._stopped = stopped
        self._is_deadlocked = is_deadlocked
        self._say = say
        self._meeting = Rendezvous(spec.world_size, probes)
        self._endings: dict[int, Ending] = {}  # in the order heard
        self._conflict: Failure | None = None
        self.lost: set[int] = set()  # they may be training on
        self._stranded_since: dict[tuple[int, int], float] = {}
        self._unwinding_since: dict[tuple[int, int], float] = {}
        # Ranks that are in destroy_process_group with an error, each with whether it is uncaught.
        self._destroying: dict[int, tuple[Ending, bool]] = {}
        self._destroying_since: dict[int, float] = {}
        self._changed = asyncio.Event()

    def hear(self, rank: int, message: Message) -> None:
        kind = message["kind"]
        crash = Crash.from_wire(message["crash"]) if message.get("crash") else None
        if kind == "ended":
            raised, held = message.get("raised", False), message.get("held", False)
            self._endings[rank] = Ending(rank, message["code"], crash, raised, held=held)
        elif kind == "destroying":
            ending = Ending(rank, message["code"], crash, raised=crash is not None)
            self._destroying_since.pop(rank, None)
            self._destroying[rank] = (ending, message["is_fatal"])
        elif kind == "destroyed":
            self._destroying.pop(rank, None)
        elif kind in ("released", "parked"):
            self._endings[rank].held = False
        elif kind == "linger":
            self._meeting.linger(rank, message)
        elif kind == "joined":
            self._meeting.joined(rank)
        elif kind == "joining" and (problem := self._meeting.join(rank, message)):
            headline = f"init_process_group cannot work: {problem}"
            self.fail(Failure(rank, headline, 1))
        self._changed.set()

    @property
    def is_failing(self) -> bool:
        return self._conflict is not None or self.has_failed_rank

    @property
    def has_failed_rank(self) -> bool:
        return any(ending.code != 0 for ending in self._endings.values())

    @property
    def may_be_failing(self) -> bool:
        """Whether a rank is about to be found to have failed, which explains the others' waits."""
        return bool(self._destroying_since.keys() & self._destroying.keys())

    def fail(self, verdict: Failure) -> None:
        """For a cause that the launcher has found itself."""
        self._conflict = self._conflict or verdict
        self._changed.set()

    def exited(self, rank: int, code: int, abort: Crash | None = None) -> Ending:
        """`abort` is why NCCL's watchdog has aborted the rank, if it has."""
        ending = self._endings.get(rank)
        if ending is None and rank in self._destroying and code != 0:
            ending = self._endings[rank] = self._destroying[rank][0]
        self._destroying.pop(rank, None)
        if ending is None or (ending.code == 0 and code != 0):  # an exit handler can still fail
            self._endings.pop(rank, None)
            ending = self._endings[rank] = Ending(rank, code, abort)
            if abort is not None:
                calls = self._probes.last_calls.read(rank).awaited
                ending.last_calls = tuple(call.as_operation() for call in calls)
        ending.exited, ending.held = True, False
        self._meeting.joined(rank)
        self._changed.set()
        return ending

    def vanished(self, guess: Ending) -> Ending:
        """A rank that is not our child has closed its channel. Its own word beats a guess."""
        known = self._endings.get(guess.rank)
        if known is None:
            known = self._endings[guess.rank] = guess
        is_crash = guess.code < 0 and not guess.by_its_launcher
        return self.exited(guess.rank, guess.code if is_crash else known.code)

    def learn_exit_code(self, rank: int, code: int) -> None:
        if (ending := self._endings.get(rank)) and ending.how:
            ending.code, ending.how, ending.by_its_launcher = code, "", code == -signal.SIGTERM
        self.exited(rank, code)

    def forget(self, rank: int) -> None:
        self._endings.pop(rank, None)
        self.lost.discard(rank)

    def has_ended(self, rank: int) -> bool:
        return rank in self._endings

    def lose(self, rank: int) -> None:
        self.lost.add(rank)
        self._changed.set()

    def known_failure(self) -> Failure | None:
        """For a job that is stopped before the verdict is in, as from a post-mortem."""
        if any(ending.code != 0 and not ending.lost_peer for ending in self._endings.values()):
            return self._blame({})
        return blame.judge(
            [ending for ending, is_fatal in self._destroying.values() if is_fatal], {}
        )

    def _blame(self, snapshots: dict[int, Snapshot]) -> Failure | None:
        """A lost rank is at fault only if the others have failed for want of it."""
        lost = [Ending(rank, 1, how=blame.LOST) for rank in sorted(self.lost)]
        failures = [ending for ending in self._endings.values() if ending.code != 0]
        is_missed = failures and all(e.lost_peer or e.by_its_launcher for e in failures)
        destroying = [e for r, (e, _) in self._destroying.items() if r not in self._endings]
        others = [*(lost if is_missed else ()), *(destroying if is_missed else ())]
        return blame.judge([*self._endings.values(), *others], snapshots)

    async def wait(self) -> Failure | None:
        """None if every rank succeeded."""
        failed_at: float | None = None
        while self._conflict is None:
            self._changed.clear()
            endings = list(self._endings.values())
            if sum(ending.exited for ending in endings) + len(self.lost) == self._spec.world_size:
                return self._blame({})
            phase = (
                "failed"
                if any(e.code != 0 for e in endings)
                else "ending"
                if endings or self._destroying
                else "running"
            )
            if phase == "failed" or len(endings) == self._spec.world_size:
                self._meeting.release_hosts()
            verdict = None
            if any(ending.held for ending in endings):
                failed_at = None
            elif phase == "failed":
                failed_at = failed_at or time.monotonic()
                verdict = await self._judge(time.monotonic() - failed_at)
            elif phase == "ending":
                snapshots = await self._snapshots()
                self._meeting.release_if_missed(snapshots)
                self._tell_of_unwinding(snapshots)
                verdict = self._failure_in_destroy(snapshots) or self._abandonment(snapshots)
            if verdict is not None:
                return verdict
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _POLL_SECONDS[phase])
            if phase == "running" and not self._changed.is_set():
                self._tell_of_unwinding(await self._probes.snapshots_if_unwinding())
        return self._conflict

    async def _judge(self, waited: float) -> Failure | None:
        if waited < SETTLE_SECONDS:
            return None
        snapshots = await self._snapshots()
        stopped = self._stopped()
        verdict = self._blame(
            {r: s for r, s in snapshots.items() if r not in stopped or s.left_group}
        )
        assert verdict is not None
        culprit = self._endings.get(verdict.rank)
        if verdict.rank in self.lost or verdict.is_late or (culprit is not None and culprit.exited):
            return verdict
        # Peers that lose a rank while the user steps through its clean-up must not end the look.
        if verdict.rank in self._stopped() or any(e.held for e in self._endings.values()):
            return None
        if self._spec.post_mortem and culprit is None and verdict.traceback:
            self._say(
                f"rank {verdict.rank} raised {verdict.headline}; it is held once it has cleaned up"
            )
            return None
        if waited < CLEAN_UP_SECONDS:
            self._say(
                f"the job has failed; rank {verdict.rank} gets {CLEAN_UP_SECONDS:g} s to clean up"
            )
            return None
        return verdict

    def _failure_in_destroy(self, snapshots: dict[int, Snapshot]) -> Failure | None:
        """On gloo such a rank would have gone on to fail, or its peers would have lost it."""
        now, size = time.monotonic(), self._spec.world_size
        needed = {peer for rank in snapshots for peer in waits.awaited(rank, snapshots, size)}
        stuck = [
            rank
            for rank, (_, is_fatal) in self._destroying.items()
            if (is_fatal or rank in needed)
            and waits.awaited(rank, snapshots, size)
            and not self._stopped()
        ]
        self._destroying_since = {rank: self._destroying_since.get(rank, now) for rank in stuck}
        if any(now - since >= DESTROYING_SECONDS for since in self._destroying_since.values()):
            return blame.judge([self._destroying[rank][0] for rank in stuck], {})
        return None

    def _abandonment(self, snapshots: dict[int, Snapshot]) -> Failure | None:
        """No connection breaks before the ranks have met, and NCCL may never notice one."""
        now = time.monotonic()
        counts = {rank: self._probes.last_calls.read(rank).issued for rank in self._endings}
        found = waits.stranded(self._endings.keys(), snapshots, self._spec.world_size, counts)
        waiting = [(rank, snapshots[rank].progress) for rank in found]
        self._stranded_since = {key: self._stranded_since.get(key, now) for key in waiting}
        for (rank, _), since in self._stranded_since.items():
            wait = snapshots[rank].blocked_in
            if wait is None or now - since < STRANDED_SECONDS:
                continue
            missing = [ending for ending in self._endings.values() if ending.rank in found[rank]]
            victims = {other for other in found if _is_same(snapshots[other].blocked_in, wait)}
            gone = [ending.rank for ending in missing if ending.exited]
            if gone and not self._is_deadlocked():
                return blame.abandoned(gone[0], victims, wait.name)
            if not gone:
                self._say(
                    f"{name_ranks(victims, 'waits', 'wait')} in {wait.name} "
                    f"for rank {missing[0].rank}, whose script has ended; "
                    "a thread or an exit handler keeps its process alive"
                )
        return None

    def _tell_of_unwinding(self, snapshots: dict[int, Snapshot]) -> None:
        """`finally: dist.barrier()` can hang a job before anyone has seen the error."""
        now = time.monotonic()
        stuck = [(r, s.progress) for r, s in snapshots.items() if s.blocked_in and s.handling]
        self._unwinding_since = {key: self._unwinding_since.get(key, now) for key in stuck}
        for (rank, _), since in self._unwinding_since.items():
            wait, crash = snapshots[rank].blocked_in, snapshots[rank].handling
            if wait and crash and now - since >= STRANDED_SECONDS and not self._stopped():
                self._say(
                    f"rank {rank} has waited {STRANDED_SECONDS:g} s in {wait.name} at "
                    f"{snapshots[rank].where} while handling {crash.summary}{crash.at}"
                )

    async def _snapshots(self) -> dict[int, Snapshot]:
        snapshots = await self._probes.snapshots()
        return {rank: snapshot for rank, snapshot in snapshots.items() if rank not in self._endings}


def _is_same(wait: Operation | None, other: Operation) -> bool:
    """On a GPU, ranks that wait for the same peer can be at different numbers."""
    return wait is not None and wait._replace(number=None) == other._replace(number=None)
