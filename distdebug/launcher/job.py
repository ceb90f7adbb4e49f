"""One job from start to finish."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import functools
import os
import shutil
import signal
from collections.abc import Awaitable
from typing import Any

from distdebug.dap.channel import Channel
from distdebug.dap.framing import Json
from distdebug.display.screen import Screen
from distdebug.host import jobs, memory, ports
from distdebug.launcher import control, placement, ray_cluster, report, teardown
from distdebug.launcher.checking import Checking
from distdebug.launcher.debugging import Debugging
from distdebug.launcher.observer import Observer
from distdebug.launcher.outcome import Outcome
from distdebug.launcher.outer_debugger import Following, OuterDebugger
from distdebug.launcher.probes import Probes
from distdebug.launcher.prompting import MakePrompt
from distdebug.launcher.watch import Watch
from distdebug.model.errors import UsageError
from distdebug.model.paths import PACKAGE_FOLDER
from distdebug.model.spec import JobSpec
from distdebug.model.wire import Message
from distdebug.supervisor.blame import Ending, Verdict
from distdebug.supervisor.guardian import GRACE_SECONDS
from distdebug.supervisor.output import Output, open_logs
from distdebug.supervisor.peer import Peer
from distdebug.supervisor.plan import plan_ranks, setup_for
from distdebug.supervisor.processes import Processes

_LAST_NEWS_SECONDS = 1.0
_GRACE_UNDER_DEBUGGER_SECONDS = 0.5  # PyCharm kills the whole tree 1 s after Stop
_DEBUGGING_MESSAGES = ("ready", "hold", "debugger_started", "debugger_failed")
_CHECK_MESSAGES = ("collective", "parked_at_mismatch", "mismatch_seen")
_HANG_EXIT_CODE = 124
_SESSION_QUESTIONS = ("errand", "ballot")


def run(spec: JobSpec, outer: OuterDebugger | None, make_prompt: MakePrompt | None) -> int:
    async def main() -> int:
        return await Job(spec, outer, make_prompt=make_prompt).run()

    return asyncio.run(main())


class Job:
    def __init__(
        self,
        spec: JobSpec,
        outer: OuterDebugger | None = None,
        owner: tuple[Channel, Json] | None = None,
        make_prompt: MakePrompt | None = None,
    ) -> None:
        """`owner` is an editor that starts the job itself, with its launch request."""
        self._spec = spec
        self._owner = owner
        self._screen = Screen(
            lambda full: self._output.set_reading(not full),
            self._cannot_write,
            mirror_only=bool(owner),
        )
        self._probes = Probes()
        grace = _GRACE_UNDER_DEBUGGER_SECONDS if outer else GRACE_SECONDS
        self._processes = Processes(spec.run_id, grace, self._rank_exited, self._cannot_start)
        self._debugging = (
            Following(outer, spec, self._screen, self._probes)
            if outer
            else Debugging(
                spec,
                self._screen,
                self._probes,
                self._say_once,
                self._terminate,
                lambda: self._watch.status(),
                make_prompt,
            )
        )
        self._prompting = (
            self._debugging.prompting if isinstance(self._debugging, Debugging) else None
        )
        self._observer = Observer(
            spec.world_size,
            self._probes,
            lambda: self._debugging.held_ranks,
            lambda rank: self._output.read_stack(rank),
        )
        self._watch: Watch = Watch(
            spec, self._probes, self._observer, self._tell, self._hung, self._debugging.tell_of_hang
        )
        self._outcome = Outcome(
            spec,
            self._probes,
            lambda: self._debugging.stopped_ranks,
            lambda: self._watch.is_deadlocked,
            self._say_once,
        )
        self._checking = Checking(
            self._probes,
            lambda: spec.post_mortem or self._debugging.has_editor,
            self._tell,
            self._outcome.fail,
        )
        self._ray = ray_cluster.RayCluster(spec, self._probes, self._say_once)
        self._said: set[str] = set()
        self._interrupted = asyncio.Event()
        self._interruption: tuple[int, str | None] = (0, None)  # exit code, last line
        self._ending = False

    async def run(self) -> int:
        """Raises UsageError, before anything has started, if the job cannot start."""
        spec = self._spec
        with contextlib.ExitStack() as cleanup:
            master_port = cleanup.enter_context(ports.reserve_store_port(spec.master_port))
            if isinstance(self._debugging, Debugging) and self._owner is None:
                self._debugging.port.reserve(cleanup)
            logs = open_logs(spec.log_dir, spec.world_size) if spec.log_dir else []
            self._output = Output(logs, spec.show_ranks, self._screen.show, self._screen.say)
            self._screen.before_answer = self._output.drain
            self._handle_signals()
            folder = await self._open_folder(cleanup)
            kills_before = memory.out_of_memory_kills()
            self._start_ranks(master_port, folder)
            if isinstance(self._debugging, Debugging) and self._owner is not None:
                self._debugging.serve_owner(*self._owner)
            announcing = placement.announce(spec, self._screen.say)
            self._debugging.announce()

            watching = asyncio.create_task(self._watch.run(self._is_over))
            verdict = await self._unless_interrupted(self._outcome.wait())
            self._ending = True
            watching.cancel()
            if verdict is not None:  # a mismatch can crash a rank before the others' calls are in
                verdict = self._checking.verdict or verdict
            await self._end_processes(succeeded=verdict is None and not self._interrupted.is_set())
            await placement.finish_announcing(announcing)
            if self._prompting is not None:
                await self._prompting.close()
            exit_code = self._conclude(verdict, memory.out_of_memory_kills() > kills_before)
            await self._debugging.close(exit_code)
        await self._flush()
        return exit_code or self._interruption[0]

    def _handle_signals(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                asyncio.get_running_loop().add_signal_handler(number, self._signalled, number)
        if signal.getsignal(signal.SIGTSTP) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(signal.SIGTSTP, self._suspend)

    def _suspend(self) -> None:
        """Ctrl-Z. The ranks have sessions of their own, so the terminal does not reach them."""
        self._processes.pass_on(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        self._processes.pass_on(signal.SIGCONT)

    async def _open_folder(self, cleanup: contextlib.ExitStack) -> str | None:
        try:
            folder = jobs.create_folder(self._spec.run_id)
            cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            # A folder with distdebug and nothing else, for a --python that lacks it.
            os.mkdir(os.path.join(folder, "path"))
            os.symlink(PACKAGE_FOLDER, os.path.join(folder, "path", "distdebug"))
            cleanup.callback(
                (
                    await control.serve(folder, self._answer_command, self._debugging.serve_prompt)
                ).close
            )
        except OSError as error:
            self._screen.say(f"warning: `distdebug attach` will not find this job: {error}")
            return None
        return folder

    def _start_ranks(self, master_port: int, folder: str | None) -> None:
        spec = self._spec
        plans = plan_ranks(spec, master_port, folder, os.environ)
        stdin_rank = min(spec.debug_ranks, default=0)
        prompting = self._prompting
        # A script of commands is ours alone. A terminal stays the rank's too, for its children.
        reader = None if prompting and prompting.is_scripted else stdin_rank
        for rank, ends in enumerate(self._processes.start(plans, reader, folder)):
            self._output.add(rank, ends)
            peer = self._probes.peers[rank] = Peer(ends.probe, functools.partial(self._hear, rank))
            relays_input = bool(prompting and prompting.shares_input and rank == stdin_rank)
            peer.send(
                "setup", setup=setup_for(spec, rank, ends.fault_fd_in_rank, folder, relays_input)
            )

    async def _unless_interrupted(self, work: Awaitable[Any], timeout: float | None = None) -> Any:
        task = asyncio.ensure_future(work)
        stops = [self._interrupted.wait(), self._processes.gone.wait()]
        waits = [task, *map(asyncio.ensure_future, stops)]
        await asyncio.wait(waits, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if not task.done() and self._processes.gone.is_set():
            await asyncio.wait([task], timeout=_LAST_NEWS_SECONDS)
            if not task.done():
                self._interrupt(1, "the guardian process was killed, so the job is ended")
        for wait in waits:
            wait.cancel()
        return task.result() if task.done() and not task.cancelled() else None

    async def _end_processes(self, succeeded: bool) -> None:
        self._ray.end()
        # Some of Ray's processes outlast their cluster by a minute, so they are not waited for.
        if succeeded and (self._spec.keep_children or not self._ray.is_wanted):
            await teardown.see_to_children(
                self._spec, self._processes, self._output, self._screen, self._unless_interrupted
            )
        await teardown.end_all(self._processes, self._output, self._screen)

    def _conclude(self, verdict: Verdict | None, killed_for_memory: bool) -> int:
        exit_code, last_line = self._interruption
        verdict = verdict or self._checking.verdict or self._outcome.known_failure()
        # PyCharm's Stop signals the ranks before the launcher: that is no failure of theirs.
        if verdict is not None and verdict.exit_code != exit_code:
            report.print_failure(verdict, self._spec, self._output, self._screen, killed_for_memory)
            return exit_code if exit_code == 128 + signal.SIGINT else verdict.exit_code
        if last_line:
            self._screen.say(last_line)
        elif not self._interrupted.is_set():
            self._watch.warn_if_apart()
        return exit_code

    async def _flush(self) -> None:
        """A slow reader is waited for, until a signal says that the user will not."""
        flushed = asyncio.ensure_future(self._screen.flushed())
        interrupted = asyncio.ensure_future(self._interrupted.wait())
        await asyncio.wait([flushed, interrupted], return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait([flushed], timeout=GRACE_SECONDS / 2)

    def _hear(self, rank: int, message: Message) -> None:
        kind, reply = message["kind"], functools.partial(self._probes.peers[rank].reply, message)
        if kind == "ended" and message.get("raised"):
            self._output.drain()
            self._output.log(rank, message["crash"][1].encode(errors="backslashreplace"))
        self._watch.hear(rank, message)
        if kind == "notice":
            self._say_once(message["text"], message.get("topic"))
        elif self._ending or self._interrupted.is_set():
            if "id" in message and kind not in ("ready", "joining", *_CHECK_MESSAGES):
                reply()  # what fails now is our doing
        elif kind == "input" and self._prompting is not None:
            self._prompting.relay_input(rank, self._output, reply)
        elif kind in ray_cluster.MESSAGES:
            self._ray.hear(rank, message)
        elif kind in _CHECK_MESSAGES:
            self._checking.hear(rank, message)
        elif kind in _SESSION_QUESTIONS:
            if session := self._debugging.session:
                session.answer_rank(rank, message, reply)
            else:
                reply()
        elif kind in _DEBUGGING_MESSAGES:
            self._output.drain()
            self._debugging.hear(rank, message)
        else:
            self._outcome.hear(rank, message)
            if kind == "linger":
                self._debugging.rank_exited(rank, "ending")

    def _rank_exited(self, rank: int, code: int) -> None:
        self._probes.peers[rank].read_available()  # its last words come before its exit
        self._probes.peers[rank].close()
        ending = Ending(rank, code)
        if not (self._ending or self._interrupted.is_set()):
            ending = self._outcome.exited(rank, code)
        self._debugging.rank_exited(rank, "finished" if ending.code == 0 else ending.headline)
        self._observer.rank_exited(rank, "" if ending.code == 0 else ending.headline)

    def _is_over(self) -> bool:
        return self._outcome.is_failing or self._interrupted.is_set()

    def _hung(self, headline: str) -> None:
        if self._spec.exit_on_hang:
            self._interrupt(_HANG_EXIT_CODE, f"ended by --exit-on-hang: {headline}")
        elif not self._debugging.has_editor:
            self._screen.say(
                f"the job is left to wait. To look inside: distdebug attach {os.getpid()}"
            )

    async def _answer_command(self, message: Message) -> Message:
        if message["kind"] == "status":
            return {"status": await self._watch.status()}
        if message["kind"] == control.SESSION:
            self._debugging.check_is_free()
            return {}
        if message["kind"] != "listen":
            raise UsageError("this job was started by another version of distdebug")
        return {"address": self._debugging.listen_for_all(message.get("port"))}

    def _tell(self, text: str) -> None:
        """After what the ranks have printed so far."""
        self._output.drain()
        self._screen.say(text)

    def _say_once(self, text: str, topic: str | None = None) -> None:
        if (topic or text) not in self._said:
            self._said.add(topic or text)
            self._screen.say(text)

    def _signalled(self, number: int) -> None:
        is_running = not (self._ending or self._interrupted.is_set())
        if (
            number == signal.SIGINT
            and is_running
            and self._prompting
            and self._prompting.takes_interrupt()
        ):
            return
        if self._interrupted.is_set() and number == signal.SIGINT:
            self._processes.signal(signal.SIGKILL)
        elif number == signal.SIGINT:
            self._watch.tell_of_current_hang()
        cause = "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name
        # A script sees Ctrl-C as usual. An interpreter that is starting would print a traceback.
        as_ctrl_c = number == signal.SIGINT and self._debugging.scripts_have_begun
        self._interrupt(128 + number, f"stopped by {cause}", number if as_ctrl_c else None)

    def _terminate(self) -> None:
        if not self._ending:
            self._interrupt(128 + signal.SIGTERM, "stopped by the debugger")

    def _cannot_write(self, stream: int, error: OSError) -> None:
        if error.errno == errno.EPIPE:
            self._interrupt(128 + signal.SIGPIPE, None)
        else:  # a full disk or a closed terminal is no reason to lose a running job
            self._screen.say(f"cannot write the job's output ({error.strerror}); the job goes on")

    def _cannot_start(self, reason: str) -> None:
        self._interrupt(2, reason)

    def _interrupt(self, exit_code: int, last_line: str | None, send: int | None = None) -> None:
        if not self._interrupted.is_set():
            self._interruption = (exit_code, last_line)
            self._interrupted.set()
            self._processes.signal(send or signal.SIGTERM)
