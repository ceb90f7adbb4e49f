"""What the debugger is doing on this thread, if anything. The program's own code has no look."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

SHOWING = "showing"  # the thread is stopped, and the editor lists its values
EXPRESSION = "expression"  # the console, a watch or a hover
CONDITION = "condition"  # or a logpoint: the thread is running, and so may its peers be

_here = threading.local()


@dataclass
class Evaluation:
    purpose: str
    source: str = ""
    guard_number: int | None = None  # set when other ranks run the same expression
    only_reads: bool = False  # the thread whose values these are is in the middle of a call
    has_communicated: bool = False
    idle_gpus: set[object] = field(default_factory=set)
    note: str = ""  # why the result is not the whole truth
    refusal: str = ""

    @property
    def may_wait(self) -> bool:
        """A running thread may, as the program would; and an expression, for its own collective."""
        return self.purpose == CONDITION or self.has_communicated


def stack() -> list[Evaluation]:
    evaluations: list[Evaluation] = vars(_here).setdefault("looks", [])
    return evaluations


def current() -> Evaluation | None:
    return stack()[-1] if stack() else None


@contextlib.contextmanager
def entering(evaluation: Evaluation) -> Iterator[Evaluation]:
    stack().append(evaluation)
    try:
        yield evaluation
    finally:
        stack().pop()
