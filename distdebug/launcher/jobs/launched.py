"""A job whose ranks the launcher starts itself, and starts again when it is rerun."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import os
import signal
from collections.abc import Awaitable
from typing import Any

from distdebug.aio import Tasks, first_of
from distdebug.dap.channel import Channel
from distdebug.dap.framing import Json
from distdebug.host import memory, ports
from distdebug.launcher.debug.coordinator import DebugCoordinator
from distdebug.launcher.debug.external import ExternalDebugger, ExternalDebugging
from distdebug.launcher.debug.interface import FrontEnd
from distdebug.launcher.debug.prompt_host import MakePrompt
from distdebug.launcher.jobs import gpu_notices, teardown
from distdebug.launcher.jobs.base import Job
from distdebug.launcher.jobs.children import Children
from distdebug.launcher.jobs.dispatch import Receivers
from distdebug.launcher.jobs.process_set import ProcessSet
from distdebug.launcher.jobs.reruns import Reruns
from distdebug.launcher.jobs.run import Run
from distdebug.launcher.jobs.stopping import Stopping
from distdebug.launcher.ranks import child_server
from distdebug.launcher.ranks.ownership import OwnRanks
from distdebug.model.errors import UsageError
from distdebug.model.ranks import EVERY_RANK, name_ranks
from distdebug.model.spec import JobSpec
from distdebug.model.streams import STDOUT
from distdebug.supervisor.blame import Failure
from distdebug.supervisor.output import open_logs

_LAST_MESSAGES_SECONDS = 1.0


class LaunchedJob(Job):
    """Owns the store's port, and a ProcessSet for each run and for the spares."""

    _process_set: ProcessSet

    def __init__(
        self,
        spec: JobSpec,
        external: ExternalDebugger | None = None,
        owner: tuple[Channel, Json] | None = None,
        make_prompt: MakePrompt | None = None,
        front_end: FrontEnd | None = None,
    ) -> None:
        """`owner` is the editor that has started the job, with its launch request."""
        super().__init__(spec, OwnRanks(), mirror_only=owner is not None and not os.isatty(STDOUT))
        self._debugging = (
            ExternalDebugging(external, spec, self._screen)
            if external
            else DebugCoordinator(
                spec, self._reporter, self, self._ownership, make_prompt, owner, front_end
            )
        )
        self._process_sets: list[ProcessSet] = []
        self._dismissals = Tasks()
        self._numbers = itertools.count(1)
        self._reruns = Reruns(spec, self._start, self._reporter, self._debugging, self._end_run)

    def _prepare(self, cleanup: contextlib.AsyncExitStack) -> None:
        self._master_port = cleanup.enter_context(ports.reserve_store_port(self._spec.master_port))
        self._open_logs()
        cleanup.push_async_callback(self._dismiss)
        if signal.getsignal(signal.SIGTSTP) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(signal.SIGTSTP, self._suspend)

    def _begin_first_run(self) -> None:
        self._begin(self._start(is_spare=False))
        self._gpu_notices = gpu_notices.announce(self._spec, self._screen.say)
        self._reruns.start(self._process_set)

    def _expects_another_run(self, failure: Failure | None) -> bool:
        return self._spec.watch or self._reruns.wanted.is_set()

    async def _wait_for_another_run(self, exit_code: int) -> None:
        if not self._reruns.wanted.is_set():
            self._reruns.wait_for_change(exit_code)
            await first_of(self._reruns.wanted.wait(), self._interrupted.wait())
        elif exit_code:  # the failure was printed after the line that announced the rerun
            self._screen.say("that failure was the old run's; the new run begins")

    def _begin_another_run(self) -> bool:
        try:
            self._open_logs()
            self._begin(self._reruns.next_process_set())
        except (UsageError, OSError) as error:
            self._interrupt(2, f"cannot rerun: {error}")
            return False
        for old in [each for each in self._process_sets if each.guardian.gone.is_set()]:
            self._process_sets.remove(old)
            self._dismissals.start(old.guardian.dismiss())
        return True

    def _conclude_run(self, failure: Failure | None) -> int:
        advise = functools.partial(gpu_notices.advice, self._spec)
        return self._conclude(failure, advise, self._was_out_of_memory)

    async def _wind_up(self) -> None:
        await super()._wind_up()
        await self._reruns.close()
        await gpu_notices.finish_announcing(self._gpu_notices)

    def _receivers(self, run: Run) -> Receivers:
        return Receivers(run, self._reruns, self._children)

    def restart(self) -> None:
        if self._is_over or self._interrupted.is_set():
            raise UsageError("the job has ended")
        self._reruns.want("restarting")

    def _start(self, is_spare: bool) -> ProcessSet:
        spec, prompt = self._spec, self._debugging.prompt_host
        stdin_rank = min((r for r in spec.debug_ranks if r < spec.world_size), default=0)
        is_relayed = prompt and (prompt.shares_input or spec.is_from_adapter)
        started = ProcessSet(
            spec,
            next(self._numbers),
            self._master_port,
            self._folder,
            # Piped prompt commands are for the launcher alone. A terminal stays the rank's standard
            # input too, so that the rank's children can read it.
            reads_input=None if prompt and prompt.is_scripted else stdin_rank,
            relays_input=stdin_rank if is_relayed else None,
            is_spare=is_spare,
        )
        self._process_sets.append(started)
        return started

    def _begin(self, started: ProcessSet) -> None:
        self._stopping = Stopping(
            self._spec,
            started.guardian,
            self._debugging.grace_seconds,
            lambda: (children.run.table, children.parent),
            self._reporter.say_after_output,
        )
        children = self._children = Children(
            self._spec, self._folder, self._reporter, self._new_run, self._stopping
        )
        self._process_set = started
        if self._spec.world_size == 1:
            children.parent = started.processes[0]
        for process, ends in zip(started.processes, started.ends, strict=True):
            self._reporter.output.add(process.id, ends.stdout, ends.stderr, ends.faults)
            children.run.add(process)
        started.activate(children.process_exited, lambda reason: self._interrupt(2, reason))

    def _use_folder(self, folder: str, cleanup: contextlib.AsyncExitStack) -> None:
        cleanup.enter_context(
            child_server.listening(folder, lambda child: self._children.admit(child))
        )

    def _report_absent_ranks(self) -> None:
        chosen, size = self._spec.debug_ranks, self._children.largest_size
        if chosen != EVERY_RANK and (absent := {rank for rank in chosen if rank >= size}):
            self._screen.say(
                f"{name_ranks(absent)} of --debug-rank never appeared: the job had only "
                f"{name_ranks(range(size))}. If the script does not start its own, raise -n"
            )

    async def _finish_run(self) -> Failure | None:
        kills_before = memory.out_of_memory_kills()
        failure: Failure | None = await self._unless_interrupted(self._children.wait())
        run, processes = self._run, self._process_set.guardian
        has_succeeded = failure is None and not run.is_ending
        run.is_ending = True
        if not has_succeeded:
            await self._stopping.finish()  # first, since a rank's clean-up may use Ray
        run.ray.end()
        output = self._reporter.output
        # Do not wait for Ray's processes: some outlast their cluster by a minute.
        if has_succeeded and (self._spec.keep_children or not run.ray.is_wanted):
            await teardown.wait_for_children(
                self._spec, processes, output, self._screen, self._unless_interrupted
            )
        await teardown.end_all(self._stopping, processes, output, self._screen)
        if has_succeeded:
            run.hangs.warn_if_apart()
        self._report_absent_ranks()
        self._was_out_of_memory = memory.out_of_memory_kills() > kills_before
        return run.first_cause(failure)

    def _open_logs(self) -> None:
        spec = self._spec
        logs = open_logs(spec.log_dir, spec.world_size) if spec.log_dir else {}
        self._reporter.begin_run(logs, spec.show_ranks)

    async def _dismiss(self) -> None:
        await asyncio.gather(*(each.guardian.dismiss() for each in self._process_sets))

    async def _unless_interrupted(self, work: Awaitable[Any], timeout: float | None = None) -> Any:
        task, gone = asyncio.ensure_future(work), self._process_set.guardian.gone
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

    def _end_run(self) -> None:
        self._run.is_ending = True
        self._stopping.begin(signal.SIGTERM)

    def _stop_ranks(self, number: int) -> None:
        if number == signal.SIGKILL:
            self._stopping.kill()
            return
        if not self._spec.is_from_adapter:
            self._stopping.hint = "; press Ctrl-C to end the job now"
        self._stopping.begin(number)

    def _suspend(self) -> None:
        """Pass Ctrl-Z on. The terminal does not reach the ranks, which have their own sessions."""
        self._process_set.guardian.pass_on(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        self._process_set.guardian.pass_on(signal.SIGCONT)
