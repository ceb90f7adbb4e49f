"""Prints the launcher's own lines in order with the output of the current run's ranks."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Set
from typing import Any, BinaryIO

from distdebug.display.screen import Screen
from distdebug.model import debug_log
from distdebug.model.process_id import ProcessId
from distdebug.supervisor.output import Output


class Reporter:
    """Owns the job's screen, and the output of its current run."""

    def __init__(self, on_error: Callable[[OSError], None], mirror_only: bool) -> None:
        self.screen = Screen(self._note_pressure, on_error, mirror_only)
        self.screen.before_answer = lambda: self.output.drain()
        self._is_full = False
        self.begin_run({}, None)
        self._loop = asyncio.get_running_loop()
        self._loop.set_exception_handler(self._report_bug)
        debug_log.report_to(self._say_from_any_thread)

    def begin_run(self, logs: dict[ProcessId, BinaryIO], shown: Set[int] | None) -> None:
        self._said: set[str] = set()
        screen = self.screen
        self.output = Output(logs, shown, screen.show, screen.say, screen.redrawn_streams)
        self.output.set_reading(not self._is_full)

    def say_after_output(self, text: str) -> None:
        """Flush the ranks' output, then print a line."""
        self.output.drain()
        self.screen.say(text)

    def say_once(self, text: str, topic: str | None = None) -> None:
        """Print a line, unless this run has had the same line, or one with the same topic."""
        if (topic or text) not in self._said:
            self._said.add(topic or text)
            self.screen.say(text)

    def _say_from_any_thread(self, text: str) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self.screen.say, text)

    def _report_bug(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """The event loop's exception handler: report an uncaught exception as an internal error."""
        error = context.get("exception")
        debug_log.log.error("%s", context["message"], exc_info=error)
        if error is not None:
            self.say_once(
                f"internal error ({type(error).__name__}: {str(error)[:200]}); the job goes on. To "
                f"report this bug, run with {debug_log.VARIABLE}=FILE, and attach that file"
            )

    def _note_pressure(self, is_full: bool) -> None:
        self._is_full = is_full
        self.output.set_reading(not is_full)
