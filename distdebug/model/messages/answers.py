"""Answers to the questions in from_rank.py and to_rank.py."""

from typing import Any, NamedTuple

from distdebug.model.messages.to_rank import StartDebugger
from distdebug.model.preloads import Preload


class Proceed(NamedTuple):
    """Ends a rank's wait. With `start_debugger`, the rank starts its debugger and asks again."""

    stop: bool = False
    start_debugger: StartDebugger | None = None


class Input(NamedTuple):
    """Bytes of the launcher's standard input, as Latin-1."""

    typed: str


class Matched(NamedTuple):
    """The answer to a Collective that may go ahead."""

    may_skip: bool  # the rank need not ask before calls that repeat a pattern


class Stop(NamedTuple):
    """A check has found a fault, so the rank must not go on. It stops if it has a debugger."""

    is_culprit: bool  # if so, it starts a debugger


class Unconfirmed(NamedTuple):
    """The rank may go on, although other ranks have yet to report the step."""


class FrameOrder(NamedTuple):
    """The next method for a stopped thread to run, in rank/evaluate/frame_calls.py."""

    method: str
    arguments: dict[str, Any]


class Permission(NamedTuple):
    """Whether the user's expression may start a collective, and if not, why."""

    is_granted: bool
    reason: str = ""


class Preloads(NamedTuple):
    """What a spare is to import next."""

    steps: list[Preload]
    debugpy: str  # the file to load debugpy from; empty if the rank will not be debugged


class NewRank(NamedTuple):
    """The rank that the script's first process is from now on."""

    rank: int
    world_size: int


class SharedRay(NamedTuple):
    """The shared cluster's address. The rank that is to start it gets `environment` instead."""

    address: str = ""
    environment: dict[str, str] | None = None


class Pulse(NamedTuple):
    """A cheap progress report, from which the launcher decides whether to check for a hang."""

    still_for: float
    is_paused: bool
    trains_alone: bool  # the rank is in backward, with no process group as large as the job
    idle_for: float = 0.0
    place: str = ""  # the user's line, and the memory, for the report if the rank is killed
    resident_bytes: int | None = None


class Usage(NamedTuple):
    """A process's CPU time and memory, at one moment of that process's clock."""

    clock: float
    cpu_seconds: float
    resident_bytes: int | None


class FrameContents(NamedTuple):
    """The value of an expression, or a frame's locals, or why they cannot be read."""

    text: str = ""
    values: dict[str, str] | None = None
    error: str = ""
