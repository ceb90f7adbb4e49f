"""--check-collectives: finds the calls that repeat a pattern, and so need no question. No I/O.

The ranks of a group have made equal calls so far, so they all expect the same next call. Ranks that
make that call agree with each other. A rank that makes another call asks the launcher, which then
learns from `recall` what the others have done.
"""

from __future__ import annotations

import threading
from collections import deque
from typing import NamedTuple

from distdebug.model.calls import Call

_MAX_PATTERNS = 4096
_UNASKED_KEPT = 4096  # far more than a rank can start before its peers have caught up


class Turn(NamedTuple):
    """A call's place in its series."""

    number: int
    must_ask: bool
    has_expectation: bool  # so other ranks may have made the expected call without asking


class Series:
    """Owns one rank's calls in one group, on one kind of device."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._count = 0
        self._latest: tuple[Call | None, int] = (None, 0)  # the last call, and its repeats
        self._followers: dict[tuple[Call | None, int], Call | None] = {}
        self._unasked: deque[tuple[int, Call, str]] = deque(maxlen=_UNASKED_KEPT)
        self._recalled: set[int] = set()

    def add(self, call: Call, place: str, may_skip: bool) -> Turn:
        with self._lock:
            number, (last, repeats) = self._count, self._latest
            self._count += 1
            # Expect what followed last time. In a run of a new length, expect the run to go on.
            expected = self._followers.get(self._latest, last if repeats else None)
            # Split sizes differ by rank, so a call that has them can never be expected.
            common = None if call.sends else call
            if expected != common:
                if len(self._followers) >= _MAX_PATTERNS:
                    self._followers.clear()
                self._followers[self._latest] = common
            self._latest = (common, repeats + 1 if common == last else 0)
            must_ask = call != expected or not may_skip or number in self._recalled
            self._recalled.discard(number)
            if not must_ask:
                self._unasked.append((number, call, place))
            return Turn(number, must_ask, expected is not None)

    def recall(self, number: int) -> tuple[Call, str] | None:
        """That call and its place, if it was made unasked. If it is still to come, it must ask."""
        with self._lock:
            if number >= self._count:
                self._recalled.add(number)
                return None
            made = (each[1:] for each in reversed(self._unasked) if each[0] == number)
            return next(made, None)
