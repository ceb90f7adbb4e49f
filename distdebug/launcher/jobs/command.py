"""The job of `exec`: runs any command, and debugs the ranks that are found under it."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import os
import signal

from distdebug.aio import Tasks, first_of
from distdebug.host import memory, open_files
from distdebug.launcher.jobs import gpu_notices, teardown
from distdebug.launcher.jobs.dispatch import Receivers
from distdebug.launcher.jobs.failure_report import first_cause_line, print_failure
from distdebug.launcher.jobs.found_ranks import FoundRanks
from distdebug.launcher.jobs.local import LocalJob
from distdebug.launcher.jobs.reruns import Reruns
from distdebug.launcher.jobs.run import Run
from distdebug.launcher.jobs.stopping import Stopping
from distdebug.launcher.ranks.child_server import Child
from distdebug.model.errors import UsageError
from distdebug.model.limits import ABSENT_RANK_SECONDS
from distdebug.model.process_id import ProcessId, Role
from distdebug.model.streams import STDERR, STDOUT
from distdebug.supervisor.blame import Failure
from distdebug.supervisor.guardian import GRACE_SECONDS
from distdebug.supervisor.plan import command_variables
from distdebug.supervisor.processes import Processes

_LAST_REPORTS_SECONDS = 0.5  # for the ranks of a failed command to report their own ends
_SCRIPTS = (".py", ".sh", ".bash")
_FROM_TERMINAL = (signal.SIGINT, signal.SIGQUIT)
_WHY_NO_RANK = (
    "A rank is a Python process, 3.10 or later, that has RANK and WORLD_SIZE from its launcher or "
    "calls init_process_group. distdebug finds it through PYTHONPATH, and so not under python -I, "
    "-E or -S, in a container, through ssh or sudo, or after a script has replaced PYTHONPATH "
    "(write PYTHONPATH=$PYTHONPATH:folder)"
)


class CommandJob(LocalJob):
    """Owns the command's guardian and exit code, and decides how the command is ended."""

    _ranks: FoundRanks

    def _prepare(self, cleanup: contextlib.AsyncExitStack) -> None:
        spec = self._spec
        self._open_files = open_files.allow(1, 0)
        self._reruns = Reruns(spec, self._reporter, self._debugging, self._end_run)
        self._tasks, self._numbers = Tasks(), itertools.count(1)
        # The prompt needs Ctrl-C for itself, and an editor's terminal controls no process of ours.
        self._shares_terminal = not (spec.terminal or spec.is_from_adapter) and _has_terminal()
        self._guardians: list[Processes] = []
        cleanup.push_async_callback(self._dismiss)

    def _cannot_open_folder(self, error: OSError) -> None:
        raise UsageError(
            f"cannot make the folder through which ranks join ({error}); "
            "set XDG_RUNTIME_DIR to a folder of your own"
        )

    def _begin_first_run(self) -> None:
        self._start()
        self._tasks.start(self._folder_guardian.dismiss())
        if self._spec.cpu:
            self._screen.say(gpu_notices.EMULATING)
        # Only scripts: another file on the command line may be one that the job writes.
        self._reruns.watch(word for word in self._spec.command if word.endswith(_SCRIPTS))

    def _begin_another_run(self) -> bool:
        self._reruns.begin_run()
        self._tasks.start(self._guardians.pop().dismiss())
        self._reporter.begin_run({}, None)
        self._start()
        return True

    def _start(self) -> None:
        spec, folder, prompt = self._spec, str(self._folder), self._debugging.prompt_host
        number = next(self._numbers)
        marker = spec.marker(number)
        self._guardian = guardian = Processes(marker)
        self._guardians.append(guardian)
        self._exit_code: asyncio.Future[int] = asyncio.Future()
        self._earlier_failure: Failure | None = None
        self._ending: asyncio.Task[None] | None = None
        self._kills_before = memory.out_of_memory_kills()
        self._ranks = FoundRanks(
            spec,
            folder,
            self._reporter,
            self._new_run,
            self._make_stopping,
            self._report_earlier,
            guardian,
        )
        self._stopping = self._make_stopping()
        guardian.on_exit = lambda _, code: self._exit_code.set_result(code)
        guardian.on_error = lambda reason: self._interrupt(2, reason)
        guardian.start_command(
            list(spec.command),
            command_variables(spec, marker, folder, os.environ),
            self._command_output(),
            reads_stdin=not (prompt and prompt.is_scripted),
            shares_terminal=self._shares_terminal,
            folder=folder,
            open_files=self._open_files,
        )
        if spec.debug_ranks:
            asyncio.get_running_loop().call_later(ABSENT_RANK_SECONDS, self._say_none, self._ranks)

    def _command_output(self) -> list[int]:
        """The command's stdout and stderr: our own, unless an editor's console is to show them."""
        if not self._is_in_console:
            return [os.dup(STDOUT), os.dup(STDERR)]
        out, err = os.pipe(), os.pipe()
        no_faults = os.open(os.devnull, os.O_RDONLY)
        self._reporter.output.add(ProcessId(Role.COMMAND), out[0], err[0], no_faults)
        return [out[1], err[1]]

    def _make_stopping(self) -> Stopping:
        return Stopping(
            self._spec,
            self._guardian,
            self._debugging.grace_seconds,
            lambda: (self._ranks.run.table, None),
            self._reporter.say_after_output,
        )

    def _admit_rank(self, child: Child) -> None:
        self._ranks.admit(child)

    def _receivers(self, run: Run) -> Receivers:
        return Receivers(run, self._reruns)

    def _prompt_takes_interrupt(self) -> bool:
        can_pause = self._ranks.has_found_any and not self._shares_terminal
        return can_pause and super()._prompt_takes_interrupt()

    # The command's end

    async def _finish_run(self) -> Failure | None:
        ranks, guardian, output = self._ranks, self._guardian, self._reporter.output
        await self._unless_interrupted(first_of(self._until_exited(), ranks.has_finding.wait()))
        if self._ending is None and not ranks.has_finding.is_set():
            await self._wait_for_leftovers()
        self._stop_ranks(signal.SIGTERM)
        assert self._ending is not None
        await asyncio.wait([self._ending])
        await teardown.collect(guardian, output, self._screen)
        return ranks.failure

    async def _until_exited(self) -> None:
        await asyncio.wait([self._exit_code])

    async def _wait_for_leftovers(self) -> None:
        """The command has exited by itself. It may have started its ranks in the background."""
        ranks, wait = self._ranks, self._unless_interrupted
        if not self._exit_code.done() or self._exit_code.result() != 0:
            await wait(ranks.until_idle(), _LAST_REPORTS_SECONDS)
            return
        while self._ending is None and not ranks.has_finding.is_set():
            if ranks.living:
                self._reporter.say_once("the command has ended; waiting for its ranks")
                await wait(first_of(ranks.until_idle(), ranks.has_finding.wait()))
            else:
                await teardown.wait_for_children(
                    self._spec, self._guardian, self._reporter.output, self._screen, wait
                )
                if not ranks.living:
                    return

    def _end_run(self) -> None:
        self._stop_ranks(signal.SIGTERM)

    def _stop_ranks(self, number: int) -> None:
        if number == signal.SIGKILL:
            self._stopping.kill()
        elif self._ending is None:
            self._ranks.close()
            self._ending = self._tasks.start(self._end_command())

    async def _end_command(self) -> None:
        """Signal the command, as its user would, and leave it to its launcher to tell the ranks."""
        guardian, prompt = self._guardian, self._debugging.prompt_host
        received = self._interruption[0] - 128
        number = signal.SIGINT if received == signal.SIGINT else signal.SIGTERM
        is_typed = received in _FROM_TERMINAL and prompt and prompt.keyboard.is_in_foreground
        is_slow_allowed = self._debugging.grace_seconds >= GRACE_SECONDS  # PyCharm soon kills all
        deadline = asyncio.get_running_loop().time() + (self._spec.grace or 0) * is_slow_allowed
        if not self._spec.is_from_adapter:
            self._stopping.hint = "; press Ctrl-C to end the job now"
        try:
            if self._shares_terminal and is_typed:
                await self._stopping.wait_for_ranks(received)
            elif self._exit_code.done():
                await self._stopping.stop_ranks(number)
            else:
                pids = [process.pid for process in self._ranks.living if process.pid]
                send = functools.partial(guardian.tell_command, number, pids)
                await self._stopping.wait_for_ranks(number, send)
            left = deadline - asyncio.get_running_loop().time()
            await first_of(self._until_exited(), guardian.gone.wait(), timeout=max(left, 0))
        finally:
            guardian.end(self._debugging.grace_seconds)

    async def _dismiss(self) -> None:
        await asyncio.gather(*(guardian.dismiss() for guardian in self._guardians))

    # What the user is told

    def _report_earlier(self, failure: Failure) -> None:
        if failure.signal != signal.SIGTERM:  # else the command has ended those ranks on purpose
            self._earlier_failure = failure
            self._reporter.say_after_output(f"in that job, {first_cause_line(failure)}")

    def _say_none(self, ranks: FoundRanks) -> None:
        if ranks is self._ranks and not (ranks.has_found_any or ranks.run.is_ending):
            self._screen.say(f"no rank has been found yet. {_WHY_NO_RANK}")

    def _conclude_run(self, failure: Failure | None) -> int:
        stopped_with, ranks = self._interruption[0], self._ranks
        if self._reruns.wanted.is_set() and not (failure or stopped_with):
            return 0
        code = self._exit_code.result() if self._exit_code.done() else 0
        code = stopped_with or (
            1 if ranks.has_finding.is_set() else 128 - code if code < 0 else code
        )
        if ranks.largest_size:
            self._report_absent_ranks(ranks.largest_size, "")
        elif not (stopped_with or ranks.has_found_any):
            self._screen.say(f"no rank was found under the command. {_WHY_NO_RANK}")
            if code:
                self._screen.say(f"the command has failed with exit code {code}; see its output")
        is_on_purpose = failure and failure.signal == signal.SIGTERM and code == 0
        if failure is not None and failure.exit_code != stopped_with and not is_on_purpose:
            advise = functools.partial(gpu_notices.advice, self._spec)
            was_out_of_memory = memory.out_of_memory_kills() > self._kills_before
            print_failure(failure, self._reporter.output, self._screen, advise, was_out_of_memory)
        elif not self._conclude_interruption() and code and self._earlier_failure:
            self._screen.say(f"in an earlier job, {first_cause_line(self._earlier_failure)}")
        return code


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True
