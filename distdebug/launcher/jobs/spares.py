"""Reruns the job of `run` from spares, which have imported its libraries in advance."""

from __future__ import annotations

import asyncio
import itertools
import os
import time
from collections import Counter
from collections.abc import Callable
from typing import final

from distdebug.host import memory
from distdebug.launcher.debug.interface import Debugging
from distdebug.launcher.jobs.process_set import ProcessSet
from distdebug.launcher.jobs.reruns import Reruns
from distdebug.launcher.ranks.table import Process
from distdebug.launcher.reporter import Reporter
from distdebug.model.errors import UsageError
from distdebug.model.messages.answers import Preloads
from distdebug.model.messages.from_rank import LibraryImported, NeedsColdStart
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
class WarmReruns(Reruns):
    """Owns the spares, and decides whether a rerun can use them."""

    def __init__(
        self,
        spec: JobSpec,
        reporter: Reporter,
        debugging: Debugging,
        end_run: Callable[[], None],
        start: Callable[[bool], ProcessSet],
    ) -> None:
        super().__init__(spec, reporter, debugging, end_run)
        self._start = start
        self._imported_at = time.monotonic()
        self._spares: ProcessSet | None = None
        self._cold_because: NeedsColdStart | None = None
        self._misses: Counter[str | None] = Counter()  # by package: warm runs given up in a row
        self._is_warm = False
        self._lacks_room = False

    def start(self, first: ProcessSet) -> None:
        self._current = first
        self.watch([] if self._spec.is_module else [self._spec.target])
        if not self._spec.cold:
            self._tasks.start(self._maintain_spares())

    async def close(self) -> None:
        await super().close()
        if (spares := self._spares) is not None:
            spares.discard()
            await spares.guardian.wait()

    def handle_library(self, process: Process, message: LibraryImported, reply: Reply) -> None:
        if process.index is not None:
            process.libraries.append(message.step)
            self._imported_at = time.monotonic()

    def handle_cold_start(self, process: Process, message: NeedsColdStart, reply: Reply) -> None:
        self._cold_because = self._cold_because or message
        super().handle_cold_start(process, message, reply)

    def next_process_set(self) -> ProcessSet:
        spares, self._spares = self._spares, None
        edited = self.begin_run()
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
        self._cold_because, self._imported_at = None, time.monotonic()
        self._current = spares if spares and not problem else self._start(False)
        return self._current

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
