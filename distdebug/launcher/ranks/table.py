"""The table of one run's processes. A `Process` holds all that the launcher knows about one."""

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
from distdebug.model.history import History
from distdebug.model.messages import from_rank
from distdebug.model.messages.answers import Pulse
from distdebug.model.preloads import Preload
from distdebug.model.process_id import ProcessId, Role
from distdebug.model.rank_setup import RankSetup
from distdebug.model.snapshot import Frame
from distdebug.mux.target.link import RankLink
from distdebug.supervisor.blame import Ending
from distdebug.supervisor.peer import Peer


class State(enum.Enum):
    """A process's lifecycle state."""

    STARTING = enum.auto()  # connected, but has not yet sent Ready
    RUNNING = enum.auto()  # the script runs, or waits for the debugger
    EXITING = enum.auto()  # the script has ended
    KEEPING_STORE = enum.auto()  # alive only because other ranks may need its store
    LOST = enum.auto()  # the connection has broken; the rank may still be training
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

    is_ordered: bool = False  # the process has been told to start its debugger
    token: str = ""  # proves which process the debugger's connection is from
    link: RankLink | None = None
    has_started: bool = False  # the process has sent DebuggerStarted
    unavailable: str = ""  # why the debugger cannot be used, for the editor's list of threads

    @property
    def ready_link(self) -> RankLink | None:
        return self.link if self.has_started and not self.unavailable else None


@dataclass(eq=False)
class Process:
    """One process of the job. A process that takes over another's rank gets a new record."""

    id: ProcessId
    peer: Peer
    info: RankInfo | None = None  # only for a process that the guardian did not start
    index: int | None = None  # the position in its ProcessSet, if the guardian started the process
    ticket: str = ""  # under `serve`: the same on all of the process's connections
    state: State = State.STARTING
    state_since: float = 0.0
    pid: int | None = None  # None once exited or lost. Under `serve`, may be another machine's
    uses_torch: bool = False
    has_group: bool = False  # the process has been through init_process_group
    has_own_ray: bool = False
    libraries: list[Preload] = field(default_factory=list)  # the libraries imported so far
    libraries_sent: int | None = None  # for a spare: how many libraries it was told to import

    debugger: Debugger = field(default_factory=Debugger)
    at_entry: wire.Reply | None = None  # answers Ready, while the script waits to begin
    has_begun: bool = False  # the script has been allowed to begin

    # The latest question of each kind, with the time that it was asked.
    questions: dict[type, tuple[asyncio.Future[Any], float]] = field(default_factory=dict)
    shared_files: dict[str, BinaryIO] = field(
        default_factory=dict
    )  # by from_rank.SharedFile's kind
    final_history: History | None = None  # under `serve`, once the script has ended
    last_pulse: tuple[float, Pulse | None] = (0.0, None)  # with the time that it came
    faults: socket.socket | None = None  # under `serve`: urgent data here requests a stack dump
    stack_dump: tuple[float, list[Frame]] = (0.0, [])  # when the rank fell silent, and its stack

    ending: Ending | None = None
    ended_at: float = 0.0  # when `ending` or `destroying` arrived, which orders the failures
    is_dismissed: bool = False  # the parent has ended this child on purpose, as a pool does
    exit_note: str = ""  # how the process failed, once it has exited
    destroying: from_rank.Destroying | None = None
    stuck_destroying_since: float | None = None

    @classmethod
    def connect(cls, connection: socket.socket, setup: RankSetup, **facts: Any) -> Process:
        """Wrap a new rank's connection, and send the rank its setup."""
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
        """The machine's name. Empty unless the process has joined `serve`."""
        return self.info.host if self.info else ""

    @property
    def is_connected(self) -> bool:
        return not self.peer.closed.is_set()

    def enter(self, state: State) -> None:
        """Advance to `state`. Reports arrive by several routes, so an earlier state is ignored."""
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

    def __contains__(self, process: Process) -> bool:
        return self._processes.get(process.id) is process

    @property
    def workers(self) -> list[Process]:
        """The ranks' DataLoader workers, while they live."""
        return [process for process in self._processes.values() if process.id.is_worker]

    @property
    def debuggable(self) -> list[Process]:
        return [*self, *self.workers]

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
