"""Decides when the job is rerun: on request, or under --watch when a source file is saved."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Iterable

from distdebug.aio import Tasks
from distdebug.host.sources import Sources
from distdebug.launcher.debug.interface import Debugging
from distdebug.launcher.ranks.table import Process
from distdebug.launcher.reporter import Reporter
from distdebug.model.messages.from_rank import LibraryImported, NeedsColdStart, SourceLoaded
from distdebug.model.spec import JobSpec
from distdebug.model.wire import Reply


class Reruns:
    """Owns the watched sources, and the request for another run (`wanted`). Reruns start cold."""

    def __init__(
        self, spec: JobSpec, reporter: Reporter, debugging: Debugging, end_run: Callable[[], None]
    ) -> None:
        self.wanted = asyncio.Event()
        self.was_saved = False  # since the current run began
        self._spec = spec
        self._reporter = reporter
        self._debugging = debugging
        self._end_run = end_run
        self._sources = Sources()
        self._tasks = Tasks()
        self._is_idle = False

    def watch(self, words: Iterable[str]) -> None:
        """`words` are from the command line. Those that name files are sources too."""
        for word in words:
            self._sources.add(os.path.abspath(word))
        if self._spec.watch:
            self._tasks.start(self._watch_sources())

    async def close(self) -> None:
        self._tasks.cancel()

    def handle_source(self, process: Process, message: SourceLoaded, reply: Reply) -> None:
        self._sources.add(message.file, message.version)

    def handle_library(self, process: Process, message: LibraryImported, reply: Reply) -> None:
        """Do nothing: only spares import libraries in advance."""

    def handle_cold_start(self, process: Process, message: NeedsColdStart, reply: Reply) -> None:
        self.want("")

    def want(self, announcement: str) -> None:
        """End the current run, so that another can begin."""
        if not self.wanted.is_set():
            self.wanted.set()
            self._end_run()
            if announcement:
                self._reporter.say_after_output(announcement)

    def wait_for_change(self, exit_code: int) -> None:
        self._is_idle = True
        how = f"failed with exit code {exit_code}" if exit_code else "succeeded"
        self._reporter.say_after_output(f"the run {how}; waiting for a source file to be saved ...")
        self._debugging.notify_of_idleness()

    def begin_run(self) -> str | None:
        """Accept the sources as they are now. Returns one whose edit makes preloading stale."""
        self._is_idle = False
        self.was_saved = False
        self.wanted.clear()
        return self._sources.take_changes()

    async def _watch_sources(self) -> None:
        async for file in self._sources.saves():
            self.was_saved = True
            self.want(f"{os.path.basename(file)} was saved; running again")
