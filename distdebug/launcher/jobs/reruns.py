"""When the job is run again, and whether from spares that have imported its libraries."""

from __future__ import annotations

import asyncio
import itertools
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable

from distdebug.aio import Tasks
from distdebug.host import memory
from distdebug.host.sources import Sources
from distdebug.launcher.debug.coordinator import DebugCoordinator
from distdebug.launcher.debug.external import ExternalDebugging
from distdebug.launcher.jobs.process_set import ProcessSet
from distdebug.launcher.reporter import Reporter
from distdebug.model.errors import UsageError
from distdebug.model.preloads import Preload
from distdebug.model.spec import JobSpec
from distdebug.model.wire import Message
from distdebug.mux.target.link import debugpy_file

_TEND_SECONDS = 0.2
# Spares would slow a job that is still starting, so they wait for a stop, its end, or this long.
_SETTLED_SECONDS = 3.0
_BYTES_A_SPARE = 400 << 20
_MISSES_BEFORE_LEFT_OUT = 2


class Reruns:
    def __init__(
        self,
        spec: JobSpec,
        start: Callable[[bool], ProcessSet],
        voice: Reporter,
        debugging: DebugCoordinator | ExternalDebugging,
        end_run: Callable[[], None],
    ) -> None:
        self.wanted = asyncio.Event()
        self._spec = spec
        self._start = start
        self._voice = voice
        self._debugging = debugging
        self._end_run = end_run
        self._sources = Sources()
        self._tasks = Tasks()
        self._steps: defaultdict[int, list[Preload]] = defaultdict(list)
        self._imported_at = time.monotonic()
        self._is_idle = False
        self._spares: ProcessSet | None = None
        self._sent: dict[int, int] = {}  # how many of its steps each spare has been given
        self._cold_because: Message | None = None
        self._misses: Counter[str | None] = Counter()  # by package: warm runs given up in a row
        self._is_warm = False
        self._lacks_room = False

    def start(self) -> None:
        if not self._spec.is_module:
            self._sources.add(os.path.abspath(self._spec.target))
        if not self._spec.cold:
            self._tasks.start(self._tend_spares())
        if self._spec.watch:
            self._tasks.start(self._watch_sources())

    async def close(self) -> None:
        self._tasks.cancel()
        if (spares := self._spares) is not None:
            spares.discard()
            await spares.processes.wait()

    def hear(self, rank: int, message: Message) -> bool:
        """Returns whether the message was for this."""
        kind = message["kind"]
        if kind == "source":
            self._sources.add(message["file"], message["version"])
        elif kind == "library":
            self._steps[rank].append(Preload(*message["step"]))
            self._imported_at = time.monotonic()
        elif kind == "needs_cold_start":
            self._cold_because = self._cold_because or message
            self.want("")
        return kind in ("source", "library", "needs_cold_start")

    def want(self, news: str) -> None:
        if not self.wanted.is_set():
            self.wanted.set()
            self._end_run()
            if news:
                self._voice.tell(news)

    def wait_for_change(self, exit_code: int) -> None:
        self._is_idle = True
        how = f"failed with exit code {exit_code}" if exit_code else "succeeded"
        self._voice.tell(f"the run {how}; waiting for a source file to be saved ...")
        self._debugging.tell_of_idleness()

    def next_launch(self) -> ProcessSet:
        spares, self._spares = self._spares, None
        edited = self._sources.take_changes()
        problem = self._cold_because or (spares.problem if spares else None)
        if problem:
            self._misses[problem["package"]] += 1
        elif self._is_warm:
            self._misses = Counter(dict.fromkeys(self._left_out(), _MISSES_BEFORE_LEFT_OUT))
        if edited and spares and not problem:
            problem = {"reason": f"{os.path.basename(edited)} has changed its imports or variables"}
        if problem:
            self._voice.tell(f"starting cold, since {problem['reason']}")
        if problem and spares:
            spares.discard()
        self._is_warm = bool(spares and not problem)
        self._steps.clear()
        self._cold_because, self._is_idle, self._imported_at = None, False, time.monotonic()
        self.wanted.clear()
        return spares if spares and not problem else self._start(False)

    async def _watch_sources(self) -> None:
        async for file in self._sources.saves():
            self.want(f"{os.path.basename(file)} was saved; running again")

    async def _tend_spares(self) -> None:
        debugging = self._debugging
        while not self._lacks_room:
            await asyncio.sleep(_TEND_SECONDS)
            if self.wanted.is_set() or not (self._spec.watch or debugging.session):
                continue
            has_settled = time.monotonic() - self._imported_at >= _SETTLED_SECONDS
            if self._is_idle or debugging.stopped_ranks or (self._steps and has_settled):
                self._feed(self._spares or self._start_spares())

    def _start_spares(self) -> ProcessSet | None:
        self._lacks_room = memory.available_bytes() < self._spec.world_size * _BYTES_A_SPARE
        try:
            self._spares, self._sent = None if self._lacks_room else self._start(True), {}
        except (OSError, UsageError):
            self._lacks_room = True
        if self._lacks_room:
            self._voice.tell("there is no room for spare interpreters, so reruns will start cold")
        return self._spares

    def _feed(self, spares: ProcessSet | None) -> None:
        self._sources.read_new()
        left_out = self._left_out()
        for rank in list(spares.idle) if spares else ():
            steps = list(
                itertools.takewhile(lambda s: s.package not in left_out, self._steps[rank])
            )
            if spares and len(steps) != self._sent.get(rank):
                spares.peers[rank].reply(
                    spares.idle.pop(rank),
                    steps=steps[self._sent.get(rank, 0) :],
                    debugpy=self._debugging.will_debug(rank) and debugpy_file(),
                )
                self._sent[rank] = len(steps)

    def _left_out(self) -> set[str | None]:
        """As when the script puts the time in a variable: no spare could match that."""
        return {name for name, count in self._misses.items() if count >= _MISSES_BEFORE_LEFT_OUT}
