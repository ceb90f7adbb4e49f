"""The base class of jobs: what `run`, `exec` and `serve` share, whoever starts the ranks."""

from __future__ import annotations

import abc
import asyncio
import contextlib
import errno
import os
import shutil
import signal
from collections.abc import Callable, Mapping

from distdebug.aio import first_of
from distdebug.dap.framing import Json
from distdebug.diagnosis.history_text import DEFAULT_CALLS
from distdebug.host import jobs
from distdebug.launcher.debug.interface import Debugging
from distdebug.launcher.jobs import control_socket
from distdebug.launcher.jobs.dispatch import Receivers, dispatch
from distdebug.launcher.jobs.failure_report import print_failure
from distdebug.launcher.jobs.run import Run
from distdebug.launcher.ranks.ownership import Ownership
from distdebug.launcher.ranks.table import Process
from distdebug.launcher.reporter import Reporter
from distdebug.model.errors import UsageError
from distdebug.model.non_finite import StopPoint
from distdebug.model.paths import PACKAGE_FOLDER
from distdebug.model.spec import JobSpec
from distdebug.model.wire import Message, Reply
from distdebug.supervisor import processes
from distdebug.supervisor.blame import Failure

_HANG_EXIT_CODE = 124
_LAST_OUTPUT_SECONDS = 0.75


class Job(abc.ABC):
    """Owns the screen, the debugger, the job's folder, the signals, and the loop of runs.

    A subclass says how the ranks of a run come to exist, and how they are ended.
    """

    _run: Run
    _debugging: Debugging

    def __init__(self, spec: JobSpec, ownership: Ownership, mirror_only: bool = False) -> None:
        """With `mirror_only`, all output goes to the editor that has started the job."""
        self._spec = spec
        self._ownership = ownership
        self._reporter = Reporter(self._cannot_write, mirror_only)
        self._screen = self._reporter.screen
        self._folder: str | None = None
        self._interrupted = asyncio.Event()
        self._interruption: tuple[int, str | None] = (0, None)  # the exit code, and the last line
        self._is_over = False
        self._origins: Mapping[int, StopPoint] = {}  # where `restart origin` has the ranks stop

    async def run(self) -> int:
        """Return the job's exit code. If it cannot start, raise UsageError and start nothing."""
        async with contextlib.AsyncExitStack() as cleanup:
            self._debugging.reserve_port(cleanup)
            self._handle_signals()
            self._prepare(cleanup)
            await self._open_folder(cleanup)
            exit_code = await self._run_until_over()
            await self._debugging.close(exit_code)
        await self._flush()
        return exit_code or self._interruption[0]

    async def _run_until_over(self) -> int:
        self._begin_first_run()
        self._debugging.announce()
        while True:
            failure = await self._finish_run()
            if self._interrupted.is_set() or not self._expects_another_run(failure):
                await self._wind_up()
                return self._conclude_run(failure)
            exit_code = self._conclude_run(failure)
            await self._wait_for_another_run(exit_code)
            self._debugging.end_run()
            self._reporter.output.close_logs()
            if self._interrupted.is_set() or not self._begin_another_run():
                await self._wind_up()
                return self._conclude_interruption() or exit_code

    @abc.abstractmethod
    def _prepare(self, cleanup: contextlib.AsyncExitStack) -> None:
        """Take the ports and files that the job needs, or raise UsageError."""

    def _use_folder(self, folder: str, cleanup: contextlib.AsyncExitStack) -> None:
        """Called with the job's private folder, if one could be made."""
        return

    @abc.abstractmethod
    def _begin_first_run(self) -> None: ...

    @abc.abstractmethod
    async def _finish_run(self) -> Failure | None:
        """Wait for the run to end, and end or disconnect what is left. Return the first failure."""

    @abc.abstractmethod
    def _expects_another_run(self, failure: Failure | None) -> bool: ...

    @abc.abstractmethod
    async def _wait_for_another_run(self, exit_code: int) -> None:
        """Return when another run is due, when none will come, or when the job is interrupted."""

    @abc.abstractmethod
    def _begin_another_run(self) -> bool:
        """Return whether another run has begun."""

    @abc.abstractmethod
    def _conclude_run(self, failure: Failure | None) -> int:
        """Print a run's last lines, and return its exit code."""

    @abc.abstractmethod
    def _stop_ranks(self, number: int) -> None:
        """The user has ended the job. `number` is the signal that the ranks should get."""

    def _receivers(self, run: Run) -> Receivers:
        return Receivers(run)

    def _new_run(self, spec: JobSpec) -> Run:
        def handle(run: Run, process: Process, message: Message, reply: Reply) -> None:
            dispatch(self._receivers(run), process, message, reply)

        self._run = Run(spec, self._reporter, self._debugging, self._ownership, handle, self._hung)
        self._run.stops_before = self._origins
        # SIGKILL, since a script's handler for SIGTERM may save over the user's checkpoint.
        self._run.on_recorded = lambda: self._interrupt(0, None, signal.SIGKILL)
        return self._run

    # Called by the debugger

    @abc.abstractmethod
    def restart(self, at_origin: bool) -> None: ...

    def terminate(self) -> None:
        if not self._is_over:
            self._interrupt(128 + signal.SIGTERM, "stopped by the debugger")

    def is_ending(self) -> bool:
        return self._run.is_ending

    async def status(self, history: int = 0) -> Json:
        return await self._run.hangs.status(history)

    # The job's start and end

    async def _wind_up(self) -> None:
        """Called once no run will follow, before the job's last lines."""
        self._is_over = True
        if self._debugging.prompt_host is not None:
            await self._debugging.prompt_host.close()

    def _conclude(
        self, failure: Failure | None, advise: Callable[[str], str | None], out_of_memory: bool
    ) -> int:
        exit_code = self._interruption[0]
        # PyCharm's Stop signals the ranks before the launcher. A rank that dies so has not failed.
        if failure is None or failure.exit_code == exit_code:
            return self._conclude_interruption()
        print_failure(failure, self._reporter.output, self._screen, advise, out_of_memory)
        return exit_code if exit_code == 128 + signal.SIGINT else failure.exit_code

    def _conclude_interruption(self) -> int:
        """Print why the job was interrupted, and return the exit code: 0 if it was not."""
        exit_code, last_line = self._interruption
        if last_line:
            self._screen.say(last_line)
        return exit_code

    async def _open_folder(self, cleanup: contextlib.AsyncExitStack) -> None:
        # This guardian starts before the folder is made, so that a launcher that is killed leaves
        # no folder. A job may dismiss it once the ranks' own guardian knows the folder.
        self._folder_guardian = processes.guard(jobs.folder_for(self._spec.run_id))
        cleanup.push_async_callback(self._folder_guardian.dismiss)
        try:
            folder = jobs.create_folder(self._spec.run_id)
            cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            # `path` holds distdebug and nothing else, for a --python that lacks distdebug.
            os.mkdir(os.path.join(folder, "path"))
            os.symlink(PACKAGE_FOLDER, os.path.join(folder, "path", "distdebug"))
            server = await control_socket.serve(
                folder, self._answer_command, self._debugging.serve_prompt
            )
            cleanup.callback(server.close)
            self._use_folder(folder, cleanup)
            self._folder = folder
        except OSError as error:
            self._cannot_open_folder(error)

    def _cannot_open_folder(self, error: OSError) -> None:
        self._screen.say(f"warning: `distdebug attach` will not find this job: {error}")

    async def _flush(self) -> None:
        """Wait for a slow reader of our output, unless the user has sent a signal."""
        await first_of(self._screen.flushed(), self._interrupted.wait())
        await first_of(self._screen.flushed(), timeout=_LAST_OUTPUT_SECONDS)

    async def _answer_command(self, message: Json) -> Json:
        if message["kind"] == "status":
            return {"status": await self.status(DEFAULT_CALLS if message.get("history") else 0)}
        if message["kind"] == control_socket.SESSION:
            self._debugging.check_is_free()
            return {}
        if message["kind"] != "listen":
            raise UsageError("this job was started by another version of distdebug")
        return {"address": self._debugging.listen_for_all(message.get("port"))}

    # Interruptions

    def _handle_signals(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                asyncio.get_running_loop().add_signal_handler(number, self._signalled, number)

    def _signalled(self, number: int) -> None:
        if not hasattr(self, "_run"):  # the first run is about to begin
            asyncio.get_running_loop().call_soon(self._signalled, number)
            return
        is_running = not (self._is_over or self._interrupted.is_set())
        if number == signal.SIGINT:
            if self._spec.is_from_adapter and not is_running:
                return  # an editor may send it as the session ends, and ranks keep their grace
            if is_running and self._prompt_takes_interrupt():
                return
            if self._interrupted.is_set():
                self._stop_ranks(signal.SIGKILL)
            else:
                self._run.hangs.report_current_hang()
        cause = "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name
        # Pass SIGINT on only once every script runs: an interpreter that is still starting would
        # print a traceback.
        as_ctrl_c = number == signal.SIGINT and self._run.table.have_all_begun
        self._interrupt(128 + number, f"stopped by {cause}", number if as_ctrl_c else None)

    def _prompt_takes_interrupt(self) -> bool:
        prompt_host = self._debugging.prompt_host
        return prompt_host is not None and prompt_host.takes_interrupt()

    def _hung(self, headline: str, ending_option: str) -> None:
        if ending_option:
            self._interrupt(_HANG_EXIT_CODE, f"ended by {ending_option}: {headline}")
        elif not self._debugging.has_client:
            self._screen.say(
                f"the job is left to wait. To look inside: distdebug attach {os.getpid()}"
            )
        else:
            self._debugging.report_hang(headline)

    def _cannot_write(self, error: OSError) -> None:
        if error.errno == errno.EPIPE:
            self._interrupt(128 + signal.SIGPIPE, None)
        else:  # a full disk or a closed terminal is no reason to lose a running job
            self._screen.say(f"cannot write the job's output ({error.strerror}); the job goes on")

    def _interrupt(self, exit_code: int, last_line: str | None, send: int | None = None) -> None:
        if not self._interrupted.is_set():
            self._interruption = (exit_code, last_line)
            self._interrupted.set()
            self._run.is_ending = True
            self._stop_ranks(send or signal.SIGTERM)
