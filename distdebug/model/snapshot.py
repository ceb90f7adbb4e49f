"""What a rank is doing at one moment."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from distdebug.model import user_code
from distdebug.model.failure import Crash

INIT_PROCESS_GROUP = "init_process_group"
DESTROYING = "destroy_process_group"


class Frame(NamedTuple):
    """One frame of a rank's stack. `library` is true outside the user's code."""

    file: str
    line: int
    function: str
    library: bool


def users_frame(stack: Sequence[Frame]) -> Frame | None:
    """The innermost frame of the user's own code, or if there is none, the innermost."""
    return next((frame for frame in stack if not frame.library), stack[0] if stack else None)


class Operation(NamedTuple):
    """Communication that a thread cannot get past alone."""

    name: str
    # Ranks in the same collective share this key. It is empty for send, recv and the like.
    group: str
    # Global ranks that the operation may need; None if they are unknown.
    peers: tuple[int, ...] | None
    # On a GPU the host runs ahead, so peers are compared by counts. See model/counters.py.
    counter: str = ""
    number: int | None = None

    @property
    def names_peers(self) -> bool:
        """Whether specific ranks are awaited. Not so for a store: any rank may set the key."""
        return bool(self.group or self.peers)


class Snapshot(NamedTuple):
    """One rank's stack and waits, cheap enough to request while stepping."""

    stack: tuple[Frame, ...] = ()  # the main thread's, innermost first
    blocked_in: Operation | None = None  # the main thread's wait
    other_waits: tuple[Operation, ...] = ()  # the waits of the script's other threads
    entered: tuple[str, ...] = ()  # groups with a collective begun here and not finished
    progress: int = 0  # changes whenever the rank starts to communicate
    left_group: bool = False  # the rank had a process group, and has destroyed it
    # The exception in flight, if the rank waits or has left its group.
    handling: Crash | None = None
    issued: Mapping[str, int] = {}  # how many operations the rank has started, by counter
    # What the main thread's CUDA stream waits for, oldest first, whether or not the thread does.
    gpu_queue: tuple[Operation, ...] = ()
    last_calls: tuple[Operation, ...] = ()  # as in HangEvidence
    # What the script has set for SIGINT and SIGTERM: SIG_IGN, or a handler of its own.
    ignored_signals: tuple[int, ...] = ()
    handled_signals: tuple[int, ...] = ()
    is_unwinding: bool = False  # the main thread is in such a handler, or handles any exception
    is_held: bool = False  # the main thread is stopped in the debugger, or waits for the launcher
    is_stuck: bool = False  # the main thread has been in one native call for a while, and is idle
    coordinates: str = ""  # such as `dp=1 tp=0`

    @property
    def where(self) -> str:
        """The user's own line, such as `train.py:41`."""
        frame = users_frame(self.stack)
        return short_place(frame.file, frame.line) if frame else ""


class RendezvousArgs(NamedTuple):
    """The rank, world size and store address that a process passes to init_process_group."""

    attempt: int  # how many times the process has called init_process_group before
    rank: int
    world_size: int
    host: str
    port: int
    host_is_local: bool
    has_children: bool


def place_in_package(file: str, line: int) -> str:
    """As `short_place`, but an installed file has its package, as in `torch/nn/init.py:20`."""
    is_installed = user_code.is_installed(file)
    return f"{user_code.in_package(file)}:{line}" if is_installed else short_place(file, line)


def short_place(file: str, line: int) -> str:
    return f"{os.path.basename(file)}:{line}"
