"""What every job has, whoever starts its ranks: a screen, a debugger, a folder, and an end."""

from __future__ import annotations

import abc
import asyncio
import contextlib
import errno
import os
import shutil
import signal

from distdebug.aio import first_of
from distdebug.dap.channel import Channel
from distdebug.dap.framing import Json
from distdebug.host import jobs
from distdebug.launcher.debug.coordinator import DebugCoordinator
from distdebug.launcher.debug.external import ExternalDebugger, ExternalDebugging
from distdebug.launcher.debug.prompt_host import MakePrompt
from distdebug.launcher.jobs import control_socket, failure_report
from distdebug.launcher.jobs.run import Run
from distdebug.launcher.reporter import Reporter
from distdebug.model.errors import UsageError
from distdebug.model.paths import PACKAGE_FOLDER
from distdebug.model.spec import JobSpec
from distdebug.model.wire import Message
from distdebug.supervisor.blame import Failure

_HANG_EXIT_CODE = 124
_LAST_OUTPUT_SECONDS = 0.75


class Job(abc.ABC):
    _run: Run

    def __init__(
        self,
        spec: JobSpec,
        outer: ExternalDebugger | None = None,
        owner: tuple[Channel, Json] | None = None,
        make_prompt: MakePrompt | None = None,
    ) -> None:
        """`owner` is an editor that starts the job itself, with its launch request."""
        self._spec = spec
        self._owner = owner
        self._voice = Reporter(self._cannot_write, mirror_only=bool(owner))
        self._screen = self._voice.screen
        self._debugging = (
            ExternalDebugging(outer, spec, self._screen)
            if outer
            else DebugCoordinator(spec, self._voice, self, make_prompt)
        )
        self._prompting = (
            self._debugging.prompting if isinstance(self._debugging, DebugCoordinator) else None
        )
        self._folder: str | None = None
        self._interrupted = asyncio.Event()
        self._interruption: tuple[int, str | None] = (0, None)  # exit code, last line
        self._is_over = False

    async def run(self) -> int:
        """Raises UsageError, before anything has started, if the job cannot start."""
        async with contextlib.AsyncExitStack() as cleanup:
            if isinstance(self._debugging, DebugCoordinator) and self._owner is None:
                self._debugging.port.reserve(cleanup)
            self._handle_signals()
            self._prepare(cleanup)
            await self._open_folder(cleanup)
            exit_code = await self._live()
            await self._debugging.close(exit_code)
        await self._flush()
        return exit_code or self._interruption[0]

    @abc.abstractmethod
    def _prepare(self, cleanup: contextlib.AsyncExitStack) -> None:
        """Take what the job needs, or raise UsageError."""

    @abc.abstractmethod
    def _use_folder(self, folder: str, cleanup: contextlib.AsyncExitStack) -> None:
        """Not called if there is no folder to be had."""

    @abc.abstractmethod
    async def _live(self) -> int:
        """All the job's runs. The first `Run` must be made before anything is awaited."""

    @abc.abstractmethod
    def _stop_ranks(self, number: int) -> None:
        """The user has ended the job, or insists."""

    # What the debugger asks

    @abc.abstractmethod
    def restart(self) -> None: ...

    def terminate(self) -> None:
        if not self._is_over:
            self._interrupt(128 + signal.SIGTERM, "stopped by the debugger")

    def is_ending(self) -> bool:
        return self._run.is_ending

    async def status(self) -> Json:
        return await self._run.watch.status()

    # The job's start and end

    def _announce(self) -> None:
        if isinstance(self._debugging, DebugCoordinator) and self._owner is not None:
            self._debugging.serve_owner(*self._owner)
        self._debugging.announce()

    async def _leave_prompt(self) -> None:
        self._is_over = True
        if self._prompting is not None:
            await self._prompting.close()

    def _conclude(self, verdict: Failure | None, killed_for_memory: bool = False) -> int:
        exit_code, last_line = self._interruption
        # PyCharm's Stop signals the ranks before the launcher: that is no failure of theirs.
        if verdict is not None and verdict.exit_code != exit_code:
            output = self._voice.output
            failure_report.print_failure(
                verdict, self._spec, output, self._screen, killed_for_memory
            )
            return exit_code if exit_code == 128 + signal.SIGINT else verdict.exit_code
        if last_line:
            self._screen.say(last_line)
        return exit_code

    async def _open_folder(self, cleanup: contextlib.AsyncExitStack) -> None:
        try:
            folder = jobs.create_folder(self._spec.run_id)
            cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            # A folder with distdebug and nothing else, for a --python that lacks it.
            os.mkdir(os.path.join(folder, "path"))
            os.symlink(PACKAGE_FOLDER, os.path.join(folder, "path", "distdebug"))
            server = await control_socket.serve(
                folder, self._answer_command, self._debugging.serve_prompt
            )
            cleanup.callback(server.close)
            self._use_folder(folder, cleanup)
            self._folder = folder
        except OSError as error:
            self._screen.say(f"warning: `distdebug attach` will not find this job: {error}")

    async def _flush(self) -> None:
        """A slow reader is waited for, until a signal says that the user will not."""
        await first_of(self._screen.flushed(), self._interrupted.wait())
        await first_of(self._screen.flushed(), timeout=_LAST_OUTPUT_SECONDS)

    async def _answer_command(self, message: Message) -> Message:
        if message["kind"] == "status":
            return {"status": await self.status()}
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
        if not hasattr(self, "_run"):  # it is a moment away
            asyncio.get_running_loop().call_soon(self._signalled, number)
            return
        is_running = not (self._is_over or self._interrupted.is_set())
        if number == signal.SIGINT:
            if is_running and self._prompting and self._prompting.takes_interrupt():
                return
            if self._interrupted.is_set():
                self._stop_ranks(signal.SIGKILL)
            else:
                self._run.watch.tell_of_current_hang()
        cause = "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name
        # A script sees Ctrl-C as usual. An interpreter that is starting would print a traceback.
        as_ctrl_c = number == signal.SIGINT and self._debugging.scripts_have_begun
        self._interrupt(128 + number, f"stopped by {cause}", number if as_ctrl_c else None)

    def _hung(self, headline: str) -> None:
        if self._spec.exit_on_hang:
            self._interrupt(_HANG_EXIT_CODE, f"ended by --exit-on-hang: {headline}")
        elif not self._debugging.has_editor:
            self._screen.say(
                f"the job is left to wait. To look inside: distdebug attach {os.getpid()}"
            )
        elif isinstance(self._debugging, DebugCoordinator):
            self._debugging.sum_up_hang(headline)

    def _cannot_write(self, stream: int, error: OSError) -> None:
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
