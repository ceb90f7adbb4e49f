"""Follows the ranks that the command of `exec` starts. Each of the command's jobs is a run."""

from __future__ import annotations

import asyncio
import dataclasses
import signal
import time
from collections.abc import Callable
from typing import final

from distdebug.aio import Tasks
from distdebug.host import open_files
from distdebug.launcher.jobs.run import Run
from distdebug.launcher.jobs.stopping import Stopping
from distdebug.launcher.ranks import admission, probes
from distdebug.launcher.ranks.admission import Claim, Holder, Kin, Place
from distdebug.launcher.ranks.child_server import Child
from distdebug.launcher.ranks.table import Process
from distdebug.launcher.reporter import Reporter
from distdebug.model.errors import UsageError
from distdebug.model.following import Arrival
from distdebug.model.limits import ABSENT_RANK_SECONDS
from distdebug.model.rank_setup import FOUND
from distdebug.model.ranks import MAX_RANKS, name_ranks
from distdebug.model.spec import JobSpec
from distdebug.supervisor import process_tree
from distdebug.supervisor.blame import Failure
from distdebug.supervisor.plan import setup_for
from distdebug.supervisor.processes import DESCRIPTORS_PER_RANK, Processes

_POLL_SECONDS = 0.1
_OVERLAP_SECONDS = 2.0  # for the ranks of one job to exit, when those of the next have started
_STRANDED_SECONDS = 3.0  # for a launcher to end a failed rank's waiting peers


@final
class FoundRanks:
    """Owns the series of runs of one start of the command. `run` is the current one."""

    def __init__(
        self,
        spec: JobSpec,
        folder: str,
        reporter: Reporter,
        begin_run: Callable[[JobSpec], Run],
        make_stopping: Callable[[], Stopping],
        report_failure: Callable[[Failure], None],
        guardian: Processes,
    ) -> None:
        """`report_failure` gets the failure of each job that another job follows."""
        self._guardian = guardian
        self._spec = spec
        self._folder = folder
        self._reporter = reporter
        self._begin_run = begin_run
        self._make_stopping = make_stopping
        self._report_failure = report_failure
        self.run = begin_run(spec)  # this one never has a rank: it stands until the first job
        self.largest_size = 0
        self.has_found_any = False  # true also if the process was refused
        self.has_finding = asyncio.Event()  # a check has failed a job
        self._tasks = Tasks()
        self._following: asyncio.Task[None] | None = None
        self._failure: Failure | None = None
        self._claims: dict[Process, Claim] = {}
        # The jobs that came too soon: the pid of each rank, by store.
        self._refused: dict[str, dict[int, int]] = {}
        self._is_closed = False

    @property
    def living(self) -> list[Process]:
        return [process for process in self.run.table if process.is_connected]

    @property
    def failure(self) -> Failure | None:
        """The first cause of the current job's failure, as far as it is known."""
        run = self.run
        return run.findings.failure or self._failure or run.exits.failure_so_far()

    def admit(self, child: Child) -> None:
        self.has_found_any = True
        self._tasks.start(self._admit(child))

    async def until_idle(self) -> None:
        while living := self.living:
            await living[0].peer.closed.wait()

    def close(self) -> None:
        """Follow no more ranks."""
        self._failure, self._is_closed, self.run.is_ending = self.failure, True, True
        if self._following is not None:
            self._following.cancel()

    # Arrivals

    async def _admit(self, child: Child) -> None:
        arrival = child.arrival
        claim = Claim(arrival.rank, arrival.world_size, arrival.store, arrival.is_in_init)
        try:
            _check_size(arrival)
            place = await self._place(claim, arrival.pid)
        except UsageError as error:
            self._reporter.say_once(
                f"warning: a job of {claim.world_size} is not followed: {error}"
            )
            place = Place.HELPER
        if self._is_closed or place in (Place.HELPER, Place.UNPROVEN):
            child.refuse()
            return
        if place is Place.NEW_JOB:
            self._begin_job(claim.world_size)
        elif (holder := self.run.table.of_rank(claim.rank)) is not None:
            self.run.dismiss(holder)
            if holder.ending is not None and holder.ending.code != 0:
                self._follow_anew()
        setup = setup_for(self.run.spec, claim.rank, -1, self._folder, relays_input=False)
        setup = setup._replace(origin=FOUND)
        process = Process.connect(child.connection, setup, info=child.info, pid=arrival.pid)
        self._claims[process] = claim
        self._reporter.output.add_faults(process.id, *child.pipes)
        self.run.add(process)

    async def _place(self, claim: Claim, pid: int) -> Place:
        """Wait briefly for the current job to make room. Raises UsageError if it does not."""
        began = time.monotonic()
        while not self._is_of_refused_job(claim, pid):
            holders = [self._as_holder(process, pid) for process in self.run.table]
            is_open = not (self.run.is_ending or self._following is None or self._following.done())
            if (place := admission.place(claim, holders, is_open)) is not Place.BUSY:
                return place
            # A rank that has left the current job may start its part of the next one early.
            is_early = any(h.claim.rank == claim.rank and not h.is_alive for h in holders)
            if time.monotonic() - began > (ABSENT_RANK_SECONDS if is_early else _OVERLAP_SECONDS):
                break
            await asyncio.sleep(_POLL_SECONDS)
        if claim.store and claim.store not in {each.store for each in self._claims.values()}:
            self._refused.setdefault(claim.store, {})[claim.rank] = pid
        raise UsageError(
            "the command has started two jobs at once, and one session can hold only one. "
            "The later job runs without distdebug; to debug it, give it its own `distdebug exec`"
        )

    def _is_of_refused_job(self, claim: Claim, pid: int) -> bool:
        refused_pid = self._refused.get(claim.store, {}).get(claim.rank, pid)
        if refused_pid != pid:  # a new job uses that store
            del self._refused[claim.store]
        return claim.store in self._refused

    def _as_holder(self, process: Process, claimant: int) -> Holder:
        process.peer.read_available()  # the process may have just exited
        assert process.info is not None
        pid, kin = process.info.pid, Kin.UNRELATED
        if pid == claimant:
            kin = Kin.SAME
        elif process.is_connected and pid in process_tree.ancestors(claimant):
            kin = Kin.ANCESTOR
        elif process.is_connected and claimant in process_tree.ancestors(pid):
            kin = Kin.DESCENDANT
        has_failed = process.ending is not None and process.ending.code != 0
        claim = self._claims[process]
        return Holder(
            claim, process.is_connected, process.has_group, has_failed, kin, process.uses_torch
        )

    # From one job to the next

    def _begin_job(self, size: int) -> None:
        for process in self.living:
            self.run.dismiss(process)
        if (failure := self.failure) is not None:
            self._report_failure(failure)
        self.run.is_ending = True
        self.run.debugging.end_run()
        self._claims = {}
        self.run = self._begin_run(dataclasses.replace(self._spec, world_size=size))
        self._follow_anew()
        which = "another job, of" if self.largest_size else "a job of"
        self._reporter.say_after_output(
            f"the command has started {which} {name_ranks(range(size))}"
        )
        self.largest_size = max(size, self.largest_size)
        asyncio.get_running_loop().call_later(ABSENT_RANK_SECONDS, self._say_absent, self.run)

    def _follow_anew(self) -> None:
        if self._following is not None:
            self._following.cancel()
        self._failure, self._following = None, self._tasks.start(self._follow(self.run))

    async def _follow(self, run: Run) -> None:
        self._failure = await run.wait()
        if run.findings.failure is not None:
            self.has_finding.set()
        elif self._failure is None:
            run.hangs.warn_if_apart()
        elif await self._has_stranded_ranks(run):
            left = name_ranks(process.rank for process in self.living)
            self._reporter.say_after_output(
                f"the job has failed, and its launcher has left {left} waiting; ending the job"
            )
            run.is_ending = True
            await self._make_stopping().stop_ranks(signal.SIGTERM)

    async def _has_stranded_ranks(self, run: Run) -> bool:
        """After a failure: wait until every rank has exited, or one has stood still for long."""
        since: dict[tuple[Process, int], float] = {}
        while self.living or run.table.absent():
            await asyncio.sleep(5 * _POLL_SECONDS)
            snapshots, now = await probes.snapshots(run.table), time.monotonic()
            stuck = []
            for process in () if run.debugging.held_ranks else self.living:
                seen = snapshots.get(process.rank)
                if (seen.blocked_in or seen.is_held) if seen else process.has_group:
                    stuck.append((process, seen.progress if seen else -1))
            since = {wait: since.get(wait, now) for wait in stuck}
            if now - min(
                since.values(), default=now
            ) >= _STRANDED_SECONDS and not self._may_come_again(run):
                return True
        return False

    def _may_come_again(self, run: Run) -> bool:
        """Whether only a preparing step has failed, and the script that has its rank still runs."""
        failed = [p for p in run.table if p.ending and p.ending.code != 0]
        if any(process.has_group or process.is_connected for process in failed):
            return False
        if is_wrapped := {str(p.rank) for p in failed} <= self._guardian.values_of("RANK"):
            self._reporter.say_once(
                f"a Python process of {name_ranks(p.rank for p in failed)} has failed before "
                "init_process_group; waiting, since the script that started it still runs"
            )
        return is_wrapped

    def _say_absent(self, run: Run) -> None:
        if (absent := run.table.absent()) and run is self.run and self.living and not run.is_ending:
            self._reporter.say_after_output(
                f"{name_ranks(absent, 'has', 'have')} not been found; "
                "a rank must run on this machine, with the PYTHONPATH that the command was given"
            )


def _check_size(arrival: Arrival) -> None:
    if not 0 <= arrival.rank < arrival.world_size:
        raise UsageError(
            f"one of its processes has rank {arrival.rank}; correct RANK or WORLD_SIZE"
        )
    if arrival.world_size > MAX_RANKS:
        raise UsageError(f"the limit is {MAX_RANKS} ranks")
    if 0 < arrival.local_size < arrival.world_size:
        raise UsageError("it has ranks on other machines; debug such a job with `distdebug serve`")
    open_files.allow(arrival.world_size, DESCRIPTORS_PER_RANK)
