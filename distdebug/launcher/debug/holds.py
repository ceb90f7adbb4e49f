"""Keeps ranks waiting until a debugger is ready for them: before their first line, or at a stop."""

from __future__ import annotations

from collections.abc import Callable, Set
from typing import NamedTuple

from distdebug.launcher.ranks.table import Process, ProcessTable
from distdebug.model.messages.answers import Proceed
from distdebug.model.messages.to_rank import StartDebugger
from distdebug.model.wire import Reply


class _Hold(NamedTuple):
    process: Process
    is_failure: bool
    reply: Reply


class Holds:
    """Owns the unanswered Ready and Hold questions of one run, and decides when to answer them."""

    def __init__(self, table: ProcessTable, may_begin: bool) -> None:
        self.may_begin = may_begin  # False while the scripts wait for a client's breakpoints
        self.waits_for_absent = True  # whether the scripts also wait for unconnected ranks
        self._table = table
        self._holds: list[_Hold] = []
        self._first_failure: Process | None = None
        self._first_failure_is_shown = False

    @property
    def held(self) -> set[int]:
        """The ranks that have asked to stop, and have no debugger to stop in yet."""
        return {hold.process.rank for hold in self._holds}

    @property
    def waiting(self) -> set[int]:
        """The held ranks, and those that are kept before their first line."""
        return self.held | (set() if self.may_begin else self._table.ranks(lambda p: p.at_entry))

    def hold(self, process: Process, is_failure: bool, reply: Reply) -> None:
        self._holds.append(_Hold(process, is_failure, reply))

    def forget(self, process: Process) -> None:
        self._holds = [hold for hold in self._holds if hold.process is not process]
        process.at_entry = None

    def note_failure(self, process: Process) -> None:
        self._first_failure = self._first_failure or process

    def note_stops(self, stopped: Set[int]) -> None:
        if self._first_failure is not None and self._first_failure.id.rank in stopped:
            self._first_failure_is_shown = True

    def start_debugger(self, process: Process, order: Callable[[Process], StartDebugger]) -> None:
        """Order a rank to start its debugger. Before its Ready, do nothing: Ready calls again."""
        if (reply := process.at_entry) is not None:
            process.at_entry = None
            reply(Proceed(start_debugger=order(process)))
        elif process.has_begun:
            process.peer.send(order(process))

    def release(self, chosen: Set[int], prepared: Set[int] | None, stop_on_entry: bool) -> bool:
        """Answer the ranks that may now go on. Return whether any has begun its script.

        `chosen` are the ranks to debug, and `prepared` are the ranks that have the client's
        breakpoints. `prepared` is None until a client has sent all of its breakpoints.
        """
        unprepared: Set[int] = set()
        if prepared is not None:
            unprepared = chosen - self._table.ranks(lambda p: p.debugger.unavailable) - prepared
            awaited = unprepared if self.waits_for_absent else unprepared & self._table.ranks()
            self.may_begin |= not awaited
            self._stop_held(prepared)
        has_begun = False
        for process in self._table if self.may_begin else ():
            if (reply := process.at_entry) is not None and process.rank not in unprepared:
                process.at_entry, process.has_begun, has_begun = None, True, True
                reply(Proceed(stop=stop_on_entry))
        self._end(lambda hold: bool(hold.process.debugger.unavailable), stop=False)
        return has_begun

    def skip(self) -> None:
        """Let every held rank run on, since no client will come."""
        self._end(lambda hold: True, stop=False)

    def _stop_held(self, prepared: Set[int]) -> None:
        """Stop the prepared ranks. The first failure stops before others, and so gets the focus."""
        first = self._first_failure
        first_is_done = self._first_failure_is_shown or bool(first and first.debugger.unavailable)

        def can_stop(hold: _Hold) -> bool:
            has_turn = first_is_done or hold.process is first or not hold.is_failure
            is_ready = hold.process.rank in prepared and not hold.process.debugger.unavailable
            return has_turn and is_ready

        self._end(can_stop, stop=True)

    def _end(self, is_due: Callable[[_Hold], bool], stop: bool) -> None:
        for hold in list(filter(is_due, self._holds)):
            self._holds.remove(hold)
            hold.reply(Proceed(stop))
