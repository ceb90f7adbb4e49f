"""The table of one run's processes. All that the launcher knows about one is in its record."""

from __future__ import annotations

import asyncio
import enum
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from distdebug.model import wire
from distdebug.model.handshake import RankInfo
from distdebug.model.messages import from_rank
from distdebug.model.preloads import Preload
from distdebug.model.process_id import ProcessId, Role
from distdebug.model.rank_setup import RankSetup
from distdebug.model.snapshot import Frame
from distdebug.mux.target.link import RankLink
from distdebug.supervisor.blame import Ending
from distdebug.supervisor.peer import Peer


class State(enum.Enum):
    """Where a process is in its life."""

    STARTING = enum.auto()  # it has a channel, and has not yet asked to begin
    RUNNING = enum.auto()  # its script runs, or waits for the debugger
    EXITING = enum.auto()  # its script has ended
    KEEPING_STORE = enum.auto()  # it stays only because other ranks may need its store
    LOST = enum.auto()  # its connection has broken, so it may still be training
    EXITED = enum.auto()


_NEXT_STATES = {
    State.STARTING: {State.RUNNING, State.EXITING, State.KEEPING_STORE, State.LOST, State.EXITED},
    State.RUNNING: {State.EXITING, State.KEEPING_STORE, State.LOST, State.EXITED},
    State.EXITING: {State.KEEPING_STORE, State.LOST, State.EXITED},
    State.KEEPING_STORE: {State.EXITED},
    State.LOST: {State.EXITED},
    State.EXITED: set(),
}


@dataclass
class Debugger:
    """The debugger inside one process."""

    is_ordered: bool = False  # the process has been told to start it
    token: str = ""  # by which its connection proves which process it is from
    link: RankLink | None = None
    has_started: bool = False  # the process has said that it is set up
    unavailable: str = ""  # why it cannot be used, as the editor's list of threads shows it

    @property
    def ready_link(self) -> RankLink | None:
        return self.link if self.has_started and not self.unavailable else None


@dataclass(eq=False)
class Process:
    """One process of the job. If another takes over its rank, that one gets a new record."""

    id: ProcessId
    peer: Peer
    info: RankInfo | None = None  # how it introduced itself, if the guardian did not start it
    index: int | None = None  # its place in the ProcessSet, if the guardian started it
    ticket: str = ""  # under `serve`: the same on all of its connections
    state: State = State.STARTING
    state_since: float = 0.0
    pid: int | None = None  # while it lives. Under `serve` it can be on another machine
    uses_torch: bool = False
    has_own_ray: bool = False
    libraries: list[Preload] = field(default_factory=list)  # those that it has imported
    libraries_sent: int | None = None  # how many it has been told to import, as a spare

    debugger: Debugger = field(default_factory=Debugger)
    at_entry: wire.Reply | None = None  # answers Ready, while it waits before its first line
    has_begun: bool = False  # it has been let past its first line

    # The latest question of each kind, with the time that it was asked.
    questions: dict[type, tuple[asyncio.Future[Any], float]] = field(default_factory=dict)
    last_calls: BinaryIO | None = None  # its file of NCCL calls
    faults: socket.socket | None = None  # under `serve`: urgent data here makes it dump its stack
    stack_dump: tuple[float, list[Frame]] = (0.0, [])  # since when it was silent, and where

    ending: Ending | None = None
    ended_at: float = 0.0  # when that or `destroying` was heard of, which orders the failures
    is_dismissed: bool = False  # its parent has chosen to end it, as a pool does
    exit_note: str = ""  # how it failed, once it has exited
    destroying: from_rank.Destroying | None = None
    stuck_destroying_since: float | None = None

    @classmethod
    def connect(cls, connection: socket.socket, setup: RankSetup, **facts: Any) -> Process:
        """Take a new rank's channel, and send it its first message."""
        own_id = ProcessId.of_rank(setup.rank)
        process = cls(own_id, Peer(connection, own_id.label, wire.kinds_in(from_rank)), **facts)
        process.peer.send(setup)
        return process

    @property
    def rank(self) -> int:
        assert self.id.rank is not None, f"the {self.id.label} has no rank"
        return self.id.rank

    @property
    def is_rank(self) -> bool:
        return self.id.role is Role.RANK

    @property
    def host(self) -> str:
        """Empty unless it has joined `serve`."""
        return self.info.host if self.info else ""

    @property
    def is_connected(self) -> bool:
        return not self.peer.closed.is_set()

    def enter(self, state: State) -> None:
        """Move on in life. News comes by several routes, so news of an earlier state is dropped."""
        if state in _NEXT_STATES[self.state]:
            self.state, self.state_since = state, time.monotonic()
        if self.state in (State.LOST, State.EXITED):
            self.pid = None


class ProcessTable:
    """Owns the records of one run's processes. Iterating over it gives only the ranks."""

    def __init__(self, world_size: int) -> None:
        self.world_size = world_size
        self._processes: dict[ProcessId, Process] = {}

    def __iter__(self) -> Iterator[Process]:
        return iter([process for process in self._processes.values() if process.is_rank])

    @property
    def have_all_begun(self) -> bool:
        return len(self.ranks(lambda process: process.has_begun)) == self.world_size

    def add(self, process: Process) -> None:
        self._processes[process.id] = process

    def remove(self, process: Process) -> None:
        del self._processes[process.id]

    def of_rank(self, rank: int) -> Process | None:
        return self._processes.get(ProcessId.of_rank(rank))

    def ranks(self, test: Callable[[Process], object] = bool) -> set[int]:
        """The ranks that have a process, or those whose process passes a test."""
        return {process.rank for process in self if test(process)}

    def absent(self) -> set[int]:
        """The ranks that have never connected."""
        return set(range(self.world_size)) - self.ranks()
