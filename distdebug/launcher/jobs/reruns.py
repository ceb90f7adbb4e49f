"""Decides when the job is rerun, and whether from spares that have imported its libraries."""

from __future__ import annotations

import asyncio
import itertools
import os
import time
from collections import Counter
from collections.abc import Callable
from typing import final

from distdebug.aio import Tasks
from distdebug.host import memory
from distdebug.host.sources import Sources
from distdebug.launcher.debug.interface import Debugging
from distdebug.launcher.jobs.process_set import ProcessSet
from distdebug.launcher.ranks.table import Process
from distdebug.launcher.reporter import Reporter
from distdebug.model.errors import UsageError
from distdebug.model.messages.answers import Preloads
from distdebug.model.messages.from_rank import LibraryImported, NeedsColdStart, SourceLoaded
from distdebug.model.spec import JobSpec
from distdebug.model.wire import Reply
from distdebug.mux.target.link import debugpy_file

_POLL_SECONDS = 0.2
# Spares would slow a job that is still starting. They start once a rank stops, the run ends, or no
# rank has imported a library for this long.
_SETTLED_SECONDS = 3.0
_BYTES_PER_SPARE = 400 << 20
_MISSES_BEFORE_LEFT_OUT = 2


@final
class Reruns:
    """Owns the spares, the watched sources, and the request for another run (`wanted`)."""

    def __init__(
        self,
        spec: JobSpec,
        start: Callable[[bool], ProcessSet],
        reporter: Reporter,
        debugging: Debugging,
        end_run: Callable[[], None],
    ) -> None:
        self.wanted = asyncio.Event()
        self._spec = spec
        self._start = start
        self._reporter = reporter
        self._debugging = debugging
        self._end_run = end_run
        self._sources = Sources()
        self._tasks = Tasks()
        self._imported_at = time.monotonic()
        self._is_idle = False
        self._spares: ProcessSet | None = None
        self._cold_because: NeedsColdStart | None = None
        self._misses: Counter[str | None] = Counter()  # by package: warm runs given up in a row
        self._is_warm = False
        self._lacks_room = False

    def start(self, first: ProcessSet) -> None:
        self._current = first
        if not self._spec.is_module:
            self._sources.add(os.path.abspath(self._spec.target))
        if not self._spec.cold:
            self._tasks.start(self._maintain_spares())
        if self._spec.watch:
            self._tasks.start(self._watch_sources())

    async def close(self) -> None:
        self._tasks.cancel()
        if (spares := self._spares) is not None:
            spares.discard()
            await spares.guardian.wait()

    def handle_source(self, process: Process, message: SourceLoaded, reply: Reply) -> None:
        if process.index is not None:
            self._sources.add(message.file, message.version)

    def handle_library(self, process: Process, message: LibraryImported, reply: Reply) -> None:
        if process.index is not None:
            process.libraries.append(message.step)
            self._imported_at = time.monotonic()

    def handle_cold_start(self, process: Process, message: NeedsColdStart, reply: Reply) -> None:
        self._cold_because = self._cold_because or message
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

    def next_process_set(self) -> ProcessSet:
        spares, self._spares = self._spares, None
        edited = self._sources.take_changes()
        problem = self._cold_because or (spares.problem if spares else None)
        if problem:
            self._misses[problem.package] += 1
        elif self._is_warm:
            self._misses = Counter(dict.fromkeys(self._left_out(), _MISSES_BEFORE_LEFT_OUT))
        if edited and spares and not problem:
            problem = NeedsColdStart(
                f"{os.path.basename(edited)} has changed its imports or variables"
            )
        if problem:
            self._reporter.say_after_output(f"starting cold, since {problem.reason}")
        if problem and spares:
            spares.discard()
        self._is_warm = bool(spares and not problem)
        self._cold_because, self._is_idle, self._imported_at = None, False, time.monotonic()
        self.wanted.clear()
        self._current = spares if spares and not problem else self._start(False)
        return self._current

    async def _watch_sources(self) -> None:
        async for file in self._sources.saves():
            self.want(f"{os.path.basename(file)} was saved; running again")

    async def _maintain_spares(self) -> None:
        debugging = self._debugging
        while not self._lacks_room:
            await asyncio.sleep(_POLL_SECONDS)
            if self.wanted.is_set() or not (self._spec.watch or debugging.session):
                continue
            has_settled = time.monotonic() - self._imported_at >= _SETTLED_SECONDS
            has_libraries = any(process.libraries for process in self._current.processes)
            if self._is_idle or debugging.stopped_ranks or (has_libraries and has_settled):
                spares = self._spares or self._start_spares()
                self._sources.read_new()
                if spares:
                    self._send_preloads(spares)

    def _start_spares(self) -> ProcessSet | None:
        self._lacks_room = memory.available_bytes() < self._spec.world_size * _BYTES_PER_SPARE
        try:
            self._spares = None if self._lacks_room else self._start(True)
        except (OSError, UsageError):
            self._lacks_room = True
        if self._lacks_room:
            self._reporter.say_after_output(
                "there is no room for spare interpreters, so reruns will start cold"
            )
        return self._spares

    def _send_preloads(self, spares: ProcessSet) -> None:
        """Tell each idle spare what its rank has imported since the spare was last told."""
        left_out = self._left_out()
        for spare in list(spares.idle):
            imported = self._current.processes[spare.rank].libraries
            steps = list(itertools.takewhile(lambda step: step.package not in left_out, imported))
            if len(steps) != spare.libraries_sent:
                debugpy = debugpy_file() if self._debugging.will_debug(spare.rank) else ""
                spares.idle.pop(spare)(Preloads(steps[spare.libraries_sent or 0 :], debugpy))
                spare.libraries_sent = len(steps)

    def _left_out(self) -> set[str | None]:
        """The packages that are no longer preloaded, since they keep forcing cold starts.

        For example, a script may put the time in an environment variable before importing a
        package.
        """
        return {name for name, count in self._misses.items() if count >= _MISSES_BEFORE_LEFT_OUT}
