"""Ranks that the script starts itself. Under `-n 1`, a group of them takes its parent's place.

The group is a run of its own. The parent stands aside meanwhile, unless it joins the group too,
and is rank 0 again once it has waited for all of them.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import signal
from collections.abc import Callable

from distdebug.aio import first_of
from distdebug.host import open_files
from distdebug.launcher.debug.coordinator import DebugCoordinator
from distdebug.launcher.debug.external import ExternalDebugging
from distdebug.launcher.jobs.run import Run
from distdebug.launcher.ranks import ray_cluster
from distdebug.launcher.ranks.child_server import Child
from distdebug.launcher.reporter import Reporter
from distdebug.model.errors import UsageError
from distdebug.model.failure import Crash
from distdebug.model.handshake import RankInfo
from distdebug.model.limits import ABSENT_RANK_SECONDS
from distdebug.model.ranks import MAX_RANKS, PARENT, name_ranks
from distdebug.model.spec import JobSpec
from distdebug.model.wire import SPAWNED, Message
from distdebug.supervisor import blame
from distdebug.supervisor.blame import Ending, Failure
from distdebug.supervisor.plan import setup_for
from distdebug.supervisor.processes import DESCRIPTORS_PER_RANK

_PARENT_SECONDS = 5.0  # for its own clean-up, after a rank has failed


class Children:
    def __init__(
        self,
        spec: JobSpec,
        voice: Reporter,
        debugging: DebugCoordinator | ExternalDebugging,
        begin_run: Callable[[JobSpec], Run],
    ) -> None:
        self._spec = spec
        self._voice = voice
        self._debugging = debugging
        self._begin_run = begin_run
        self.run = self._first_run = begin_run(spec)
        self.largest_size = spec.world_size
        self._parent = 0  # the number of the process that we started
        self._has_moved = False  # and has not been told
        self._is_regrouped = False
        self._regrouped = asyncio.Event()
        self._ranks: dict[int, int] = {}  # the children's, by pid
        self._parents: dict[int, int] = {}  # with several: whose child has claimed each number
        self._dismissed: set[int] = set()  # pids that the parent has chosen to end
        self._parents_end: Message | None = None
        self._parent_has_exited = asyncio.Event()

    async def wait(self) -> Failure | None:
        """As `Run.wait`, through all regroupings."""
        while True:
            self._regrouped.clear()
            verdict: Failure | None = await first_of(self.run.wait(), self._regrouped.wait())
            if self._regrouped.is_set():
                continue
            if not self._is_regrouped:
                return verdict
            if verdict is not None:
                if self.run.outcome.has_failed_rank:
                    await first_of(self._parent_has_exited.wait(), timeout=_PARENT_SECONDS)
                    # By now the parent may have told us how a silent rank died.
                    is_unsure = verdict.headline == blame.SILENT_DEATH
                    return self.run.outcome.known_failure() if is_unsure else verdict
                return verdict
            if self._parent_has_exited.is_set():
                return None
            self._return_to_parent()

    # The process that we started

    def hear(self, rank: int, message: Message) -> None:
        kind, peer = message["kind"], self._first_run.probes.peers[rank]
        if kind in ("reaped", "dismissing", "enlist"):
            self._answer_parent(message)
        elif self._spec.world_size > 1:
            self.run.hear(rank, message)
        elif self._parent != PARENT:
            self.run.hear(self._parent, message)
        elif kind in ("notice", "input", *ray_cluster.MESSAGES):
            self._first_run.hear(0, message)
        elif kind == "hold" and not message["failure"]:
            self._voice.say_once(
                f"the parent {message['reason']}, and goes on: its ranks are running"
            )
            peer.reply(message)
        elif "id" in message:
            peer.reply(message)
        if kind == "ended" and self._spec.world_size == 1:
            self._parents_end = message
            self._note_parents_failure(message["code"])

    def exited(self, rank: int, code: int) -> None:
        if self._spec.world_size > 1:
            self.run.rank_exited(rank, code)
            return
        if self._parent != PARENT:
            self.run.rank_exited(self._parent, code)
        else:
            self._first_run.probes.peers[0].read_available()
            self._note_parents_failure(code)
        self._parent_has_exited.set()

    def _note_parents_failure(self, code: int) -> None:
        if (
            code
            and self._parent == PARENT
            and not (self.run.outcome.is_failing or self.run.is_ending)
        ):
            said = self._parents_end or {}
            crash = Crash.from_wire(said["crash"]) if said.get("crash") else None
            verdict = blame.judge([Ending(PARENT, code, crash, said.get("raised", False))], {})
            assert verdict is not None
            self.run.outcome.fail(verdict)

    def _answer_parent(self, message: Message) -> None:
        if message["kind"] == "reaped":
            self._note_reaped(message["pid"], message["code"])
        elif message["kind"] == "dismissing":
            self._note_dismissal(message["pid"])
        elif self._make_room(message["rank"], message["world_size"]) and self._parent == PARENT:
            self._seat_parent(message["rank"])
        place = {"rank": self._parent, "world_size": self.run.spec.world_size}
        self._first_run.probes.peers[0].reply(message, **(place if self._has_moved else {}))
        self._has_moved = False

    def _note_reaped(self, pid: int, code: int) -> None:
        if (rank := self._ranks.get(pid)) is not None:
            self.run.probes.peers[rank].read_available()
            self.run.probes.peers[rank].close()
            self.run.outcome.learn_exit_code(rank, 0 if pid in self._dismissed else code)
            if self._parent == PARENT and self._is_done():
                self._return_to_parent()

    def _note_dismissal(self, pid: int) -> None:
        for rank in self._ranks.values():  # one of them may just have failed
            self.run.probes.peers[rank].read_available()
        if pid in self._ranks and not self.run.outcome.is_failing:
            self._dismissed.add(pid)
            self.run.hear(self._ranks[pid], {"kind": "ended", "code": 0})

    def _is_done(self) -> bool:
        peers, outcome = self.run.probes.peers.values(), self.run.outcome
        have_gone = all(peer.closed.is_set() for peer in peers)
        return have_gone and not (outcome.is_failing or self.run.is_ending)

    def _return_to_parent(self) -> None:
        self._regroup(1)
        self._is_regrouped = False
        self._seat_parent(0)
        if self._parents_end is not None:
            self.run.hear(0, self._parents_end)

    def _seat_parent(self, rank: int) -> None:
        self._parent, self._has_moved = rank, True
        if self._spec.log_dir:
            self._voice.output.add_log(rank, self._spec.log_dir)
        self._voice.output.relabel(PARENT, rank)
        self.run.probes.peers[rank] = self._first_run.probes.peers[0]
        self.run.observer.pids[rank] = self._parents_pid
        self._debugging.take_back(rank)

    # Children

    def pass_on_interrupt(self) -> None:
        """As the terminal would under python. An open channel shows that a pid is still theirs."""
        for pid, rank in self._ranks.items():
            if not self.run.probes.peers[rank].closed.is_set():
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGINT)

    def admit(self, child: Child) -> None:
        if self._spec.world_size > 1:
            self._warn_of_copies(child)
        if not self._make_room(child.rank, child.world_size):
            child.turn_away()
            return
        rank, spec, output = child.rank, self.run.spec, self._voice.output
        self._ranks[child.pid] = rank
        if spec.log_dir:
            output.add_log(rank, spec.log_dir)
        output.add(rank, *child.descriptors)
        guest = RankInfo(rank, rank, spec.world_size, "", child.pid, "", 0, False)
        setup = setup_for(spec, rank, -1, None, relays_input=False)._replace(origin=SPAWNED)
        self.run.add_guest(guest, child.connection, setup)

    def _make_room(self, rank: int, size: int) -> bool:
        if self._spec.world_size > 1 or self.run.is_ending or self._parent_has_exited.is_set():
            return False
        if not self._is_regrouped or self._is_done():
            try:
                if size > MAX_RANKS:
                    raise UsageError(f"the limit is {MAX_RANKS} ranks")
                open_files.allow(size, DESCRIPTORS_PER_RANK)
            except UsageError as error:
                self._voice.say_once(
                    f"warning: the script's {size} ranks are not followed: {error}"
                )
                return False
            self._voice.tell(
                f"the script has started {name_ranks(range(size))} itself; "
                "each joins the session as it calls init_process_group"
            )
            self._regroup(size)
            asyncio.get_running_loop().call_later(
                ABSENT_RANK_SECONDS, self._tell_of_missing, self.run
            )
        if size != self.run.spec.world_size or rank in self.run.probes.peers:
            self._voice.say_once(
                f"warning: another child has called init_process_group as rank {rank} of {size}; "
                "only one group is followed at a time"
            )
            return False
        return True

    def _regroup(self, size: int) -> None:
        if self._parent != PARENT:
            self._parents_pid = self.run.observer.pids.get(self._parent, os.getpid())
            self._debugging.set_aside(self._parent)
            self._voice.output.relabel(self._parent, PARENT)
            if self._spec.log_dir:
                self._voice.output.add_log(PARENT, self._spec.log_dir)
        self._debugging.end_run()
        self.run = self._begin_run(dataclasses.replace(self._spec, world_size=size))
        self._parent, self._has_moved, self._is_regrouped, self._ranks = PARENT, False, True, {}
        self.largest_size = max(size, self.largest_size)
        self._regrouped.set()

    def _tell_of_missing(self, run: Run) -> None:
        missing = set(range(run.spec.world_size)) - run.probes.peers.keys()
        if missing and run is self.run and not run.is_ending:
            self._voice.tell(
                f"{name_ranks(missing, 'has', 'have')} not called init_process_group; "
                "only children that multiprocessing starts on this machine can be followed"
            )

    def _warn_of_copies(self, child: Child) -> None:
        if self._parents.setdefault(child.rank, child.parent) != child.parent:
            count = self._spec.world_size
            self._voice.say_once(
                f"warning: the script starts {child.world_size} ranks itself, so -n {count} makes "
                f"{count * child.world_size} trainers, which clash; run it with -n 1"
            )
