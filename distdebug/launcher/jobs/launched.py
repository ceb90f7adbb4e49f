"""A job whose ranks the launcher starts itself, and starts again when it is rerun."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import os
import signal

from distdebug.aio import Tasks
from distdebug.host import memory, open_files, ports
from distdebug.launcher.jobs import gpu_notices, teardown
from distdebug.launcher.jobs.children import Children
from distdebug.launcher.jobs.dispatch import Receivers
from distdebug.launcher.jobs.local import LocalJob
from distdebug.launcher.jobs.process_set import ProcessSet
from distdebug.launcher.jobs.run import Run
from distdebug.launcher.jobs.spares import WarmReruns
from distdebug.launcher.jobs.stopping import Stopping
from distdebug.launcher.ranks.child_server import Child
from distdebug.model.errors import UsageError
from distdebug.supervisor.blame import Failure
from distdebug.supervisor.output import open_logs
from distdebug.supervisor.processes import DESCRIPTORS_PER_RANK


class LaunchedJob(LocalJob):
    """Owns the store's port, and a ProcessSet for each run and for the spares."""

    _reruns: WarmReruns

    def _prepare(self, cleanup: contextlib.AsyncExitStack) -> None:
        self._open_files = open_files.allow(self._spec.world_size, DESCRIPTORS_PER_RANK)
        self._process_sets: list[ProcessSet] = []
        self._dismissals = Tasks()
        self._numbers = itertools.count(1)
        self._reruns = WarmReruns(
            self._spec, self._reporter, self._debugging, self._end_run, self._start
        )
        self._master_port = cleanup.enter_context(ports.reserve_store_port(self._spec.master_port))
        self._open_logs()
        cleanup.push_async_callback(self._dismiss)
        if signal.getsignal(signal.SIGTSTP) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(signal.SIGTSTP, self._suspend)

    def _begin_first_run(self) -> None:
        self._begin(first := self._start(is_spare=False))
        self._dismissals.start(self._folder_guardian.dismiss())
        self._gpu_notices = gpu_notices.announce(self._spec, self._screen.say)
        self._reruns.start(first)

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
        await gpu_notices.finish_announcing(self._gpu_notices)

    def _receivers(self, run: Run) -> Receivers:
        return Receivers(run, self._reruns, self._children)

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
            open_files=self._open_files,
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
        self._guardian = started.guardian
        if self._spec.world_size == 1:
            children.parent = started.processes[0]
        for process, ends in zip(started.processes, started.ends, strict=True):
            self._reporter.output.add(process.id, ends.stdout, ends.stderr, ends.faults)
            children.run.add(process)
        started.activate(children.process_exited, lambda reason: self._interrupt(2, reason))

    def _admit_rank(self, child: Child) -> None:
        self._children.admit(child)

    async def _finish_run(self) -> Failure | None:
        kills_before = memory.out_of_memory_kills()
        failure: Failure | None = await self._unless_interrupted(self._children.wait())
        run, processes = self._run, self._guardian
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
        await self._stopping.finish()
        await teardown.collect(processes, output, self._screen)
        if has_succeeded:
            run.hangs.warn_if_apart()
        advice = ". If the script does not start its own, raise -n"
        self._report_absent_ranks(self._children.largest_size, advice)
        self._was_out_of_memory = memory.out_of_memory_kills() > kills_before
        return run.first_cause(failure)

    def _open_logs(self) -> None:
        spec = self._spec
        logs = open_logs(spec.log_dir, spec.world_size) if spec.log_dir else {}
        self._reporter.begin_run(logs, spec.show_ranks)

    async def _dismiss(self) -> None:
        await asyncio.gather(*(each.guardian.dismiss() for each in self._process_sets))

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
        self._guardian.pass_on(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        self._guardian.pass_on(signal.SIGCONT)
