"""Follows ranks that the script starts itself, as mp.spawn does.

Each group of such children is a run of its own. Under `run -n 1` their parent is rank 0 before and
after that run. During the run the parent has no rank, unless it calls init_process_group too.
"""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Callable
from typing import final

from distdebug.aio import first_of
from distdebug.host import open_files
from distdebug.launcher.jobs.run import Run
from distdebug.launcher.jobs.stopping import Stopping
from distdebug.launcher.ranks.child_server import Child
from distdebug.launcher.ranks.table import Process
from distdebug.launcher.reporter import Reporter
from distdebug.model.errors import UsageError
from distdebug.model.following import Arrival
from distdebug.model.limits import ABSENT_RANK_SECONDS
from distdebug.model.messages.answers import NewRank
from distdebug.model.messages.from_rank import ChildReaped, Ended, EndingChild, ParentBecomesRank
from distdebug.model.process_id import ProcessId, Role
from distdebug.model.rank_setup import SPAWNED
from distdebug.model.ranks import MAX_RANKS, name_ranks
from distdebug.model.spec import JobSpec
from distdebug.model.wire import Reply
from distdebug.supervisor import blame
from distdebug.supervisor.blame import Failure
from distdebug.supervisor.plan import setup_for
from distdebug.supervisor.processes import DESCRIPTORS_PER_RANK

_PARENT_SECONDS = 5.0  # for the parent's own clean-up, after one of its ranks has failed


@final
class Children:
    """Owns the series of runs that one start of the job goes through. `run` is the current one."""

    def __init__(
        self,
        spec: JobSpec,
        folder: str | None,
        reporter: Reporter,
        begin_run: Callable[[JobSpec], Run],
        stopping: Stopping,
    ) -> None:
        self._spec = spec
        self._folder = folder
        self._reporter = reporter
        self._begin_run = begin_run
        self._stopping = stopping
        self.run = begin_run(spec)
        self.largest_size = spec.world_size
        self.parent: Process | None = None  # set by the job, if the children's parent has a channel
        self._parent_has_exited = asyncio.Event()
        self._must_send_parent_rank = False  # the parent's rank has changed since our last reply
        self._ranks_are_children = False
        self._run_has_changed = asyncio.Event()
        self._parent_of_rank: dict[int, int] = {}  # under -n 2 or more, to notice copies of a rank

    async def wait(self) -> Failure | None:
        """Like `Run.wait`, but across the runs of all groups of children."""
        while True:
            self._run_has_changed.clear()
            failure: Failure | None = await first_of(self.run.wait(), self._run_has_changed.wait())
            if self._run_has_changed.is_set():
                continue
            if not self._ranks_are_children or self.parent is None:
                return failure
            if failure is not None and self.run.exits.has_failed_rank:
                await self._wait_for_parent()
                if failure.headline == blame.SILENT_DEATH:  # the parent may have seen the exit code
                    return self.run.exits.known_failure()
            if failure is not None or self._parent_has_exited.is_set():
                return failure
            self._return_to_parent()

    async def _wait_for_parent(self) -> None:
        """After a failure, the parent stops its other children, waits for them, and cleans up."""
        await first_of(self._parent_has_exited.wait(), timeout=_PARENT_SECONDS)
        if self._stopping.is_waiting and not self._parent_has_exited.is_set():
            await self._stopping.wait_for_clean_up()
            await first_of(self._parent_has_exited.wait(), timeout=_PARENT_SECONDS)

    def process_exited(self, process: Process, code: int) -> None:
        self.run.process_exited(process, code)
        if process is self.parent:
            self._parent_has_exited.set()

    def admit(self, child: Child) -> None:
        """Make a child a rank, or refuse the child if the run has no room for its rank."""
        rank = child.arrival.rank
        if self._spec.world_size > 1:
            self._warn_of_copies(child.arrival)
        if not self._make_room(rank, child.arrival.world_size):
            child.refuse()
            return
        setup = setup_for(self.run.spec, rank, -1, self._folder, relays_input=False)
        info = child.info._replace(is_worker=False)
        process = Process.connect(child.connection, setup._replace(origin=SPAWNED), info=info)
        self._open_log(process.id)
        faults, stdout, stderr = child.pipes
        self._reporter.output.add(process.id, stdout, stderr, faults)
        self.run.add(process)

    # The parent's messages

    def handle_reaped(self, parent: Process, message: ChildReaped, reply: Reply) -> None:
        if (child := self._children().get(message.pid)) is not None:
            child.peer.read_available()
            child.peer.close()
            self.run.exits.learn_exit_code(child, 0 if child.is_dismissed else message.code)
            if not parent.is_rank and self._group_has_succeeded():
                self._return_to_parent()
        self._answer(parent, reply)

    def handle_ending(self, parent: Process, message: EndingChild, reply: Reply) -> None:
        children = self._children()
        for child in children.values():  # a child may just have failed
            child.peer.read_available()
        chosen = children.get(message.pid)
        if chosen is not None and (self.run.exits.is_failing or self.run.is_ending):
            self.run.exits.signalled.add(chosen)
            self._stopping.before_signal_from_parent(chosen, reply)
            return
        if chosen is not None:
            chosen.is_dismissed = True
            self.run.handle_ended(chosen, Ended(0), reply)
        reply()

    def handle_parent(self, parent: Process, message: ParentBecomesRank, reply: Reply) -> None:
        if self._make_room(message.rank, message.world_size) and not parent.is_rank:
            self._move_parent(ProcessId.of_rank(message.rank), self.run.spec.world_size)
        self._answer(parent, reply)

    def _answer(self, parent: Process, reply: Reply) -> None:
        is_due, self._must_send_parent_rank = self._must_send_parent_rank, False
        reply(NewRank(parent.rank, self.run.spec.world_size) if is_due else None)

    # From one run to the next

    def _children(self) -> dict[int, Process]:
        """The current run's child processes, by pid."""
        return {process.info.pid: process for process in self.run.table if process.info}

    def _group_has_succeeded(self) -> bool:
        have_gone = not any(process.is_connected for process in self.run.table)
        return have_gone and not (self.run.exits.is_failing or self.run.is_ending)

    def _make_room(self, rank: int, size: int) -> bool:
        """Begin a run for a new group, if need be. Returns whether this rank can enter the run."""
        if self._spec.world_size > 1 or self.run.is_ending or self._parent_has_exited.is_set():
            return False
        if not self._ranks_are_children or self._group_has_succeeded():
            try:
                if size > MAX_RANKS:
                    raise UsageError(f"the limit is {MAX_RANKS} ranks")
                open_files.allow(size, DESCRIPTORS_PER_RANK)
            except UsageError as error:
                text = f"warning: the script's {size} ranks are not followed: {error}"
                self._reporter.say_once(text)
                return False
            self._reporter.say_after_output(
                f"the script has started {name_ranks(range(size))} itself; "
                "each joins the session as it calls init_process_group"
            )
            self._ranks_are_children, self.largest_size = True, max(size, self.largest_size)
            self._move_parent(ProcessId(Role.PARENT), size, is_new_run=True)
            asyncio.get_running_loop().call_later(ABSENT_RANK_SECONDS, self._say_absent, self.run)
        if size != self.run.spec.world_size or self.run.table.of_rank(rank):
            self._reporter.say_once(
                f"warning: another child has called init_process_group as rank {rank} of {size}; "
                "only one group is followed at a time"
            )
            return False
        return True

    def _return_to_parent(self) -> None:
        self._ranks_are_children = False
        self._move_parent(ProcessId.of_rank(0), 1, is_new_run=True)

    def _move_parent(self, new_id: ProcessId, size: int, is_new_run: bool = False) -> None:
        """Give the parent another id, in this run or in a new one of `size` ranks."""
        parent, debugging = self.parent, self.run.debugging
        if parent is not None:
            self.run.table.remove(parent)
            if parent.is_rank:
                debugging.process_set_aside(parent)
            self._open_log(new_id)
            self._reporter.output.relabel(parent.id, new_id)
            parent.id, self._must_send_parent_rank = new_id, new_id.role is Role.RANK
        if is_new_run:
            debugging.end_run()
            self.run = self._begin_run(dataclasses.replace(self._spec, world_size=size))
            self._run_has_changed.set()
        if parent is not None:
            self.run.add(parent)

    def _open_log(self, process: ProcessId) -> None:
        if self._spec.log_dir:
            self._reporter.output.add_log(process, self._spec.log_dir)

    def _say_absent(self, run: Run) -> None:
        if (absent := run.table.absent()) and run is self.run and not run.is_ending:
            self._reporter.say_after_output(
                f"{name_ranks(absent, 'has', 'have')} not called init_process_group; "
                "only children that multiprocessing starts on this machine can be followed"
            )

    def _warn_of_copies(self, child: Arrival) -> None:
        if self._parent_of_rank.setdefault(child.rank, child.parent) != child.parent:
            count = self._spec.world_size
            self._reporter.say_once(
                f"warning: the script starts {child.world_size} ranks itself, so -n {count} makes "
                f"{count * child.world_size} trainers, which clash; run it with -n 1"
            )
