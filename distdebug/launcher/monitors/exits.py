"""Watches how the ranks end, and decides when the job is over and who is to blame."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import signal
import time
from collections.abc import Callable, Set

from distdebug.diagnosis import clean_up, waits
from distdebug.launcher.ranks import last_calls, probes
from distdebug.launcher.ranks.rendezvous import Rendezvous
from distdebug.launcher.ranks.table import Process, ProcessTable, State
from distdebug.model.failure import Crash
from distdebug.model.messages.from_rank import Destroyed, Destroying, Ended, RendezvousBegun
from distdebug.model.ranks import name_ranks
from distdebug.model.snapshot import Operation, Snapshot
from distdebug.model.spec import JobSpec
from distdebug.model.wire import Reply
from distdebug.supervisor import blame
from distdebug.supervisor.blame import Ending, Failure

# After a failure: time for the other ranks' reports, which may hold the real cause.
SETTLE_SECONDS = 1.0
# After a failure: time for the failed rank to exit, even if it waits for a peer. It gets --grace
# if it is working on its `finally` blocks and exit handlers.
CLEAN_UP_SECONDS = 5.0
# A peer that was cleaning up this recently still counts, since a collective can look stuck briefly.
_STILL_CLEANING_SECONDS = 1.0
# How long a wait must last to count as stuck. A rank that exits first may have done its part in a
# collective that is just finishing.
STRANDED_SECONDS = 5.0
# A rank that enters destroy_process_group with an exception in flight counts as failed once it has
# waited this long for a peer.
DESTROYING_SECONDS = 2.0
_POLL_SECONDS = {"failed": 0.25, "ending": 0.5, "running": 3.0}


class ExitMonitor:
    """Owns the decision that one run is over, and its first cause."""

    def __init__(
        self,
        spec: JobSpec,
        table: ProcessTable,
        stopped: Callable[[], Set[int]],
        is_deadlocked: Callable[[], bool],
        say: Callable[[str], None],
    ) -> None:
        self._spec = spec
        self._table = table
        self._stopped = stopped
        self._is_deadlocked = is_deadlocked
        self._say = say
        self.rendezvous = Rendezvous(spec.world_size)
        self._own_finding: Failure | None = None
        # When each wait was first seen, by rank and progress.
        self._stranded_since: dict[tuple[int, int], float] = {}
        self._unwinding_since: dict[tuple[int, int], float] = {}
        self._changed = asyncio.Event()
        self._cleaned_at: dict[int, float] = {}  # after a failure, by rank
        self._has_named = False  # the peers that are cleaning up
        self.signalled: set[Process] = set()  # children that their parent has told to stop

    @property
    def is_failing(self) -> bool:
        return self._own_finding is not None or self.has_failed_rank

    @property
    def has_failed_rank(self) -> bool:
        return any(process.ending and process.ending.code != 0 for process in self._table)

    @property
    def may_be_failing(self) -> bool:
        """Whether a rank is stuck in destroy_process_group with an error, and about to be blamed.

        That failure would explain the other ranks' waits, so they are not reported as a hang.
        """
        return any(p.destroying and p.stuck_destroying_since is not None for p in self._table)

    @property
    def lost(self) -> set[int]:
        return self._table.ranks(lambda process: process.state is State.LOST)

    def handle_released(self, process: Process, message: object, reply: Reply) -> None:
        if process.ending is not None:
            process.ending.held = False
        self.note_change()

    def handle_destroying(self, process: Process, message: Destroying, reply: Reply) -> None:
        process.destroying, process.stuck_destroying_since = message, None
        if process.ending is None:
            process.ended_at = time.monotonic()
        self.note_change()

    def handle_destroyed(self, process: Process, message: Destroyed, reply: Reply) -> None:
        process.destroying = None
        self.note_change()

    def handle_rendezvous(self, process: Process, message: RendezvousBegun, reply: Reply) -> None:
        if problem := self.rendezvous.begin(process, message.arguments, reply):
            self.fail(Failure(process.rank, f"init_process_group cannot work: {problem}", 1))

    def handle_rendezvous_end(self, process: Process, message: object, reply: Reply) -> None:
        process.has_group = True
        self.rendezvous.end(process.rank)

    def note_change(self) -> None:
        self._changed.set()

    def fail(self, failure: Failure) -> None:
        """End the run over a cause that is not a rank's exit."""
        self._own_finding = self._own_finding or failure
        self.note_change()

    def script_ended(self, process: Process, ended: Ended) -> None:
        ending = Ending(
            process.id.rank or 0,
            ended.code,
            ended.crash,
            ended.raised,
            held=ended.held,
            exit_place=ended.exit_place,
        )
        self._record(process, ending, is_new=process.ending is None)

    def exited(self, process: Process, code: int, abort: Crash | None = None) -> Ending:
        """Record an exit. `abort` is the reason, if gloo or NCCL has aborted the rank."""
        ending = process.ending or (_in_destroy(process) if code != 0 else None)
        if ending is None or (ending.code == 0 and code != 0):  # an exit handler can still fail
            ending = Ending(process.id.rank or 0, code, abort)
            if abort is not None:
                calls = last_calls.read(process).awaited
                ending.last_calls = tuple(call.as_operation() for call in calls)
        elif code >= 0:  # the script's excepthook or exit handler can exit with another code
            ending.code = code
        ending.exited, ending.held, process.destroying = True, False, None
        self._record(process, ending, is_new=ending is not process.ending)
        if process.is_rank:
            self.rendezvous.end(process.rank)
        return ending

    def disconnected(self, process: Process, guess: Ending) -> Ending:
        """Record an exit whose code we cannot see. The rank's own report overrides `guess`."""
        known = process.ending or guess
        self._record(process, known, is_new=known is guess)
        is_crash = guess.code < 0 and not guess.by_its_launcher
        return self.exited(process, guess.code if is_crash else known.code)

    def learn_exit_code(self, process: Process, code: int) -> None:
        """Replace a silent rank's guessed ending with the exit code that its parent has reaped."""
        if (ending := process.ending) and ending.how:
            ending.code, ending.how, ending.by_its_launcher = code, "", code == -signal.SIGTERM
        self.exited(process, code)

    def known_failure(self) -> Failure | None:
        """The first cause so far, for a job that is stopped early, as from a post-mortem."""
        if any(ending.code != 0 and not ending.lost_peer for ending in self._endings()):
            return self._blame({})
        fatal = [p for p in self._in_order() if p.destroying and p.destroying.is_fatal]
        return blame.judge(list(filter(None, map(_in_destroy, fatal))), {})

    def failure_so_far(self) -> Failure | None:
        """As `known_failure`, and once every rank has ended, whatever else `wait` would blame."""
        is_complete = all(process.ending for process in self._table)
        return self._blame({}) if is_complete else self.known_failure()

    def _record(self, process: Process, ending: Ending, is_new: bool) -> None:
        process.ending = ending
        if is_new:
            process.ended_at = time.monotonic()
        if not (process.is_rank or self.is_failing) and (failure := blame.judge([ending], {})):
            self.fail(dataclasses.replace(failure, rank=None))
        self.note_change()

    def _endings(self) -> list[Ending]:
        return [process.ending for process in self._in_order() if process.ending]

    def _in_order(self) -> list[Process]:
        """The ranks, in the order that the launcher learned of their endings."""
        return sorted(self._table, key=lambda process: process.ended_at)

    def _blame(self, snapshots: dict[int, Snapshot]) -> Failure | None:
        """Find the first failure. A lost rank is blamed only if all failures are secondary."""
        lost = [Ending(rank, 1, how=blame.LOST) for rank in sorted(self.lost)]
        endings = self._endings()
        failures = [ending for ending in endings if ending.code != 0]
        if failures and all(e.lost_peer or e.by_its_launcher for e in failures):
            endings += lost
            endings += filter(None, (_in_destroy(p) for p in self._in_order() if p.ending is None))
        return blame.judge(endings, snapshots)

    async def wait(self) -> Failure | None:
        """Wait until the run is over. Return its first failure, or None if every rank succeeded."""
        failed_at: float | None = None
        while self._own_finding is None:
            self._changed.clear()
            endings = self._endings()
            if sum(ending.exited for ending in endings) + len(self.lost) == self._spec.world_size:
                return self._blame({})
            if self.has_failed_rank:
                phase = "failed"
            elif endings or any(process.destroying for process in self._table):
                phase = "ending"
            else:
                phase = "running"
            if phase == "failed" or len(endings) == self._spec.world_size:
                self.rendezvous.release_hosts()
            failure = None
            if any(ending.held for ending in endings):
                failed_at = None
            elif phase == "failed":
                failed_at = failed_at or time.monotonic()
                failure = await self._judge(time.monotonic() - failed_at)
            elif phase == "ending":
                snapshots = await self._snapshots()
                self.rendezvous.release_if_missed(snapshots)
                self._report_unwinding(snapshots)
                if len(endings) == self._spec.world_size:
                    snapshots = last_calls.left_unmatched(self._table)
                failure = self._failure_in_destroy(snapshots) or self._abandonment(snapshots)
            if failure is not None:
                return failure
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _POLL_SECONDS[phase])
            if phase == "running" and not self._changed.is_set():
                self._report_unwinding(await probes.snapshots_if_unwinding(self._table))
        return self._own_finding

    async def _judge(self, waited: float) -> Failure | None:
        if waited < SETTLE_SECONDS:
            return None
        answers = await probes.snapshots(self._table)
        snapshots = self._of_running(answers)
        stopped = self._stopped()
        failure = self._blame(
            {r: s for r, s in snapshots.items() if r not in stopped or s.left_group}
        )
        assert failure is not None
        culprit = next((e for e in self._endings() if e.rank == failure.rank), None)
        if failure.rank in self.lost or failure.is_late or (culprit is not None and culprit.exited):
            return None if self._waits_for_clean_up(answers, None, waited) else failure
        # The job stays up while the user steps through the culprit's clean-up.
        if failure.rank in self._stopped() or any(e.held for e in self._endings()):
            return None
        if self._spec.post_mortem and culprit is None and failure.traceback:
            self._say(
                f"rank {failure.rank} raised {failure.headline}; it is held once it has cleaned up"
            )
            return None
        return None if self._waits_for_clean_up(answers, failure.rank, waited) else failure

    def _waits_for_clean_up(
        self, answers: dict[int, Snapshot], culprit: int | None, waited: float
    ) -> bool:
        """Whether to put off the signal, which would end `finally` blocks and exit handlers.

        `culprit` is the rank that has failed first, if it is still alive.
        """
        grace = self._spec.grace
        limit = CLEAN_UP_SECONDS if grace is None else grace
        cleaning = set() if grace is None else self._cleaning_up(answers, culprit)
        if waited >= limit:
            if cleaning:
                names = name_ranks(cleaning, "was", "were")
                self._say(f"{names} cut off {clean_up.out_of_time(limit)}")
            return False
        if culprit is not None:
            self._say(f"the job has failed; rank {culprit} gets {limit:g} s to clean up")
        if (
            (others := cleaning - {culprit})
            and waited >= 2 * SETTLE_SECONDS
            and not self._has_named
        ):
            self._has_named = True
            names = name_ranks(others, "gets", "get")
            self._say(f"the job has failed; {names} {limit:g} s to clean up")
        return bool(cleaning) or (culprit is not None and waited < CLEAN_UP_SECONDS)

    def _cleaning_up(self, answers: dict[int, Snapshot], culprit: int | None) -> set[int]:
        """The ranks that handle an error of their own, or run their exit handlers."""
        seen = {}
        for process in self._table:
            answer, has_ended = answers.get(process.rank), process.ending is not None
            # A silent rank is judged by its last answer. With an ending, Python is shutting down.
            is_known = process.rank in self._cleaned_at and not has_ended
            can_tell = answer is not None or is_known or process.rank == culprit
            if can_tell and process.state is not State.EXITED and process not in self.signalled:
                seen[process.rank] = clean_up.Sighting(None, Snapshot(), answer, has_ended)
        now = time.monotonic()
        self._cleaned_at |= dict.fromkeys(clean_up.cleaning_up(seen, self._spec.world_size), now)
        recent = {r for r, at in self._cleaned_at.items() if now - at < _STILL_CLEANING_SECONDS}
        return recent & seen.keys()

    def _failure_in_destroy(self, snapshots: dict[int, Snapshot]) -> Failure | None:
        """Blame a rank that is stuck in destroy_process_group with an error in flight.

        destroy_process_group blocks only on NCCL. On gloo the rank would have gone on to fail.
        """
        now, size = time.monotonic(), self._spec.world_size
        needed = {peer for rank in snapshots for peer in waits.awaited(rank, snapshots, size)}
        stuck = []
        for process in self._in_order():
            is_stuck = (
                process.destroying is not None
                and (process.destroying.is_fatal or process.rank in needed)
                and waits.awaited(process.rank, snapshots, size)
                and not self._stopped()
            )
            since = (process.stuck_destroying_since or now) if is_stuck else None
            process.stuck_destroying_since = since
            if is_stuck:
                stuck.append(process)
        if any(now - (p.stuck_destroying_since or now) >= DESTROYING_SECONDS for p in stuck):
            return blame.judge(list(filter(None, map(_in_destroy, stuck))), {})
        return None

    def _abandonment(self, snapshots: dict[int, Snapshot]) -> Failure | None:
        """Blame a rank that has exited while other ranks wait for it and get no error.

        Waiting ranks get no error before init_process_group has connected them, and often none on
        NCCL.
        """
        now = time.monotonic()
        counts = {p.rank: last_calls.read(p).issued for p in self._table if p.ending}
        found = waits.stranded(counts.keys(), snapshots, self._spec.world_size, counts)
        waiting = [(rank, snapshots[rank].progress) for rank in found]
        self._stranded_since = {key: self._stranded_since.get(key, now) for key in waiting}
        for (rank, _), since in self._stranded_since.items():
            wait = snapshots[rank].blocked_in
            if wait is None or now - since < STRANDED_SECONDS:
                continue
            missing = [ending for ending in self._endings() if ending.rank in found[rank]]
            victims = {other for other in found if _is_same(snapshots[other].blocked_in, wait)}
            gone = [ending.rank for ending in missing if ending.exited]
            if gone and not self._is_deadlocked():
                return blame.abandoned(gone[0], {r: snapshots[r].where for r in victims}, wait.name)
            if not gone:
                self._say(
                    f"{name_ranks(victims, 'waits', 'wait')} in {wait.name} "
                    f"for rank {missing[0].rank}, whose script has ended; "
                    "a thread or an exit handler keeps its process alive"
                )
        return None

    def _report_unwinding(self, snapshots: dict[int, Snapshot]) -> None:
        """Report an error in flight: `finally: dist.barrier()` can hang before it is printed."""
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
        return self._of_running(await probes.snapshots(self._table))

    def _of_running(self, snapshots: dict[int, Snapshot]) -> dict[int, Snapshot]:
        ended = self._table.ranks(lambda process: process.ending)
        return {rank: snapshot for rank, snapshot in snapshots.items() if rank not in ended}


def _in_destroy(process: Process) -> Ending | None:
    """The expected ending of a rank that is in destroy_process_group with an error in flight."""
    if (destroying := process.destroying) is None:
        return None
    return Ending(
        process.id.rank or 0, destroying.code, destroying.crash, raised=destroying.crash is not None
    )


def _is_same(wait: Operation | None, other: Operation) -> bool:
    """Compare two waits without their numbers, which on a GPU can differ for the same peer."""
    return wait is not None and wait._replace(number=None) == other._replace(number=None)
