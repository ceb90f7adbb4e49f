"""A job whose ranks the launcher starts itself, and starts again when it is rerun."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
from collections.abc import Awaitable
from typing import Any

from distdebug.aio import first_of
from distdebug.host import memory, ports
from distdebug.launcher.debug.external import ExternalDebugging
from distdebug.launcher.jobs import gpu_notices, teardown
from distdebug.launcher.jobs.base import Job
from distdebug.launcher.jobs.children import Children
from distdebug.launcher.jobs.process_set import ProcessSet
from distdebug.launcher.jobs.reruns import Reruns
from distdebug.launcher.jobs.run import Run
from distdebug.launcher.ranks import child_server
from distdebug.model.errors import UsageError
from distdebug.model.ranks import EVERY_RANK, name_ranks
from distdebug.model.spec import JobSpec
from distdebug.model.wire import Message
from distdebug.supervisor.blame import Failure
from distdebug.supervisor.guardian import GRACE_SECONDS
from distdebug.supervisor.output import open_logs

_LAST_NEWS_SECONDS = 1.0
_GRACE_UNDER_DEBUGGER_SECONDS = 0.5  # PyCharm kills the whole tree 1 s after Stop


class LaunchedJob(Job):
    _launch: ProcessSet

    def _prepare(self, cleanup: contextlib.AsyncExitStack) -> None:
        self._master_port = cleanup.enter_context(ports.reserve_store_port(self._spec.master_port))
        self._launches: list[ProcessSet] = []
        self._launched = 0
        self._rerunning = Reruns(
            self._spec, self._start, self._voice, self._debugging, self._end_run
        )
        self._open_logs()
        cleanup.push_async_callback(self._dismiss)
        if signal.getsignal(signal.SIGTSTP) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(signal.SIGTSTP, self._suspend)

    async def _live(self) -> int:
        rerunning = self._rerunning
        self._begin(self._start(is_spare=False))
        announcing = gpu_notices.announce(self._spec, self._screen.say)
        self._announce()
        rerunning.start()
        while True:
            kills_before = memory.out_of_memory_kills()
            verdict = await self._finish_run()
            killed_for_memory = memory.out_of_memory_kills() > kills_before
            if self._interrupted.is_set() or not (self._spec.watch or rerunning.wanted.is_set()):
                break
            exit_code, verdict = self._conclude(verdict, killed_for_memory), None
            if not await self._rerun(exit_code):
                break
        await self._leave_prompt()
        await rerunning.close()
        await gpu_notices.finish_announcing(announcing)
        return self._conclude(verdict, killed_for_memory)

    def restart(self) -> None:
        if self._is_over or self._interrupted.is_set():
            raise UsageError("the job has ended")
        self._rerunning.want("restarting")

    def _start(self, is_spare: bool) -> ProcessSet:
        spec, prompting = self._spec, self._prompting
        stdin_rank = min((r for r in spec.debug_ranks if r < spec.world_size), default=0)
        is_following = isinstance(self._debugging, ExternalDebugging)
        self._launched += 1
        launch = ProcessSet(
            spec,
            self._launched,
            self._master_port,
            self._folder,
            _GRACE_UNDER_DEBUGGER_SECONDS if is_following else GRACE_SECONDS,
            # A script of commands is ours alone. A terminal stays the rank's too, for its children.
            reads_input=None if prompting and prompting.is_scripted else stdin_rank,
            relays_input=stdin_rank if prompting and prompting.shares_input else None,
            is_spare=is_spare,
        )
        self._launches.append(launch)
        return launch

    def _begin(self, launch: ProcessSet) -> None:
        family = self._family = Children(self._spec, self._voice, self._debugging, self._begin_run)
        self._launch = launch
        family.run.probes.peers.update(launch.peers)
        for rank, ends in enumerate(launch.ends):
            self._voice.output.add(rank, ends.stdout, ends.stderr, ends.faults)

        def hear(rank: int, message: Message) -> None:
            if not self._rerunning.hear(rank, message):
                family.hear(rank, message)

        launch.activate(hear, family.exited, lambda reason: self._interrupt(2, reason))

    def _begin_run(self, spec: JobSpec) -> Run:
        self._run = Run(spec, self._voice, self._debugging, self._hung)
        return self._run

    def _use_folder(self, folder: str, cleanup: contextlib.AsyncExitStack) -> None:
        cleanup.enter_context(
            child_server.listening(folder, lambda child: self._family.admit(child))
        )

    def _tell_of_absent_ranks(self) -> None:
        chosen, size = self._spec.debug_ranks, self._family.largest_size
        if chosen != EVERY_RANK and (absent := {rank for rank in chosen if rank >= size}):
            self._screen.say(
                f"{name_ranks(absent)} of --debug-rank never appeared: the job had only "
                f"{name_ranks(range(size))}. If the script does not start its own, raise -n"
            )

    async def _finish_run(self) -> Failure | None:
        verdict: Failure | None = await self._unless_interrupted(self._family.wait())
        run, processes = self._run, self._launch.processes
        has_succeeded = verdict is None and not run.is_ending
        run.is_ending = True
        run.ray.end()
        output = self._voice.output
        # Some of Ray's processes outlast their cluster by a minute, so they are not waited for.
        if has_succeeded and (self._spec.keep_children or not run.ray.is_wanted):
            await teardown.see_to_children(
                self._spec, processes, output, self._screen, self._unless_interrupted
            )
        await teardown.end_all(processes, output, self._screen)
        if has_succeeded:
            run.watch.warn_if_apart()
        self._tell_of_absent_ranks()
        return run.first_cause(verdict)

    async def _rerun(self, exit_code: int) -> bool:
        """Returns whether a new run has begun."""
        rerunning = self._rerunning
        if not rerunning.wanted.is_set():
            rerunning.wait_for_change(exit_code)
            await first_of(rerunning.wanted.wait(), self._interrupted.wait())
        elif exit_code:  # its report has come after the word of the rerun
            self._screen.say("that failure was the old run's; the new run begins")
        self._debugging.end_run()
        self._voice.output.close_logs()
        if self._interrupted.is_set():
            return False
        try:
            self._open_logs()
            self._begin(rerunning.next_launch())
        except (UsageError, OSError) as error:
            self._interrupt(2, f"cannot rerun: {error}")
            return False
        for old in [launch for launch in self._launches if launch.processes.gone.is_set()]:
            self._launches.remove(old)
            old.dismiss()
        return True

    def _open_logs(self) -> None:
        spec = self._spec
        logs = open_logs(spec.log_dir, spec.world_size) if spec.log_dir else []
        self._voice.begin_run(logs, spec.show_ranks)

    async def _dismiss(self) -> None:
        await asyncio.gather(*(launch.dismiss() for launch in self._launches))

    async def _unless_interrupted(self, work: Awaitable[Any], timeout: float | None = None) -> Any:
        task, gone = asyncio.ensure_future(work), self._launch.processes.gone
        stops = [self._interrupted, self._rerunning.wanted, gone]
        waits = [task, *(asyncio.ensure_future(stop.wait()) for stop in stops)]
        await asyncio.wait(waits, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if not task.done() and gone.is_set() and not self._run.is_ending:
            await asyncio.wait([task], timeout=_LAST_NEWS_SECONDS)
            if not task.done():
                self._interrupt(1, "the guardian process was killed, so the job is ended")
        for wait in waits:
            wait.cancel()
        return task.result() if task.done() and not task.cancelled() else None

    def _end_run(self) -> None:
        self._run.is_ending = True
        self._launch.processes.signal(signal.SIGTERM)

    def _stop_ranks(self, number: int) -> None:
        if number == signal.SIGINT:
            self._family.pass_on_interrupt()
        self._launch.processes.signal(number)

    def _suspend(self) -> None:
        """Ctrl-Z. The ranks have sessions of their own, so the terminal does not reach them."""
        self._launch.processes.pass_on(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        self._launch.processes.pass_on(signal.SIGCONT)
