"""The words of the stepping rules: what they are told, and what they ask to have done."""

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
    thread: ThreadKey
    command: str


@dataclass(frozen=True)
class ShowStopped:
    thread: ThreadKey
    stop: Stop
    focus: bool


@dataclass(frozen=True)
class ShowRunning:
    thread: ThreadKey


@dataclass(frozen=True)
class Say:
    text: str


Effect = Answer | Move | ShowStopped | ShowRunning | Say
