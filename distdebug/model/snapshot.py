"""What a rank is doing at one moment."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import NamedTuple

from distdebug.model.failure import Crash

INIT_PROCESS_GROUP = "init_process_group"
DESTROYING = "destroy_process_group"


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    library: bool


class Operation(NamedTuple):
    """Communication that a thread cannot get past alone."""

    name: str
    # Ranks in the same collective share this key. It is empty for send, recv and the like.
    group: str
    # Global ranks that may be needed; None when that cannot be told.
    peers: tuple[int, ...] | None
    # On a GPU the host runs ahead, so peers are compared by counts. See model/counters.py.
    counter: str = ""
    number: int | None = None

    @property
    def names_peers(self) -> bool:
        """False for a wait on a store: anyone may yet set the key."""
        return bool(self.group or self.peers)


class Snapshot(NamedTuple):
    stack: tuple[Frame, ...] = ()  # the main thread's, innermost first
    blocked_in: Operation | None = None  # the main thread's wait
    other_waits: tuple[Operation, ...] = ()  # those of the script's other threads
    entered: tuple[str, ...] = ()  # groups with a collective begun here and not finished
    progress: int = 0  # changes whenever the rank starts to communicate
    left_group: bool = False  # it had a process group, and has destroyed it
    handling: Crash | None = None  # the exception that is unwinding, if it has left or waits
    issued: Mapping[str, int] = {}  # how many operations it has started, by counter
    # What the main thread's CUDA stream waits for, oldest first, whether or not the thread does.
    gpu_queue: tuple[Operation, ...] = ()
    last_calls: tuple[Operation, ...] = ()  # as in a Survey

    @property
    def where(self) -> str:
        """The user's own line, such as `train.py:41`."""
        frames = [frame for frame in self.stack if not frame.library] or self.stack
        return short_place(frames[0].file, frames[0].line) if frames else ""


class RendezvousArgs(NamedTuple):
    """Who a process says that it is when it calls init_process_group."""

    attempt: int  # how many times it has called before
    rank: int
    world_size: int
    host: str
    port: int
    host_is_local: bool
    has_children: bool


def short_place(file: str, line: int) -> str:
    return f"{os.path.basename(file)}:{line}"
