"""Tracks what the debugger is evaluating on each thread. The script's own code has no entry."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType

SHOWING = "showing"  # the thread is stopped, and the editor lists its values
EXPRESSION = "expression"  # the console, a watch or a hover
# A breakpoint's condition or a logpoint: the thread is running, and its peers may be too.
CONDITION = "condition"

_here = threading.local()


@dataclass
class Evaluation:
    """One evaluation by the debugger: what it may do, and what the guards have found so far."""

    purpose: str
    source: str = ""
    guard_number: int | None = None  # set when other ranks run the same expression
    frame: FrameType | None = None  # where a breakpoint's condition is being tested
    only_reads: bool = False  # no tensor may change, as in a thread that is blocked in a call
    has_communicated: bool = False
    idle_gpus: set[object] = field(default_factory=set)
    note: str = ""  # a caveat to show with the result, such as that it is only one rank's part
    refusal: str = ""

    @property
    def may_wait(self) -> bool:
        """Whether blocking is allowed: in a running thread, or for the expression's collective."""
        return self.purpose == CONDITION or self.has_communicated


def stack() -> list[Evaluation]:
    evaluations: list[Evaluation] = vars(_here).setdefault("evaluations", [])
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
