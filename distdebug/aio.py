"""Helpers for the launcher's event loop: background tasks, waits, and reports of our own bugs."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any

# What an editor is told when `reporting_bugs` has caught an error.
INTERNAL_ERROR = "distdebug: internal error; the job's own output says how to report it"


class Tasks:
    """Owns background tasks: keeps them from the garbage collector, and cancels them together."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._forget)
        return task

    def cancel(self) -> None:
        for task in list(self._running):
            task.cancel()

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        if not task.cancelled():
            with reporting_bugs("running a background task"):
                task.result()


@contextlib.contextmanager
def reporting_bugs(doing: str, then: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Pass an exception to the loop's handler, which reports an internal error, and call `then`."""
    try:
        yield
    except Exception as error:
        asyncio.get_running_loop().call_exception_handler({"message": doing, "exception": error})
        then()


async def first_of(
    work: Awaitable[Any], *others: Awaitable[Any], timeout: float | None = None
) -> Any:
    """The result of `work`, or None if another wait or the timeout ends first. Cancels the rest."""
    tasks = [asyncio.ensure_future(each) for each in (work, *others)]
    try:
        await asyncio.wait(tasks, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        return tasks[0].result() if tasks[0].done() else None
    finally:
        for task in tasks:
            task.cancel()
