"""What the jobs of `run` and `exec` share: a guardian owns their processes, and they can rerun."""

from __future__ import annotations

import abc
import asyncio
import contextlib
import os
from collections.abc import Awaitable
from typing import Any

from distdebug.aio import first_of
from distdebug.dap.channel import Channel
from distdebug.dap.framing import Json
from distdebug.launcher.debug.coordinator import DebugCoordinator
from distdebug.launcher.debug.external import ExternalDebugger, ExternalDebugging
from distdebug.launcher.debug.interface import FrontEnd
from distdebug.launcher.debug.prompt_host import MakePrompt
from distdebug.launcher.jobs.base import Job
from distdebug.launcher.jobs.reruns import Reruns
from distdebug.launcher.ranks import child_server
from distdebug.launcher.ranks.child_server import Child
from distdebug.launcher.ranks.ownership import OwnRanks
from distdebug.model.errors import UsageError
from distdebug.model.ranks import EVERY_RANK, name_ranks
from distdebug.model.spec import JobSpec
from distdebug.model.streams import STDOUT
from distdebug.supervisor.blame import Failure
from distdebug.supervisor.processes import Processes

_LAST_MESSAGES_SECONDS = 1.0


class LocalJob(Job):
    """Owns the socket at which followed processes join, and the wait for a rerun."""

    _reruns: Reruns
    _guardian: Processes  # the current run's

    def __init__(
        self,
        spec: JobSpec,
        external: ExternalDebugger | None = None,
        owner: tuple[Channel, Json] | None = None,
        make_prompt: MakePrompt | None = None,
        front_end: FrontEnd | None = None,
    ) -> None:
        """`owner` is the editor that has started the job, with its launch request."""
        self._is_in_console = owner is not None and not os.isatty(STDOUT)
        super().__init__(spec, OwnRanks(), mirror_only=self._is_in_console)
        self._debugging = (
            ExternalDebugging(external, spec, self._screen)
            if external
            else DebugCoordinator(
                spec, self._reporter, self, self._ownership, make_prompt, owner, front_end
            )
        )

    @abc.abstractmethod
    def _admit_rank(self, child: Child) -> None: ...

    def _use_folder(self, folder: str, cleanup: contextlib.AsyncExitStack) -> None:
        cleanup.enter_context(child_server.listening(folder, self._admit))

    def _admit(self, child: Child) -> None:
        if child.arrival.worker is None:
            self._admit_rank(child)
        else:
            self._run.add_worker(child)

    def restart(self, at_origin: bool) -> None:
        if self._is_over or self._interrupted.is_set():
            raise UsageError("the job has ended")
        origins = (self._run.nans.origins or self._run.stops_before) if at_origin else {}
        if at_origin and not origins:
            raise UsageError(
                "there is no origin: `restart origin` follows a finding of --check-nan"
            )
        self._origins = origins
        self._reruns.want("restarting")

    def _expects_another_run(self, failure: Failure | None) -> bool:
        return self._spec.watch or self._reruns.wanted.is_set()

    async def _wait_for_another_run(self, exit_code: int) -> None:
        if self._reruns.was_saved or not self._reruns.wanted.is_set():
            self._origins = {}  # an edit may have mended or moved them
        if not self._reruns.wanted.is_set():
            self._reruns.wait_for_change(exit_code)
            await first_of(self._reruns.wanted.wait(), self._interrupted.wait())
        elif exit_code:  # the failure was printed after the line that announced the rerun
            self._screen.say("that failure was the old run's; the new run begins")

    async def _wind_up(self) -> None:
        await super()._wind_up()
        await self._reruns.close()

    async def _unless_interrupted(self, work: Awaitable[Any], timeout: float | None = None) -> Any:
        task, gone = asyncio.ensure_future(work), self._guardian.gone
        stops = [self._interrupted, self._reruns.wanted, gone]
        waits = [task, *(asyncio.ensure_future(stop.wait()) for stop in stops)]
        await asyncio.wait(waits, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if not task.done() and gone.is_set() and not self._run.is_ending:
            await asyncio.wait([task], timeout=_LAST_MESSAGES_SECONDS)
            if not task.done():
                self._interrupt(1, "the guardian process was killed, so the job is ended")
        for wait in waits:
            wait.cancel()
        return task.result() if task.done() and not task.cancelled() else None

    def _report_absent_ranks(self, size: int, advice: str) -> None:
        chosen = self._spec.debug_ranks
        if chosen != EVERY_RANK and (absent := {rank for rank in chosen if rank >= size}):
            self._screen.say(
                f"{name_ranks(absent)} of --debug-rank never appeared: the job had only "
                f"{name_ranks(range(size))}{advice}"
            )
