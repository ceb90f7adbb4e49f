"""Debugs DataLoader workers: tells them where the breakpoints are, and holds those that stop."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Set
from typing import TYPE_CHECKING, NamedTuple

from distdebug.aio import Tasks
from distdebug.launcher.debug.links import ENDING, Links
from distdebug.launcher.ranks.table import Process, ProcessTable
from distdebug.model.messages.answers import Proceed
from distdebug.model.messages.from_rank import EndingWorker
from distdebug.model.messages.to_worker import BreakpointPlaces
from distdebug.model.process_id import ProcessId
from distdebug.model.wire import Reply

if TYPE_CHECKING:
    from distdebug.mux.session import Session

_NOWHERE = BreakpointPlaces({}, [])
_POLL_SECONDS = 0.1
_LEAVING_SECONDS = 1.0  # for a worker that the user has resumed to exit by itself, or to stop again


class _Wait(NamedTuple):
    worker: Process
    is_stop: bool  # if not, the worker only waits for its debugger to get the breakpoints
    reply: Reply


class Workers:
    """Owns the unanswered questions of one run's workers, and what each has been told."""

    def __init__(
        self,
        table: ProcessTable,
        links: Links,
        session: Callable[[], Session | None],
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` is called when a worker comes, goes or begins to wait. It calls `update`."""
        self._table = table
        self._links = links
        self._session = session
        self._on_change = on_change
        self._waits: list[_Wait] = []
        self._told: dict[Process, BreakpointPlaces] = {}
        self._tasks = Tasks()

    @property
    def held(self) -> set[ProcessId]:
        """The workers that have asked to stop, and have no debugger to stop in yet."""
        return {wait.worker.id for wait in self._waits if wait.is_stop}

    def add(self, worker: Process) -> None:
        self._table.add(worker)
        worker.peer.on_close = lambda: self._forget(worker)
        self._on_change()

    def handle_ready(self, worker: Process, reply: Reply) -> None:
        """The worker has entered a function that has a breakpoint."""
        self.start_or_hold(worker, False, reply)
        self._on_change()

    def start_or_hold(self, worker: Process, is_stop: bool, reply: Reply) -> bool:
        """Have a worker start its debugger and ask again, or else hold it. Returns whether held."""
        if not worker.debugger.is_ordered:
            reply(Proceed(start_debugger=self._links.order(worker)))
            return False
        self._waits.append(_Wait(worker, is_stop, reply))
        return True

    def update(self, debugged: Set[int], skips_stops: bool) -> None:
        """Send new breakpoints, and answer the workers that may go on. Call after any change."""
        session = self._session()
        places = session.breakpoint_places if session else _NOWHERE
        told, self._told = self._told, {}
        for worker in self._table.workers:
            self._told[worker] = places if worker.rank in debugged else _NOWHERE
            if self._told[worker] != told.get(worker, _NOWHERE):
                worker.peer.send(self._told[worker])
        prepared = session.prepared_workers if session and session.configured else set()
        waits, self._waits = self._waits, []
        for wait in waits:
            if wait.worker.id in prepared:
                wait.reply(Proceed(wait.is_stop))
            elif wait.worker.debugger.unavailable or (
                session is None and (skips_stops or not wait.is_stop)
            ):
                wait.reply()
            else:
                self._waits.append(wait)

    def handle_ending(self, process: Process, message: EndingWorker, reply: Reply) -> None:
        """A rank is about to end a worker. Answer once the user no longer debugs that worker."""

        async def wait(worker: Process) -> None:
            quiet = 0.0
            while worker.is_connected and worker.debugger.is_ordered and quiet < _LEAVING_SECONDS:
                await asyncio.sleep(_POLL_SECONDS)
                session = self._session()
                is_in_use = any(each.worker is worker for each in self._waits) or (
                    session is not None and session.is_in_use(worker.id)
                )
                quiet = 0.0 if is_in_use else quiet + _POLL_SECONDS
            reply()

        if found := [worker for worker in self._table.workers if worker.id.pid == message.pid]:
            self._tasks.start(wait(found[0]))
        else:
            reply()

    def _forget(self, worker: Process) -> None:
        if worker in self._table:
            self._table.remove(worker)
            self._links.make_unavailable(worker, ENDING)
            self._on_change()
