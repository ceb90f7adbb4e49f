"""The inputs and the outputs (effects) of the stepping rules."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from distdebug.model.process_id import ProcessId

MAIN = 0
# Moves beyond DAP's own commands.
RUN_TO_COMMUNICATION = "runToCommunication"
STEP_INTO_TARGET = "stepIntoTarget"

Place = tuple[str, int]


class ThreadKey(NamedTuple):
    """Names one thread of the job."""

    process: ProcessId
    id: int = MAIN  # debugpy's number for any other thread

    @classmethod
    def main(cls, rank: int) -> ThreadKey:
        return cls(ProcessId.of_rank(rank))

    @property
    def rank(self) -> int:
        assert self.process.rank is not None, "a process with no rank is in no session"
        return self.process.rank


@dataclass(frozen=True)
class Stop:
    """Why and where a thread has stopped."""

    reason: str
    place: Place | None = None
    details: Mapping[str, Any] = field(default_factory=dict)
    # The thread is inside a collective: it has a stack to show, but debugpy has not stopped it.
    in_collective: bool = False


@dataclass(frozen=True)
class Answer:
    """Answer the editor's request. Always the first effect."""

    error: str | None = None


@dataclass(frozen=True)
class Move:
    """Send a thread a step, continue or pause command."""

    thread: ThreadKey
    command: str


@dataclass(frozen=True)
class ShowStopped:
    """Tell the editor that a thread has stopped, and whether that thread takes the focus."""

    thread: ThreadKey
    stop: Stop
    focus: bool


@dataclass(frozen=True)
class ShowRunning:
    """Tell the editor that a thread is running."""

    thread: ThreadKey


@dataclass(frozen=True)
class Say:
    """Print a line in the editor's console."""

    text: str


Effect = Answer | Move | ShowStopped | ShowRunning | Say
